"""Shares variables and Python objects between the ranks."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import cloudpickle
import tensorflow as tf

import collectives
from collectives import training

from ..common import job as jobs
from ..common.process_sets import ProcessSet, global_process_set
from ._ops.calls import (
    as_invalid_argument,
    collective,
    fail_as_non_member,
    is_non_member,
    non_member_message,
    ready_group,
)
from ._ops.movement import as_root


@collective
def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    inplace: bool = False,
) -> Any:
    """Gives variables the values that they have on `root_rank`.

    Args:
        variables: the variables to overwrite. Each rank keeps its own Keras 3 seed state.
        root_rank, process_set: as for `broadcast`.
        inplace: unused.

    Returns:
        In a graph, an op. Only a Session has to run it.

    Example:
        hvd.broadcast_variables(model.variables, root_rank=0)
    """
    group = ready_group(process_set)
    if is_non_member(group):
        return tf.group(fail_as_non_member(tf.constant(0), process_set))
    with as_invalid_argument(ValueError):
        op = training.broadcast_variables(list(variables), as_root(root_rank), group=group)
    return tf.no_op() if op is None and not tf.executing_eagerly() else op


def broadcast_global_variables(root_rank: int) -> Any:
    """Broadcasts all global variables of a TensorFlow 1 graph. An eager call raises.

    Args:
        root_rank: as for `broadcast`.

    Returns:
        The op to run, once the variables have been initialised or restored.

    Example:
        session.run(hvd.broadcast_global_variables(0))
    """
    if tf.executing_eagerly():
        raise RuntimeError(
            "broadcast_global_variables needs a TensorFlow 1 graph, since eager execution has no "
            "global variables. Call broadcast_variables(model.variables, root_rank)."
        )
    return broadcast_variables(tf.compat.v1.global_variables(), root_rank)


@collective
def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Gives every rank the `obj` of `root_rank`. It is pickled, so the ranks must trust each other.

    The call runs at once, even while a TensorFlow 1 graph is being built.

    Args:
        obj: anything that cloudpickle can pickle. Only the root's is read.
        root_rank, process_set: as for `broadcast`.
        session: unused.
        name: the ranks must agree on it.

    Returns:
        On the root `obj` itself, and on the other ranks a copy of it.

    Example:
        config = hvd.broadcast_object({"seed": 7} if hvd.rank() == 0 else None)
    """
    is_root = jobs.current().context.rank == root_rank
    group = _group_of_member(process_set)
    with as_invalid_argument(ValueError):
        sent = _ByValue(obj if is_root else None)
        received = collectives.broadcast_object(sent, as_root(root_rank), group=group, name=name)
    return obj if is_root else received


def broadcast_object_fn(
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Callable[[Any], Any]:
    """Fixes all arguments of `broadcast_object` but the object.

    Args:
        root_rank, session, name, process_set: as for `broadcast_object`.

    Returns:
        A function that takes an object, and returns the root's.

    Example:
        from_root = hvd.broadcast_object_fn(root_rank=0)
        config = from_root(config)
    """
    return partial(broadcast_object, root_rank=root_rank, name=name, process_set=process_set)


@collective
def allgather_object(
    obj: Any,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Gives every rank the objects of all. They are pickled, so the ranks must trust each other.

    Args:
        obj: anything that cloudpickle can pickle.
        session, name, process_set: as for `broadcast_object`.

    Returns:
        A list of every rank's `obj`, in rank order.

    Example:
        reports = hvd.allgather_object({"rank": hvd.rank(), "files": files})
    """
    jobs.current()
    group = _group_of_member(process_set)
    return collectives.allgather_object(_ByValue(obj), group=group, name=name)


class _ByValue:
    """Pickles an object with cloudpickle, which handles lambdas and the script's own classes.

    It unpickles as the object itself. The pickling happens inside Rankwise's call, so that a
    failure on one rank is raised on all.
    """

    def __init__(self, obj: object) -> None:
        self._obj = obj

    def __reduce__(self) -> tuple[Any, ...]:
        return cloudpickle.loads, (cloudpickle.dumps(self._obj),)


def _group_of_member(process_set: ProcessSet) -> collectives.Group | None:
    group = ready_group(process_set)
    if is_non_member(group):
        raise tf.errors.InvalidArgumentError(None, None, non_member_message(process_set))
    return group
