"""Adasum over the other collectives, which also give it its gradient.

An empty allreduce opens the call, so the ranks compare it like any other. An alltoall then gives
each rank one slice of all ranks' tensors. It runs the whole tree on that slice, with one small
allreduce of dot products per level, and an allgather joins the slices.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import tensorflow as tf

from ...dispatch import dispatch
from ...graph.nodes import HOST, on_host, placed
from ...graph.xla import reachable_vendor
from ...planning.adasum import plan_opening, plan_stages, wire_dtype_of
from ...planning.plans import Plan
from ...tf1 import named_ops
from ..scaling import widened
from .tree import combine


def allreduce(whole: Plan, values: dict[str, tf.Tensor]) -> list[tf.Tensor]:
    """`whole` holds the call's options, and `values` its tensors by label."""
    tensors = list(values.values())
    with named_ops.placing_helper_ops(whole.pg):
        sent = _to_wire(whole, tensors)
        if whole.pg.size > 1:
            sent = _exchanged(plan_opening(whole.pg, whole, tuple(values)), sent)
        return [_from_wire(whole, *each) for each in zip(sent, tensors, strict=True)]


def contribute_zeros(opening: Plan, witnesses: Sequence[tf.Tensor]) -> None:
    """On a rank that has joined, goes on with the Adasum whose opening it has just been part of."""
    zeros = [tf.zeros(each.shape[1:], each.dtype) for each in witnesses]
    # If the others have broken their call off, the error is theirs, and this rank goes on waiting.
    with suppress(tf.errors.FailedPreconditionError):
        if zeros:
            _Table(opening, zeros).combined_by_slices()


def _exchanged(opening: Plan, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
    # These hold nothing but the shapes, which the ranks compare and a joined rank needs.
    witnesses = [tf.zeros(_shape(each, before=[0]), each.dtype) for each in tensors]
    table = _Table(opening, tensors)
    if not named_ops.is_building():
        dispatch(opening, witnesses)
        return table.parted(table.combined_by_slices())

    # A rank that has joined in a Session takes part in nothing but allreduces.
    *_, working = dispatch(opening, [*witnesses, on_host(1)])
    with placed(HOST):
        is_complete = tf.equal(working, opening.pg.size)
    branches = table.combined_by_slices, table.combined_whole
    return table.parted(named_ops.cond_after(working.op, is_complete, *branches))


class _Table:
    """A rank's tensors side by side, each padded with zeros and cut into one row per rank."""

    def __init__(self, opening: Plan, tensors: list[tf.Tensor]) -> None:
        self._pg = pg = opening.pg
        self._stages = plan_stages(pg, reachable_vendor(pg), opening, tensors[0].dtype.name)
        self._tensors = tensors
        self._widths = [(_size(each) + pg.size - 1) // pg.size for each in tensors]
        self._own = tf.concat(list(map(self._as_rows, tensors, self._widths)), 1)

    def combined_by_slices(self) -> tf.Tensor:
        stages = self._stages
        [slices] = dispatch(stages.alltoall, [self._own])
        row = combine(slices, self._pg.size, self._widths, lambda x: dispatch(stages.sum, [x])[0])
        return dispatch(stages.allgather, [tf.cast(row, self._own.dtype)])[0]

    def combined_whole(self) -> tf.Tensor:
        """The same result from allreduces alone, for which every rank holds all ranks' tensors."""
        rank, ranks, stages = self._pg.rank, self._pg.size, self._stages
        own = tf.concat([tf.reshape(each, [1, -1]) for each in self._blocks(self._own)], 1)
        alone = tf.pad(tf.cast(own, tf.float64), [[rank, ranks - 1 - rank], [0, 0]])
        sizes = [ranks * width for width in self._widths]
        row = combine(dispatch(stages.sum, [alone])[0], ranks, sizes, lambda products: products)
        # Ranks with other processors or numbers of threads may have rounded differently.
        [row] = dispatch(stages.max, [row])
        flat = tf.split(tf.cast(row[0], self._own.dtype), sizes)
        return tf.concat(list(map(self._as_rows, flat, self._widths)), 1)

    def parted(self, table: tf.Tensor) -> list[tf.Tensor]:
        """The tensors of a table that is laid out like this one."""
        results = []
        for block, tensor in zip(self._blocks(table), self._tensors, strict=True):
            results.append(tf.reshape(tf.reshape(block, [-1])[: _size(tensor)], _shape(tensor)))
            results[-1].set_shape(tensor.shape)
        return results

    def _as_rows(self, tensor: tf.Tensor, width: Any) -> tf.Tensor:
        flat, missing = tf.reshape(tensor, [-1]), self._pg.size * width - _size(tensor)
        return tf.reshape(tf.pad(flat, [[0, missing]]), [self._pg.size, width])

    def _blocks(self, table: tf.Tensor) -> list[tf.Tensor]:
        return list(tf.split(table, self._widths, axis=1))


def _size(tensor: tf.Tensor) -> Any:
    size = tensor.shape.num_elements()
    return tf.size(tensor) if size is None else size


def _shape(tensor: tf.Tensor, before: Sequence[int] = ()) -> Any:
    if tensor.shape.is_fully_defined():
        return [*before, *tensor.shape]
    return tf.concat([tf.constant(before, tf.int32), tf.shape(tensor)], 0)


def _to_wire(whole: Plan, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
    """All get one dtype, so that they travel in one table."""
    dtypes = [wire_dtype_of(each.dtype.name, whole) for each in tensors]
    shared = dtypes[0] if len(set(dtypes)) == 1 else "float64" if "float64" in dtypes else "float32"
    return [
        tf.cast(tf.cast(_scaled(tensor, whole.prescale), dtype), shared)
        for tensor, dtype in zip(tensors, dtypes, strict=True)
    ]


def _from_wire(whole: Plan, result: tf.Tensor, original: tf.Tensor) -> tf.Tensor:
    wide = tf.float64 if original.dtype == tf.float64 else result.dtype
    return tf.cast(_scaled(tf.cast(result, wide), whole.postscale), original.dtype)


def _scaled(value: tf.Tensor, factor: float) -> tf.Tensor:
    return value if factor == 1 else widened(value) * factor
