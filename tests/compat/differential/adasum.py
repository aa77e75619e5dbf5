"""Adasum, on the numbers of ranks that Horovod takes: powers of two."""

import sys

import horovod.tensorflow as hvd
import numpy as np
import tensorflow as tf
from observing import case, observe, write

hvd.init()


def own(shape, dtype="float32"):
    """Values that are neither parallel nor orthogonal to the other ranks'."""
    shared = np.random.RandomState(99).normal(size=shape)
    noise = np.random.RandomState(hvd.rank()).normal(size=shape)
    return tf.constant((shared + noise) * (1 + hvd.rank() % 3), dtype)


def adasum(x, **options):
    return hvd.allreduce(x, op=hvd.Adasum, **options)


for dtype in ("float32", "float64"):
    for shape in [(), (1,), (3,), (2, 5)]:
        observe(f"{dtype}{list(shape)}", lambda d=dtype, s=shape: adasum(own(s, d)))
observe("traced", lambda: tf.function(adasum)(own([7])))
observe("scaled", lambda: adasum(own([5]), prescale_factor=0.5, postscale_factor=-3.0))
observe("zeros on one rank", lambda: adasum(own([5]) * float(hvd.rank() != 1)))
observe("negligible norms", lambda: adasum(own([5], "float64") * 1e-80) * 1e80)
observe("sparse", lambda: adasum(tf.IndexedSlices(own([1, 2]), tf.constant([0]))))


@case
def the_gradient():
    x = own([5])
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = tf.reduce_sum(adasum(x) * own([5]) ** 2)
    return tape.gradient(loss, x)


@case
def the_tape():
    variables = [tf.Variable(own([2, 2])), tf.Variable(own([3]))]
    with tf.GradientTape() as tape:
        loss = sum(tf.reduce_sum(each**3) for each in variables)
    return hvd.DistributedGradientTape(tape, op=hvd.Adasum).gradient(loss, variables)


@case
def in_a_session():
    value = own([6]).numpy()
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        return session.run(adasum(tf.constant(value)))


write(sys.argv[1])
