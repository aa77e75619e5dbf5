"""The collectives that only move data."""

from dataclasses import replace
from typing import Any

import tensorflow as tf

from ..dispatch import checking_arguments, dispatch
from ..graph.nodes import HOST, placed
from ..graph.tf_internals import no_autograph
from ..graph.xla import reachable_vendor
from ..planning.movement import broadcast_signature, plan_move
from ..planning.nests import check_movable
from ..planning.plans import Plan, Signature
from ..runtime.groups import Group, ProcessGroup
from .arguments import (
    check_name,
    checked_root,
    flatten,
    to_tensor,
    unflatten,
)
from .participation import participation


@no_autograph
def allgather(value: Any, *, group: Group | None = None, name: str | None = None) -> tf.Tensor:
    """Joins the ranks' values along axis 0, in rank order.

    Args:
        value: a tensor. Its first dimension may differ by rank, except inside `jit_compile=True`.
            A scalar counts as one row.
        group, name: as for `allreduce`.

    Returns:
        All ranks' rows.

    Example:
        ranks = collectives.allgather(devices.rank())  # [0, 1, ...]
    """
    if step := participation.get():
        rows = to_tensor(value, "allgather")
        return step.gather(rows, lambda own: allgather_rows(own, None, group, name))
    return allgather_rows(value, None, group, name)


def allgather_rows(
    value: Any, total_rows: int | None, group: Group | None, name: str | None
) -> tf.Tensor:
    """As `allgather`. Given `total_rows`, compiled ranks may bring different numbers of them."""
    with checking_arguments(group) as pg:
        tensor, signature = _single_value(value, "allgather", name)
    plan = _plan_single(pg, signature, "allgather", tensor)
    return dispatch(plan if total_rows is None else replace(plan, total_rows=total_rows), [tensor])[
        0
    ]


@no_autograph
def broadcast(
    values: Any, root: int = 0, *, group: Group | None = None, name: str | None = None
) -> Any:
    """Gives every rank the `values` of the global rank `root`.

    Args:
        values: a value or any nest of them. All ranks pass the same shapes and dtypes.
        root: the global rank whose values are sent.
        group, name: as for `allreduce`.

    Returns:
        The same nest of tensors, with the root's values.

    Example:
        epoch = collectives.broadcast(last_epoch, root=0)
    """
    with checking_arguments(group) as pg:
        check_name(name)
        place = checked_root(root, pg)
        nest, leaves = flatten(values, "broadcast")
        signature = broadcast_signature(pg, nest, int(root), name)
    indices = [index for index, leaf in enumerate(leaves) if leaf is not None]
    labelled = {nest.label(index): leaves[index] for index in indices}
    results = move(pg, signature, "broadcast", labelled, root=place)
    for index, result in zip(indices, results, strict=True):
        leaves[index] = result
    return unflatten(values, nest, leaves)


@no_autograph
def alltoall(
    value: Any, splits: Any = None, *, group: Group | None = None, name: str | None = None
) -> tf.Tensor | tuple[tf.Tensor, tf.Tensor]:
    """Sends each rank its run of `value`'s rows, and joins what arrives in rank order.

    Args:
        value: a tensor with at least one dimension.
        splits: how many rows go to each rank of the group. By default the rows are divided evenly,
            and low ranks take any extra.
        group, name: as for `allreduce`.

    Returns:
        The rows that have arrived. With `splits`, also how many came from each rank, as int32 if
        `splits` has that dtype and as int64 otherwise.

    Example:
        rows, counts = collectives.alltoall(tf.range(3), splits=[1, 2])  # on 2 ranks
    """
    with checking_arguments(group) as pg:
        tensor, signature = _single_value(value, "alltoall", name)
        counts = None if splits is None else _checked_splits(splits)
    plan = _plan_single(pg, signature, "alltoall", tensor)
    if counts is None:
        return dispatch(plan, [tensor])[0]
    with placed(HOST):  # the op reads and writes the counts there
        result, received = dispatch(plan, [tensor], tf.reshape(tf.cast(counts, tf.int64), [-1]))
        received = tf.ensure_shape(received, [pg.size])
        return result, _as_int32(received) if counts.dtype == tf.int32 else received


def alltoall_evenly(tensor: tf.Tensor, group: Group | None, name: str | None) -> tf.Tensor:
    """As `alltoall`, for a tensor known to have one row for each rank. This can be compiled."""
    with checking_arguments(group) as pg:
        tensor, signature = _single_value(tensor, "alltoall", name)
    plan = _plan_single(pg, signature, "alltoall", tensor)
    return dispatch(replace(plan, total_rows=pg.size), [tensor])[0]


def _as_int32(received: tf.Tensor) -> tf.Tensor:
    """A peer's splits may be wider than this rank's."""
    message = "alltoall has received more rows than int32 can count. Pass splits as int64."
    check = tf.Assert(tf.reduce_max(received) <= tf.int32.max, [message, received])
    with tf.control_dependencies([check]):
        return tf.cast(received, tf.int32)


def move(
    pg: ProcessGroup,
    signature: Signature,
    operation: str,
    values: dict[str, tf.Tensor],
    root: int = 0,
) -> list[tf.Tensor]:
    """Runs `operation` on labelled tensors, each by the best route that its dtype has."""
    tensors = list(values.values())
    dtypes = tuple(tensor.dtype for tensor in tensors)
    vendor = reachable_vendor(pg)
    parts = plan_move(pg, vendor, signature, operation, tuple(values), dtypes, root)
    for plan, indices in parts:
        results = dispatch(plan, [tensors[index] for index in indices])
        for index, result in zip(indices, results, strict=True):
            tensors[index] = result
    return tensors


def _plan_single(pg: ProcessGroup, signature: Signature, operation: str, tensor: tf.Tensor) -> Plan:
    vendor = reachable_vendor(pg)
    [(plan, _)] = plan_move(pg, vendor, signature, operation, ("the value",), (tensor.dtype,), 0)
    return plan


def _single_value(value: Any, function: str, name: str | None) -> tuple[tf.Tensor, Signature]:
    check_name(name)
    tensor = to_tensor(value, function)
    check_movable(tensor.dtype, function, "the value")
    return tensor, Signature(function, name, (("the value", tensor.dtype.name),))


def _checked_splits(splits: Any) -> tf.Tensor:
    counts = to_tensor(splits, "alltoall", "splits")
    if not counts.dtype.is_integer or counts.shape.rank not in (1, None):
        raise TypeError(f"splits={splits!r} is not valid. Pass a vector of integers, one per rank.")
    return counts
