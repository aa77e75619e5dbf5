"""TensorFlow Recommenders Addons: embeddings in hash tables, of which each rank has a part."""

import sys
import tempfile

import horovod.tensorflow as hvd
import numpy as np
import tensorflow as tf
from observing import observe, write
from tensorflow_recommenders_addons import dynamic_embedding as de

keras = tf.keras
hvd.init()
rank = hvd.rank()
IDS = np.random.RandomState(rank).randint(0, 12, [16, 2]).astype("int64")
LABELS = IDS.sum(1, keepdims=True).astype("float32") / 12 - 1


def trained(name, optimizer):
    embedding = de.keras.layers.HvdAllToAllEmbedding(
        embedding_size=3,
        initializer=keras.initializers.Constant(0.1),
        devices=["CPU"],
        kv_creator=de.CuckooHashTableCreator(saver=de.FileSystemSaver(hvd.size(), rank)),
        name=name,
    )
    dense = keras.layers.Dense(1, kernel_initializer=keras.initializers.GlorotUniform(rank))
    ids = keras.Input([2], dtype=tf.int64)
    model = keras.Model(ids, dense(keras.layers.Flatten()(embedding(ids))))
    model.compile(optimizer, "mse")
    broadcast = de.keras.callbacks.DEHvdBroadcastGlobalVariablesCallback(root_rank=0)
    model.fit(IDS, LABELS, 4, epochs=2, shuffle=False, verbose=0, callbacks=[broadcast])
    with tempfile.TemporaryDirectory() as own:
        # It calls `join` as a barrier, which must leave each rank its own rows.
        de.train.DECheckpoint(model=model).save(f"{hvd.broadcast_object(own)}/checkpoint")
        hvd.allgather_object(None)  # All are done with the folder.
    keys, rows = (each.numpy() for each in embedding.params.export())
    return dense.get_weights(), np.sort(keys), rows[np.argsort(keys)]


def adam():
    return keras.optimizers.legacy.Adam(0.05)


OPTIMIZERS = {
    "wrapped": lambda: de.DynamicEmbeddingOptimizer(hvd.DistributedOptimizer(adam())),
    "synchronous": lambda: de.DynamicEmbeddingOptimizer(adam(), synchronous=True),
    "current": lambda: de.DynamicEmbeddingOptimizer(keras.optimizers.Adam(0.05), synchronous=True),
}
for name, make in OPTIMIZERS.items():
    observe(name, lambda name=name, make=make: trained(name, make()))

write(sys.argv[1])
