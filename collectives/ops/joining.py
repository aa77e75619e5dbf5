"""Lets ranks whose data has run out take part in the rest of the others' allreduces."""

import time
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
import tensorflow as tf

from devices.internal import name_values_by_rank

from ..dispatch import current_mode, dispatch, ready_process_group
from ..graph import compiled, eager, order, xla
from ..graph.tf_internals import no_autograph
from ..planning.plans import ADASUM, HEADER_BYTES, Plan, Signature, contribution_to
from ..runtime.groups import Group, ProcessGroup, process_group_of
from ..tf1 import named_ops
from . import adasum
from .movement import broadcast
from .objects import exchange

_JOIN = Signature("join", None)


@no_autograph
def join(*, group: Group | None = None) -> tf.Tensor:
    """Waits until every rank has called it, for ranks whose data differs in length.

    Meanwhile this rank brings zeros to the others' dense sums and means, so a mean still divides by
    all ranks. It leaves a `min`, `max`, `product` or `adasum` as it is, and their other collectives
    raise. If it has thereby missed updates of a distributed optimizer or tape, it then gets the
    variables and the optimizer's state from the last rank.

    Args:
        group: as for `allreduce`.

    Returns:
        The global rank that called it last.

    Example:
        for batch in own_batches:
            train_step(batch)
        last = collectives.join()
    """
    pg, mode = process_group_of(group), current_mode()
    # Ranks that only run graphs would not take part in binding the devices.
    if not (pg.late_binding and pg.late_binding.has_traced):
        ready_process_group(group)
    if mode is eager:
        return _join(pg)
    if mode is named_ops:
        return named_ops.join(pg)
    if mode is compiled:
        xla.check(Plan(pg, _JOIN, "join"), [])  # this raises
    with order.in_order(pg) as ops:
        last = tf.py_function(lambda: _join(pg), [], tf.int32)
        ops.append(last.op)
    return tf.ensure_shape(last, [])


def _join(pg: ProcessGroup) -> tf.Tensor:
    start = time.monotonic()
    has_missed_calls = False
    while descriptor := _next_descriptor(pg):
        has_missed_calls = True
        plan = contribution_to(descriptor[:HEADER_BYTES], pg, _JOIN)
        numbers = np.frombuffer(descriptor[HEADER_BYTES:], np.int64).tolist()
        results = dispatch(plan, _identities(plan.op, numbers))
        if plan.op == ADASUM:
            adasum.contribute_zeros(plan, results)
    # All ranks get here together, so the last to come has spent the least time.
    own = has_missed_calls, time.monotonic() - start, len(pg.trained_variables)
    reports = exchange(pg, Signature("join", "who came last"), own)
    last = reports.index(min(reports))
    missed, _, counts = zip(*reports, strict=True)
    if any(missed) and any(counts):
        _catch_up(pg, counts, last)
    return tf.constant(pg.ranks[last], tf.int32)


def _catch_up(pg: ProcessGroup, counts: Sequence[int], last: int) -> None:
    if len(set(counts)) > 1:
        raise tf.errors.FailedPreconditionError(
            None,
            None,
            "join cannot make the replicas equal again, because a rank has joined before its first "
            "update. The numbers of variables that the ranks have trained are "
            f"{name_values_by_rank(zip(pg.ranks, counts, strict=True))}. Take the batches from "
            "collectives.training.ShardedBatches, which gives every rank equally many.",
        )
    # Ranks collect their garbage at different times.
    variables: list[Any] = [each() for each in pg.trained_variables]
    alive = exchange(pg, Signature("join", "variables"), [each is not None for each in variables])
    for variable in compress(variables, np.all(alive, axis=0)):
        variable.assign(broadcast(variable, pg.ranks[last], group=pg.group, name="join"))


def _next_descriptor(pg: ProcessGroup) -> bytes:
    """The plan and shapes of the others' next allreduce, or nothing once all ranks have joined."""
    [descriptor] = dispatch(Plan(pg, _JOIN, "join", ("the call",)), [tf.zeros([0], tf.uint8)])
    return bytes(descriptor.numpy())


def _identities(op: str, numbers: list[int]) -> list[tf.Tensor]:
    """Tensors that leave the result of `op` as it is, with the dtypes and shapes in `numbers`."""
    tensors, start = [], 0
    while start < len(numbers):
        dtype, dimensions = tf.as_dtype(numbers[start]), numbers[start + 1]
        start += 2 + dimensions
        shape = numbers[start - dimensions : start]
        if op in ("sum", "mean", ADASUM):
            tensors.append(tf.zeros(shape, dtype))
            continue
        low, high = (-np.inf, np.inf) if dtype.is_floating else (dtype.min, dtype.max)
        identity = {"min": high, "max": low, "product": 1}[op]
        tensors.append(tf.constant(np.full(shape, identity, dtype.as_numpy_dtype)))
    return tensors
