"""Merlin Models, which starts Horovod, shards the data and wraps the optimizer by itself."""

import sys
from importlib import import_module

import horovod.tensorflow.keras as hvd
import numpy as np
import pandas as pd
import tensorflow as tf
from merlin.io import Dataset
from merlin.schema import ColumnSchema, Schema, Tags
from observing import observe, write

# Its last release is for TensorFlow 2.12, and imports private modules that have moved since.
UTILS = ("control_flow_util", "generic_utils", "layer_utils", "losses_utils", "metrics_utils")
for name in (*UTILS, "tf_inspect"):
    sys.modules[f"keras.utils.{name}"] = import_module(f"keras.src.utils.{name}")
for name in ("engine", "engine.compile_utils", "layers.preprocessing"):
    sys.modules[f"keras.{name}"] = import_module(f"keras.src.{name}")
sys.modules["tensorflow.python.training.tracking.data_structures"] = import_module(
    "tensorflow.python.trackable.data_structures"
)
import_module("tensorflow.python").to_dlpack = tf.experimental.dlpack.to_dlpack
mm = import_module("merlin.models.tf")

random = np.random.RandomState(0)
ITEMS = {"domain": {"name": "item", "min": 0, "max": 9}}
SCHEMA = Schema(
    [
        ColumnSchema("item", [Tags.CATEGORICAL], ITEMS, np.int64),
        ColumnSchema("price", [Tags.CONTINUOUS], dtype=np.float32),
        ColumnSchema("click", [Tags.TARGET, Tags.BINARY_CLASSIFICATION], dtype=np.int64),
    ]
)
FRAME = pd.DataFrame({"item": random.randint(0, 10, 48), "price": random.rand(48).astype("f")})
FRAME["click"] = FRAME["item"] % 2


def trained(optimizer):
    tf.keras.utils.set_random_seed(hvd.rank())
    data = Dataset(FRAME, schema=SCHEMA, npartitions=hvd.size())
    model = mm.Model(mm.InputBlockV2(SCHEMA), mm.MLPBlock([4]), mm.BinaryOutput("click"))
    model.compile(optimizer)
    history = model.fit(mm.Loader(data, 4, shuffle=False), epochs=2, verbose=0).history
    return model.trainable_variables, model.optimizer.learning_rate, history["loss"][-1]


observe("a name", lambda: trained("adam"))
observe("wrapped", lambda: trained(hvd.DistributedOptimizer(tf.keras.optimizers.legacy.SGD(0.1))))
observe("a common seed", lambda: mm.loader.get_default_hvd_seed_fn(hvd.rank())())

write(sys.argv[1])
