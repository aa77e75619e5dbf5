"""Splits a list of variables into the runs that travel together."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import tensorflow as tf

from ..groups import Group, link_of
from .sessions import in_session_graph


def lay_out(byte_sizes: Sequence[int], limit: int) -> list[list[int]]:
    """Indices, last first, because that is the order in which backpropagation yields gradients."""
    buckets: list[list[int]] = []
    filled = 0
    for index in reversed(range(len(byte_sizes))):
        if not buckets or filled + byte_sizes[index] > limit:
            buckets.append([])
            filled = 0
        buckets[-1].append(index)
        filled += byte_sizes[index]
    return buckets


def buckets_of(variables: Sequence[Any], group: Group | None) -> list[list[int]]:
    """Depends on the variables alone, so it is the same on ranks whose gradients differ in kind."""
    sizes = [
        (tf.TensorShape(variable.shape).num_elements() or 0) * tf.as_dtype(variable.dtype).size
        for variable in variables
    ]
    order = list(range(len(variables)))
    if in_session_graph():  # such scripts match by name, so their lists may differ in order
        order.sort(key=lambda index: variables[index].name)
    buckets = lay_out([sizes[index] for index in order], link_of(group).team.settings.bucket_bytes)
    return [[order[place] for place in bucket] for bucket in buckets]


def fill_in_order(gradients: Sequence[Any], buckets: list[list[int]]) -> None:
    """Makes the graph that is being traced finish each bucket's gradients before the next one's.

    TensorFlow runs the newest ready op first. Left alone, it follows backpropagation to its end
    and computes the first bucket last, so that the exchange overlaps nothing.
    """
    graph = tf.compat.v1.get_default_graph()

    def producers(bucket: list[int]) -> list[tf.Operation]:
        dense = (gradients[index] for index in bucket if tf.is_symbolic_tensor(gradients[index]))
        return [gradient.op for gradient in dense if gradient.graph is graph]

    for earlier, later in pairwise(map(producers, buckets)):
        if not earlier:
            continue
        # What feeds a gradient carries backpropagation on. Ops are numbered as they are made, and
        # an edge to a higher number cannot close a cycle.
        newest = max(op._id for op in earlier)
        candidates = dict.fromkeys([*later, *(each.op for op in later for each in op.inputs)])
        if held := [op for op in candidates if op._id > newest and op.inputs]:
            filled = tf.group(earlier)
            for op in held:
                op._add_control_input(filled)
