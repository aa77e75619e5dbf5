"""Trains on MNIST once for each argument: `plain`, `mixed` (precision), `xla` or `mixed+xla`."""

import json
import sys
from hashlib import sha256
from pathlib import Path

import horovod.tensorflow.keras as hvd
import tensorflow as tf
from digits import load_digits

hvd.init()

for kind in ("XPU", "GPU"):
    found = tf.config.experimental.list_physical_devices(kind)
    for device in found:
        tf.config.experimental.set_memory_growth(device, True)
    if found:
        tf.config.experimental.set_visible_devices(found[hvd.local_rank()], kind)

(images, labels), held_out = load_digits(None)
dataset = tf.data.Dataset.from_tensor_slices((images, labels)).shard(hvd.size(), hvd.rank())
dataset = dataset.repeat().shuffle(1000, seed=hvd.rank()).batch(32)

for variant in sys.argv[1:]:
    tf.keras.mixed_precision.set_global_policy("mixed_float16" if "mixed" in variant else "float32")
    tf.keras.utils.set_random_seed(hvd.rank())
    model = tf.keras.Sequential(
        [
            tf.keras.Input((28, 28, 1)),
            tf.keras.layers.AveragePooling2D(2),
            tf.keras.layers.Flatten(),
            tf.keras.layers.Dense(32, activation="relu"),
            tf.keras.layers.Dropout(0.1),
            tf.keras.layers.Dense(10, activation="softmax", dtype="float32"),
        ]
    )
    scaled_rate = 0.005 * hvd.size()
    optimizer = hvd.DistributedOptimizer(
        tf.keras.optimizers.Adam(scaled_rate),
        backward_passes_per_step=2,
        average_aggregated_gradients=True,
    )
    model.compile(
        optimizer,
        "sparse_categorical_crossentropy",
        metrics=["accuracy"],
        jit_compile="xla" in variant,
    )
    callbacks = [
        hvd.callbacks.BroadcastGlobalVariablesCallback(0),
        hvd.callbacks.MetricAverageCallback(),
        hvd.callbacks.LearningRateWarmupCallback(scaled_rate, warmup_epochs=2, verbose=1),
    ]
    if hvd.rank() == 0:
        callbacks.append(tf.keras.callbacks.ModelCheckpoint(variant + "-{epoch}.keras"))
    history = model.fit(dataset, steps_per_epoch=40, epochs=3, callbacks=callbacks, verbose=0)

    report = {
        "weights": sha256(b"".join(each.tobytes() for each in model.get_weights())).hexdigest(),
        "losses": list(map(float, history.history["loss"])),
        "last rate": float(history.history["lr"][-1]),
        "accuracy": float((model(held_out[0]).numpy().argmax(1) == held_out[1]).mean()),
        "is compiled": bool(model.jit_compile),
    }
    Path(f"{variant}.{hvd.rank()}.json").write_text(json.dumps(report))
