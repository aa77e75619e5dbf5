"""Duplicates a communicator while another thread may be using it.

Only point-to-point messages can pass there, since they cannot be taken for part of a collective.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from ..watchdog.reports import Cause, PendingCall, Progress
from .mpi_lock import calling_mpi
from .tree import tally_bytes
from .waits import poll_until

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_HELLO_TAG, _CREATE_TAG = 1, 2


class Rendezvous:
    """The wait for all ranks before the duplicate is made.

    The watchdog follows it like a call, and so can name the ranks that have not come.
    """

    def __init__(self, start_watching: Callable[["Rendezvous"], Callable[[], None]]) -> None:
        """`start_watching` returns the function that ends the watching."""
        self._start_watching = start_watching
        self._progress = Progress()
        self.cause: Cause | None = None
        """Why the wait was given up."""

    def duplicate(self, comm: "Intracomm", title: str, timeout: float | None) -> "Intracomm":
        """Returns once all ranks of `comm` have called it. `title` names the wait in reports."""
        call = PendingCall(1, title, timeout=timeout)
        self._progress = self._progress._replace(begun=1, call=call)
        stop_watching = self._start_watching(self)
        try:
            self._wait_for_all(comm)
            with calling_mpi():
                group = comm.Get_group()
                duplicate = comm.Create_group(group, _CREATE_TAG)  # It spins, hence the wait above.
                group.Free()
        finally:
            self._progress = self._progress._replace(call=None)
            stop_watching()
        return duplicate

    def give_up(self) -> None:
        """Ends this rank's wait, from another thread."""
        self.cause = self.cause or Cause.DEPARTURE

    def decline(self) -> None:
        """Lets the ranks that wait, now or later, know that this one will never come."""
        if not self._progress.begun:
            self._start_watching(self)()

    def sample(self) -> Progress:
        return self._progress

    def fail(self, cause: Cause, report: str) -> None:
        if self.cause is None:
            self.cause, self._progress = cause, self._progress._replace(failure=report)

    def _wait_for_all(self, comm: "Intracomm") -> None:
        with calling_mpi():
            ranks = range(comm.size)
        tally_bytes(comm, ranks, b"", _HELLO_TAG, partial(poll_until, check=self._check))

    def _check(self) -> None:
        if self.cause is not None:
            raise RuntimeError(self._progress.failure)
