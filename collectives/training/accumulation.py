"""Averages the gradients of several steps, locally, before they are exchanged."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf


class Accumulator:
    """For one list of variables."""

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._sums: dict[int, tf.Variable] = {}
        with tf.init_scope():
            # Not int32, which TensorFlow keeps on the host, out of reach of a compiled step.
            self._count = tf.Variable(0, dtype=tf.int64, trainable=False)

    def add(
        self, gradients: Sequence[Any], variables: Sequence[Any], flush: Callable[[list[Any]], None]
    ) -> None:
        """Every `steps`-th call passes the means to `flush`."""
        for index, gradient in enumerate(gradients):
            if gradient is None:
                continue
            if index not in self._sums:
                with tf.init_scope():
                    zeros = tf.zeros(variables[index].shape, variables[index].dtype)
                    self._sums[index] = tf.Variable(zeros, trainable=False)
            if isinstance(gradient, tf.IndexedSlices):
                self._sums[index].scatter_add(gradient)
            else:
                self._sums[index].assign_add(gradient)

        def flush_and_clear() -> None:
            means = {index: total / self._steps for index, total in self._sums.items()}
            flush([means.get(index) for index in range(len(variables))])
            for total in self._sums.values():
                total.assign(tf.zeros(total.shape, total.dtype))

        tf.cond(self._count.assign_add(1) % self._steps == 0, flush_and_clear, lambda: None)
