"""Times a ResNet-50 gradient exchange in a tf.function at several values of RANKWISE_BUCKET_MB."""

import os
import time
from statistics import median

import tensorflow as tf
from shapes import resnet50_shapes
from tabulate import tabulate

import collectives
import devices
from collectives.training import DistributedGradientTape

BUCKETS_MB = (0, 1, 4, 16, 64, 128)
ROUNDS = 3
CALLS = 7

devices.initialize()
variables = [tf.Variable(tf.zeros(shape)) for shape in resnet50_shapes()]
upstream = [tf.ones_like(variable) for variable in variables]


def exchange() -> object:
    with DistributedGradientTape(tf.GradientTape(), op="sum") as tape:
        values = list(map(tf.identity, variables))
    return tape.gradient(values, variables, upstream)


def median_milliseconds(megabytes: int) -> float:
    devices.shutdown()
    os.environ.update(RANKWISE_BUCKET_MB=str(megabytes), RANKWISE_LOG_LEVEL="warning")
    ranks = devices.initialize().size
    step = tf.function(lambda: exchange(), autograph=False)
    times = []
    for _ in range(2 + CALLS):
        collectives.barrier()
        start = time.perf_counter()
        gradients = step()
        times.append(time.perf_counter() - start)
        if not all((each.numpy() == ranks).all() for each in gradients):
            raise AssertionError("wrong result")
        del gradients
    return 1e3 * median(times[2:])


rounds = [list(map(median_milliseconds, BUCKETS_MB)) for _ in range(ROUNDS)]
if devices.rank() == 0:
    row = ["ms", *map(median, zip(*rounds, strict=True))]
    print(tabulate([row], ["Bucket, MiB", *map(str, BUCKETS_MB)], "pipe", floatfmt=".1f"))
