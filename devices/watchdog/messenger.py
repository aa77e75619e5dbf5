"""Control messages between ranks, which arrive whatever the receiver's script is doing."""

import ctypes
import threading
import time
from collections import deque
from collections.abc import Callable
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from ..log import surviving

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm, Request

IDLE_SECONDS, BUSY_SECONDS = 0.05, 0.005
_MESSAGE_TAG, PING_TAG = 0, 1
_SENDS_PER_TURN = 64  # so that the first answers are read while thousands of questions go out

_messengers: list["MpiMessenger"] = []


class _Send(NamedTuple):
    rank: int
    tag: int
    request: "Request"


class MpiMessenger:
    """A thread that delivers each message to the handler for its type.

    Only that thread sends, since even a non-blocking send can block when the network is down. It
    lasts until all ranks have finished, so that the others can learn that this one has left.
    """

    def __init__(self, comm: "Intracomm") -> None:
        """Takes over `comm`, which must carry nothing else."""
        self.rank, self.size = comm.rank, comm.size
        self.handlers: dict[type, Callable[[int, Any], None]] = {}
        """By a message's type. Each gets the sender and the message, and must not block."""
        self.have_all_finished = False
        self.have_all_saved = False
        """Whether every rank has finished with `has_saved`."""
        self._comm = comm
        self._lock = threading.RLock()
        self._outbox: deque[tuple[int, int, object]] = deque()
        self._sends: list[_Send] = []
        self._receives: deque[tuple[int, Request]] = deque()
        self._is_closing = self._has_saved = False
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="rankwise-messenger", daemon=True)
        self._heartbeat: threading.Thread | None = None
        self._stop_heartbeat = ctypes.c_bool()

    def start(self) -> None:
        """Call it once the handlers are in place."""
        _messengers.append(self)
        self._thread.start()

    def start_heartbeat(self, receive_pings: Callable[["Intracomm", ctypes.c_bool], None]) -> None:
        """Leaves the pings to a native loop, which runs until its flag is set.

        The rank then counts as alive even while its script holds the GIL.
        """
        if self._heartbeat is None:
            arguments = self._comm, self._stop_heartbeat
            self._heartbeat = threading.Thread(
                target=receive_pings, args=arguments, name="rankwise-heartbeat", daemon=True
            )
            self._heartbeat.start()

    def send(self, rank: int, message: object) -> None:
        self._post(rank, _MESSAGE_TAG, message)

    def ping(self, rank: int) -> None:
        self._post(rank, PING_TAG, None)

    @property
    def backlog(self) -> int:
        """How many messages have been sent and not yet received."""
        return len(self._outbox) + len(self._sends)

    def unread_by(self) -> set[int]:
        """The ranks that have not received what has gone out to them, or is going out now."""
        return {rank for rank, _, _ in (*islice(self._outbox.copy(), 1), *self._sends)}

    def unanswered_pings(self) -> set[int]:
        return {rank for rank, tag, _ in (*self._outbox.copy(), *self._sends) if tag == PING_TAG}

    def close(self, has_saved: bool = False) -> None:
        """Says that this rank has finished. Only the first call counts."""
        if not self._is_closing:
            self._has_saved, self._is_closing = has_saved, True
        self._wake.set()

    @property
    def is_open(self) -> bool:
        return self._thread.is_alive()

    def _post(self, rank: int, tag: int, message: object) -> None:
        with self._lock:
            if not self.have_all_finished:
                self._outbox.append((rank, tag, message))
        self._wake.set()

    def _serve(self) -> None:
        from mpi4py import MPI

        self._deliver_until(lambda: self._is_closing and not self.backlog)
        all_saved = ctypes.c_int(self._has_saved)
        self._deliver_until(self._comm.Iallreduce(MPI.IN_PLACE, [all_saved, MPI.INT], MPI.MIN).Test)
        self.have_all_saved = bool(all_saved.value)
        # Nobody needs an answer now, but some may be under way, and MPI objects to unread ones.
        with self._lock:
            self.have_all_finished = True
        self._deliver_until(lambda: not self.backlog)
        self._deliver_until(self._comm.Ibarrier().Test)
        self._deliver_until(lambda: not self._receives)
        self._stop_heartbeat.value = True
        if self._heartbeat is not None:
            self._heartbeat.join()
        self._comm.Free()

    def _deliver_until(self, is_done: Callable[[], bool]) -> None:
        start = time.monotonic()
        while not is_done():
            self._wake.clear()
            for step in (self._send_some, self._receive_all):
                with surviving("The messenger"):
                    step()
            pause = BUSY_SECONDS if self._sends or self._receives else IDLE_SECONDS
            if not self._outbox:
                self._wake.wait(min(pause, (time.monotonic() - start) / 8))

    def _send_some(self) -> None:
        for _ in range(min(len(self._outbox), _SENDS_PER_TURN)):
            rank, tag, message = self._outbox[0]
            try:
                self._sends.append(_Send(rank, tag, self._comm.issend(message, rank, tag)))
            finally:
                self._outbox.popleft()
        self._sends = [send for send in self._sends if not send.request.Test()]

    def _receive_all(self) -> None:
        from mpi4py import MPI

        status, probe = MPI.Status(), self._comm.improbe
        # A probe that finds nothing may itself have fetched a message from the network.
        while found := probe(status=status) or probe(status=status):
            self._receives.append((status.source, found.irecv()))
        for _ in range(len(self._receives)):
            sender, request = self._receives.popleft()
            is_complete, message = request.test()
            if not is_complete:
                self._receives.append((sender, request))
            elif handler := self.handlers.get(type(message)):
                handler(sender, message)


def close_all(has_saved: bool = False) -> None:
    for messenger in _messengers:
        messenger.close(has_saved)


def is_any_open() -> bool:
    """Whether a messenger still uses MPI, which must then not be finalised."""
    return any(messenger.is_open for messenger in _messengers)


def have_finished(ranks: int) -> bool:
    """Whether so many ranks are known to have finished."""
    return any(each.have_all_finished and each.size == ranks for each in _messengers)


def have_saved(ranks: int) -> bool:
    """Whether so many ranks are known to have finished, all of them after a save."""
    return any(each.have_all_saved and each.size == ranks for each in _messengers)
