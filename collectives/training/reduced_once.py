"""Keeps an optimizer from reducing what a distributed tape has reduced already.

Scripts clip and scale gradients between the two, so the mark is on the variable.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from ..reductions import allreduce
from .exchange import Exchange
from .keras_versions import set_untracked, tf_variable
from .options import Options

_MARK = "_rankwise_reduced_in"
_INTEGERS = {2: tf.int16, 4: tf.int32, 8: tf.int64}


class _Place:
    """The outermost graph that is being traced, or the eager program."""

    def __init__(self) -> None:
        graph = tf.compat.v1.get_default_graph()
        while graph.building_function and graph.outer_graph.building_function:
            graph = graph.outer_graph
        self.identity = None if tf.executing_eagerly() else id(graph)


def mark_reduced(sources: Sequence[Any]) -> None:
    place = _Place()
    for source in map(tf_variable, sources):
        if isinstance(source, tf.Variable):
            set_untracked(source, _MARK, place)


def take_marks(variables: Sequence[Any]) -> list[bool]:
    """Which variables' gradients come from a distributed tape.

    A mark from another graph stays, because that graph goes on running without being traced again.
    """
    here = _Place()
    marks = []
    for state in (vars(tf_variable(variable)) for variable in variables):
        marks.append(_MARK in state)
        if marks[-1] and state[_MARK].identity == here.identity:
            del state[_MARK]
    return marks


def pass_on(
    gradients: list[Any],
    variables: Sequence[Any],
    options: Options,
    consume: Callable[[list[Any]], object],
) -> None:
    """Hands over reduced gradients. If they differ after all, the replicas still must not."""
    checksums = tf.stack([_checksum(gradient) for gradient in gradients])
    extremes = allreduce([checksums, -checksums], "max", group=options.group, name="checksums")

    def unchanged() -> None:
        consume(gradients)

    def averaged() -> None:
        Exchange(gradients, variables, replace(options, op="mean")).then(consume)

    tf.cond(tf.reduce_all(tf.equal(extremes[0], -extremes[1])), unchanged, averaged)


def _checksum(gradient: Any) -> tf.Tensor:
    """A sum of integers, which no order of addition changes, cut to what float32 holds exactly."""
    if gradient is None:
        return tf.constant(-1.0)
    values = gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient
    total = tf.reduce_sum(tf.cast(tf.bitcast(values, _INTEGERS[values.dtype.size]), tf.int64))
    return tf.cast(total % 16_777_213, tf.float32)  # the largest prime below 2^24
