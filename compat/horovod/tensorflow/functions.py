"""Sharing variables and Python objects."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import cloudpickle
import numpy as np
import tensorflow as tf

import collectives
from collectives import training

from ..common import job as jobs
from ..common.process_sets import ProcessSet, global_process_set
from ._calls import (
    as_outsider,
    checked_by_op,
    entry_point,
    in_session_graph,
    is_outsider,
    part_name,
    ready_group,
)
from ._movement import allgather, as_root, broadcast


@entry_point
def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    inplace: bool = False,
) -> Any:
    """Gives variables the values that they have on `root_rank`. In a session, run the result."""
    group = ready_group(process_set)
    if is_outsider(group):
        return tf.group(as_outsider(tf.constant(0), process_set))
    with checked_by_op(ValueError):
        return training.broadcast_variables(list(variables), as_root(root_rank), group=group)


def broadcast_global_variables(root_rank: int) -> Any:
    """The op that broadcasts all global variables of a TensorFlow 1 graph."""
    if tf.executing_eagerly():
        raise RuntimeError(
            "broadcast_global_variables needs a TensorFlow 1 graph, since eager execution has no "
            "global variables. Call hvd.broadcast_variables(model.variables, root_rank)."
        )
    return broadcast_variables(tf.compat.v1.global_variables(), root_rank)


@entry_point
def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """The `obj` of `root_rank`. It travels by cloudpickle, so the ranks must trust each other."""
    is_root = jobs.current().context.rank == root_rank
    if in_session_graph():
        return broadcast_object_fn(root_rank, session, name, process_set)(obj)
    group = _group_of_member(process_set)
    with checked_by_op(ValueError):
        sent = _ByValue(obj if is_root else None)
        received = collectives.broadcast_object(sent, as_root(root_rank), group=group)
    return obj if is_root else received


def broadcast_object_fn(
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Callable[[Any], Any]:
    """A `broadcast_object` that adds its ops to the graph now, and none when it is called."""
    is_root = jobs.current().context.rank == root_rank
    if not in_session_graph():
        return lambda obj: broadcast_object(obj, root_rank, session, name, process_set)
    with _graph_of(session):
        own = tf.compat.v1.placeholder(tf.uint8, [None])
        name = name or "broadcast_object"
        length = broadcast(tf.size(own), root_rank, f"{name}_length", process_set=process_set)
        padded = tf.pad(own, [[0, length - tf.size(own)]])
        shared = broadcast(padded, root_rank, name, process_set=process_set)

    def broadcast_one(obj: Any) -> Any:
        payload = evaluate(shared, session, {own: _as_bytes(obj) if is_root else []})
        return obj if is_root else cloudpickle.loads(payload.tobytes())

    return broadcast_one


@entry_point
def allgather_object(
    obj: Any,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Every rank's `obj`, in rank order."""
    jobs.current()
    if not in_session_graph():
        group = _group_of_member(process_set)
        return collectives.allgather_object(_ByValue(obj), group=group)
    with _graph_of(session):
        own = tf.compat.v1.placeholder(tf.uint8, [None])
        name = name or "allgather_object"
        fetches = (
            allgather(own, name, process_set=process_set),
            allgather(tf.shape(own), part_name(name, "length"), process_set=process_set),
        )
    joined, lengths = evaluate(fetches, session, {own: _as_bytes(obj)})
    return [cloudpickle.loads(part.tobytes()) for part in np.split(joined, lengths.cumsum()[:-1])]


def evaluate(fetches: Any, session: Any, feed: dict[Any, Any] | None = None) -> Any:
    session = session or tf.compat.v1.get_default_session()
    if session is None:
        raise ValueError(
            "In a TensorFlow 1 graph, objects are sent by a session. Pass session=, or make the "
            "call inside `with tf.compat.v1.Session():`."
        )
    return session.run(fetches, feed_dict=feed)


class _ByValue:
    """Unpickles as the object itself, which may be or hold a lambda or a class of the script's.

    Pickling waits for Rankwise, so that a failure on one rank is raised on all.
    """

    def __init__(self, obj: object) -> None:
        self._obj = obj

    def __reduce__(self) -> tuple[Any, ...]:
        return cloudpickle.loads, (cloudpickle.dumps(self._obj),)


def _group_of_member(process_set: ProcessSet) -> collectives.Group | None:
    group = ready_group(process_set)
    if is_outsider(group):
        as_outsider((), process_set)
    return group


def _as_bytes(obj: object) -> Any:
    return np.frombuffer(cloudpickle.dumps(obj), np.uint8)


@contextmanager
def _graph_of(session: Any) -> Iterator[None]:
    with getattr(session, "graph", tf.compat.v1.get_default_graph()).as_default():
        yield
