"""Shares what a model lists among its variables, but a plain broadcast cannot send."""

from typing import Any

import tensorflow as tf

import devices

from ..graph.nodes import HOST
from ..graph.xla import is_compiling
from ..ops.movement import allgather
from ..runtime.groups import Group
from ..tf1.training import bucket_name


def is_irregular(variable: tf.Variable) -> bool:
    """Whether its size in bytes may differ between the ranks. XLA has no such values."""
    has_open_shape = not (variable.shape.is_fully_defined() or is_compiling())
    return has_open_shape or variable.dtype.base_dtype == tf.string


def value_on_root(variable: tf.Variable, root: int, group: Group | None) -> tf.Tensor:
    """The root's value, of whatever size. It is gathered, with nothing from the other ranks."""

    def from_root(values: tf.Tensor) -> tf.Tensor:
        own = tf.reshape(values, [-1])[: None if devices.rank() == root else 0]
        with bucket_name("a variable of open size", variable) as name:
            return allgather(own, group=group, name=name)

    value = tf.convert_to_tensor(variable)
    if value.dtype != tf.string:
        return tf.reshape(from_root(value), from_root(tf.shape(value, tf.int64)))
    with tf.device(HOST):
        sent = tf.io.decode_raw(tf.io.serialize_tensor(value), tf.uint8)
    received = from_root(sent)
    with tf.device(HOST):
        letters = tf.gather([bytes([code]) for code in range(256)], tf.cast(received, tf.int32))
        return tf.io.parse_tensor(tf.strings.reduce_join(letters), tf.string)


def assert_same_table(title: str, checksum: str, group: Group | None) -> Any:
    """Fails on every rank if a lookup table differs.

    Sending it would not do: Keras would make a new table, and steps that have been traced would go
    on with the old one.
    """
    own = tf.constant([list(checksum.encode())], tf.int32)
    by_rank = allgather(own, group=group, name="checksum of a table")
    advice = (
        f"The ranks differ in {title}, which cannot be broadcast. Adapt the layer on the same data "
        "on every rank, or pass rank 0's get_vocabulary() to set_vocabulary with broadcast_object."
    )
    return tf.Assert(tf.reduce_all(by_rank == own), [advice])
