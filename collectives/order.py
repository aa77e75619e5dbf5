"""Makes the collectives of a graph run in the order in which they were traced.

Calls match by order, and TensorFlow runs whatever is ready. So each collective sits between a read
and a write of one variable, the token. TensorFlow keeps a variable's reads and writes in program
order, also across nested functions, `tf.cond` and `tf.while_loop`. It has one gap: the backward
graph that it builds for an eager tape gets no such dependencies, so they are added here.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from itertools import pairwise
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import gradients_util

_token: tf.Variable | None = None


def token() -> tf.Variable:
    global _token
    if _token is None:
        with tf.init_scope(), tf.device(None):
            _token = tf.Variable(0.0, trainable=False, name="rankwise_order")
        gradients_util._GradientsHelper = _ordering(gradients_util._GradientsHelper)
    return _token


@contextmanager
def next_turn() -> Iterator[list[tf.Operation]]:
    """Ops that are made in the block and added to the list run after all earlier turns."""
    handle = token().handle
    with tf.device(handle.device):
        value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32)
    ops: list[tf.Operation] = []
    with tf.control_dependencies([value]):
        yield ops
    with tf.control_dependencies(ops), tf.device(handle.device):
        tf.raw_ops.AssignVariableOp(resource=handle, value=value)


def _ordering(build_gradients: Any) -> Any:
    @wraps(build_gradients)
    def build_and_order(*args: Any, **kwargs: Any) -> Any:
        gradients = build_gradients(*args, **kwargs)
        graph = tf.compat.v1.get_default_graph()
        if graph.building_function and getattr(graph, "experimental_acd_manager", None) is None:
            _chain_token_users(graph)
        return gradients

    return build_and_order


def _chain_token_users(graph: Any) -> None:
    """The users are our reads and writes, and calls of functions that hold collectives."""
    for outside, inside in graph.captures:
        if outside is token().handle:
            consumers = set(inside.consumers())
            users = [op for op in graph.get_operations() if op in consumers]
            for earlier, later in pairwise(users):
                later._add_control_input(earlier)
            if users and users[-1] not in graph.control_outputs:
                graph.control_outputs.append(users[-1])
