"""Trains ResNet-50 on random images, and reports images per second and scaling efficiency.

    rankwise run -n 4 python examples/resnet50_synthetic.py

Efficiency is the speed of all ranks together, over that of one rank alone times their number.
"""

import argparse
import time
from itertools import pairwise
from statistics import median

import tensorflow as tf

import collectives
import devices
from collectives.training import alone, distribute

UNTIMED_STEPS = 2

parser = argparse.ArgumentParser(description="Measure ResNet-50 training on random images.")
parser.add_argument("--batch-size", type=int, default=32, help="per rank")
parser.add_argument("--image-size", type=int, default=224)
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--compression", choices=["float16", "bfloat16"])
arguments = parser.parse_args()

world = devices.initialize()
keras = tf.keras
shape = (arguments.image_size, arguments.image_size, 3)
model = keras.applications.ResNet50(weights=None, input_shape=shape)
model.compile(keras.optimizers.SGD(0.001), "sparse_categorical_crossentropy")
distribute(model, compression=arguments.compression)

images = tf.random.uniform([arguments.batch_size, *shape])
labels = tf.random.uniform([arguments.batch_size], maxval=1000, dtype=tf.int32)
batches = tf.data.Dataset.from_tensors((images, labels)).repeat(UNTIMED_STEPS + arguments.steps)


def images_per_second_per_rank() -> float:
    ends = []
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: ends.append(time.perf_counter())
    )
    model.fit(batches, shuffle=False, verbose=0, callbacks=[clock])
    seconds = median(end - start for start, end in pairwise(ends[UNTIMED_STEPS - 1 :]))
    return float(arguments.batch_size / seconds)


if world.rank == 0:
    with alone():
        one_rank = images_per_second_per_rank()
    print(f"One rank alone: {one_rank:.1f} images/s")
collectives.barrier(timeout=0)

per_rank = images_per_second_per_rank()
if world.rank == 0:
    print(f"{world.size} ranks: {per_rank * world.size:.1f} images/s")
    print(f"Scaling efficiency: {per_rank / one_rank:.0%}")
