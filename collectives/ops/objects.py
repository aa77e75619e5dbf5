"""Collectives of Python objects. They use pickle, so the ranks must trust each other.

They run at once even while a graph is being built for a Session. They also leave TensorFlow's
eager runtime unstarted, since it would take the devices that the Session has yet to choose from.
"""

import pickle
import struct
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from hashlib import blake2b
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from devices.internal import describe_exception

from ..dispatch import checking_arguments, counting_skipped_call
from ..graph.eager import allreduce_numbers, broadcast_bytes, gather_bytes
from ..graph.tf_internals import eager_mode, no_autograph
from ..planning.plans import Plan, Signature
from ..runtime.groups import Group, ProcessGroup
from .arguments import check_name, checked_root

T = TypeVar("T")

_HEADER = struct.Struct("=Q?")  # a pickle's length, and whether it is an error message instead
# Small pickles are gathered in one call, which copies them several times. Each larger one is
# broadcast in place.
_LARGEST_GATHERED_BYTES = 1 << 20


@no_autograph
def broadcast_object(
    obj: T, root: int = 0, *, group: Group | None = None, name: str | None = None
) -> T:
    """Gives every rank a copy of one rank's object. It cannot run inside a tf.function.

    Args:
        obj: anything that can be pickled. It is ignored on all ranks but the root.
        root: the global rank whose object is sent.
        group, name: as for `allreduce`.

    Returns:
        The copy, on the root too.

    Example:
        config = collectives.broadcast_object({"seed": 7} if devices.rank() == 0 else None)
    """
    with _checking(group) as pg:
        place = checked_root(root, pg)
        signature = _signature("broadcast_object", name, ("root", int(root)))
    result: T = exchange(pg, signature, obj if pg.rank == place else None)[place]
    return result


@no_autograph
def allgather_object(obj: T, *, group: Group | None = None, name: str | None = None) -> list[T]:
    """Gives every rank a copy of every rank's object. It cannot run inside a tf.function.

    Args:
        obj: anything that can be pickled.
        group, name: as for `allreduce`.

    Returns:
        The objects, in rank order.

    Example:
        reports = collectives.allgather_object({"rank": devices.rank(), "files": files})
    """
    with _checking(group) as pg:
        signature = _signature("allgather_object", name)
    return exchange(pg, signature, obj)


def allgather_alike(obj: T, *, group: Group | None, name: str) -> list[T]:
    """As `allgather_object`, for objects that are usually equal, and that nobody changes.

    Those cost one hash at any number of ranks, and the list then repeats one copy.
    """
    with _checking(group) as pg:
        signature = _signature("allgather_object", name)
    return exchange(pg, signature, obj, expects_equal=True)


def is_equal_everywhere(content: bytes, *, group: Group | None, name: str) -> bool:
    """Whether all ranks have passed the same bytes. Only a hash of them travels."""
    with _checking(group) as pg:
        signature = _signature("allgather_object", name)
    _bind_devices(pg)
    return _have_same_hash(pg, signature, content, None)


def exchange(
    pg: ProcessGroup,
    signature: Signature,
    obj: object,
    timeout: float | None = None,
    expects_equal: bool = False,
) -> list[Any]:
    """Every rank's `obj`. If one cannot be pickled, all ranks raise."""
    try:
        payload, failure = pickle.dumps(obj, pickle.HIGHEST_PROTOCOL), None
    except Exception as error:
        text = f"a {type(obj).__name__}: {describe_exception(error)}"
        payload, failure = text.encode(errors="replace")[:_LARGEST_GATHERED_BYTES], error
    _bind_devices(pg)
    if expects_equal and _have_same_hash(pg, signature, payload, timeout) and not failure:
        return [pickle.loads(payload)] * pg.size
    plan = Plan(pg, signature, "allgather", ("the pickle",), timeout=timeout)
    is_large = len(payload) > _LARGEST_GATHERED_BYTES
    own = _HEADER.pack(len(payload), failure is not None) + (b"" if is_large else payload)
    rest = memoryview(gather_bytes(plan, own))

    pickles: list[Any] = []
    large_lengths = {}
    for place, rank in enumerate(pg.ranks):
        length, has_failed = _HEADER.unpack_from(rest)
        if length > _LARGEST_GATHERED_BYTES:
            large_lengths[place], length = length, 0
        part, rest = rest[_HEADER.size :][:length], rest[_HEADER.size + length :]
        if has_failed:
            raise TypeError(
                f"{signature.title}: rank {rank} cannot pickle "
                f"{bytes(part).decode(errors='replace')}. Pass a picklable object."
            ) from failure
        pickles.append(part)

    for root, length in large_lengths.items():
        with eager_mode(), counting_skipped_call(pg):  # Memory may run out on one rank.
            is_own = root == pg.rank
            pickles[root] = (
                np.frombuffer(payload, np.uint8) if is_own else np.empty(length, np.uint8)
            )
        plan = Plan(pg, signature, "broadcast", ("the pickle",), root=root, timeout=timeout)
        broadcast_bytes(plan, pickles[root])
    del payload
    # Each pickle is freed as soon as it has been read.
    pickles.reverse()
    return [pickle.loads(pickles.pop()) for _ in pg.ranks]


def _have_same_hash(
    pg: ProcessGroup, signature: Signature, content: bytes, timeout: float | None
) -> bool:
    """A sum tells it as surely as a minimum and maximum, and also misses a rank that has joined."""
    if pg.size == 1:
        return True
    own = np.frombuffer(blake2b(content, digest_size=16).digest(), np.uint32).astype(np.int64)
    plan = Plan(pg, signature, "allreduce", ("the hash",), timeout=timeout)
    return np.array_equal(allreduce_numbers(plan, own), own * pg.size)


def _bind_devices(pg: ProcessGroup) -> None:
    if pg.late_binding:
        with eager_mode():
            pg.late_binding.bind()


def check_eager(function: str) -> None:
    if tf.inside_function() and not tf.executing_eagerly():
        raise RuntimeError(
            f"{function} cannot run inside tf.function, where it would run only while tracing. "
            "Call it outside."
        )


@contextmanager
def _checking(group: Group | None) -> Iterator[ProcessGroup]:
    """Encloses the checks of a call's arguments, as those of an eager call."""
    mode = nullcontext() if tf.inside_function() else eager_mode()
    with mode, checking_arguments(group) as pg:
        yield pg


def _signature(function: str, name: str | None, *fields: tuple[str, object]) -> Signature:
    check_name(name)
    check_eager(function)
    return Signature(function, name, fields)
