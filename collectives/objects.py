"""Collectives of Python objects. They use pickle, so the ranks must trust each other."""

import pickle
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from devices.errors import describe_exception

from .arguments import check_name, checked_root
from .groups import Group, Link
from .launch import launch, ready_link
from .plans import Plan, Signature
from .tracing import unconverted

T = TypeVar("T")


@unconverted
def broadcast_object(
    obj: T, root: int = 0, *, group: Group | None = None, name: str | None = None
) -> T:
    """Gives every rank a copy of the `obj` of the global rank `root`. The others' is ignored."""
    link = ready_link(group)
    with link:
        place = checked_root(root, link)
        signature = _signature("broadcast_object", name, ("root", int(root)))
    result: T = exchange(link, signature, obj if link.rank == place else None)[place]
    return result


@unconverted
def allgather_object(obj: T, *, group: Group | None = None, name: str | None = None) -> list[T]:
    """Gives every rank the list of all ranks' `obj`."""
    link = ready_link(group)
    with link:
        signature = _signature("allgather_object", name)
    return exchange(link, signature, obj)


def exchange(
    link: Link, signature: Signature, obj: object, timeout: float | None = None
) -> list[Any]:
    """Every rank's `obj`. If one cannot be pickled, all ranks raise."""
    try:
        payload, failure = pickle.dumps(obj, pickle.HIGHEST_PROTOCOL), None
    except Exception as error:
        payload, failure = f"a {type(obj).__name__}: {describe_exception(error)}".encode(), error
    plan = Plan(link, signature, "allgather", ("the pickle", "its length"), timeout=timeout)
    with tf.device("/device:CPU:0"):
        header = tf.constant([[len(payload), failure is not None]], tf.int64)
        joined, headers = launch(plan, [tf.constant(np.frombuffer(payload, np.uint8)), header])

    lengths, failed = headers.numpy().T
    parts = np.split(joined.numpy(), np.cumsum(lengths)[:-1])
    if failed.any():
        place = failed.argmax()
        raise TypeError(
            f"{signature.title}: rank {link.ranks[place]} cannot pickle "
            f"{parts[place].tobytes().decode()}. Pass a picklable object."
        ) from failure
    return [pickle.loads(part.data) for part in parts]


def check_eager(function: str) -> None:
    if not tf.executing_eagerly():
        raise RuntimeError(
            f"{function} cannot run inside tf.function, where it would run only while tracing. "
            "Call it outside."
        )


def _signature(function: str, name: str | None, *fields: tuple[str, object]) -> Signature:
    check_name(name)
    check_eager(function)
    return Signature(function, name, fields)
