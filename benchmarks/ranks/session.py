"""Times a TensorFlow 1 training step, written for Horovod."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from rankwise.bench.timing import Sample

from .libraries import LIBRARIES, Horovod, tensorflow
from .together import check_trained_together, seconds_of, world

BATCH = 32

tf = tensorflow().compat.v1


def measure_all(library: str, depth: int, seconds: float) -> dict[str, dict[str, float]]:
    tf.disable_eager_execution()
    started = LIBRARIES[library]()
    assert isinstance(started, Horovod)
    networks = {
        "784-2048-2048-10": [784, 2048, 2048, 10],
        f"{depth} layers of 64": [784, *[64] * depth, 10],
    }
    return {
        name: {"seconds": _step_seconds(started.hvd, widths, seconds)}
        for name, widths in networks.items()
    }


def _step_seconds(hvd: Any, widths: Sequence[int], seconds: float) -> float:
    generator = np.random.default_rng(world.rank)
    with tf.Graph().as_default():
        values = tf.constant(generator.random((BATCH, widths[0]), np.float32))
        for number, shape in enumerate(pairwise(widths)):
            kernel = tf.get_variable(f"kernel{number}", shape)
            values = tf.tanh(values @ kernel + tf.get_variable(f"bias{number}", shape[1:]))
        loss = tf.losses.sparse_softmax_cross_entropy(generator.integers(0, 10, BATCH), values)
        step = hvd.DistributedOptimizer(tf.train.GradientDescentOptimizer(0.01)).minimize(loss)
        broadcast = hvd.broadcast_global_variables(0)

        config = tf.ConfigProto(intra_op_parallelism_threads=1, inter_op_parallelism_threads=2)
        with tf.Session(config=config) as session:
            session.run(tf.global_variables_initializer())
            session.run(broadcast)
            before = session.run(tf.global_variables())
            median = seconds_of(lambda _: session.run(step) or [], [Sample(None, [])], seconds)
            check_trained_together(before, session.run(tf.global_variables()))
    return median
