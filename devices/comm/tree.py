"""Tallies the ranks' values up a tree, and sends the result down again.

A rank receives at most five messages, in which a value that several ranks have stands once. MPI's
allgather would bring every rank's copy to every rank, and its reductions need a fixed size.
"""

import pickle
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from .mpi_lock import calling_mpi
from .tally import Tally, merge

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

MOST_CHILDREN = 4

Wait = Callable[[Callable[[], Any]], Any]
"""Repeats a call of MPI until its result is true, and returns that."""


def relatives(place: int, size: int) -> tuple[int | None, list[int]]:
    """The parent and children of a place. Each subtree is a block of places, after its root."""
    parent, root, end = None, 0, size
    while True:
        below = end - root - 1
        cuts = {root + 1 + below * part // MOST_CHILDREN for part in range(MOST_CHILDREN + 1)}
        subtrees = list(pairwise(sorted(cuts)))
        if root == place:
            return parent, [first for first, _ in subtrees]
        parent, (root, end) = root, next(each for each in subtrees if place < each[1])


def tally_bytes(
    comm: "Intracomm", ranks: Sequence[int], own: bytes, tag: int, wait: Wait
) -> Tally[bytes]:
    """Returns the bytes that each of the `ranks` of `comm` has passed, by its place among them."""
    with calling_mpi():
        place = ranks.index(comm.rank)
    parent, children = relatives(place, len(ranks))
    known = {own: [range(place, place + 1)]}
    for child in children:
        merge(known, pickle.loads(_receive(comm, ranks[child], tag, wait)))
    message: bytes | bytearray = pickle.dumps(known)
    if parent is not None:
        _send(comm, message, [ranks[parent]], tag, wait)
        message = _receive(comm, ranks[parent], tag, wait)
    _send(comm, message, [ranks[child] for child in children], tag, wait)
    return Tally(pickle.loads(message).items())


def _send(
    comm: "Intracomm", message: bytes | bytearray, ranks: list[int], tag: int, wait: Wait
) -> None:
    from mpi4py import MPI

    with calling_mpi():
        requests = [comm.Isend(message, rank, tag) for rank in ranks]
    wait(partial(MPI.Request.Testall, requests))


def _receive(comm: "Intracomm", rank: int, tag: int, wait: Wait) -> bytearray:
    from mpi4py import MPI

    with calling_mpi():
        status = MPI.Status()
    found = wait(partial(comm.Improbe, rank, tag, status))
    with calling_mpi():
        message = bytearray(status.Get_count())
        request = found.Irecv(message)
    wait(request.Test)
    return message
