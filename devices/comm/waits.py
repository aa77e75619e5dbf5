"""The waits that Python code makes in MPI, as the watchdog sees them."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from ..watchdog.exits import abort_at_exit
from ..watchdog.reports import Cause, PendingCall, Progress
from .mpi_lock import calling_mpi
from .tree import Wait

if TYPE_CHECKING:
    from mpi4py.MPI import Request

T = TypeVar("T")

# A call has several rounds, each of which a napping rank may hold up. With naps this short beside
# the wait so far, all rounds together add only a fraction to it, even among thousands of ranks.
NAP_FRACTION, LONGEST_NAP_SECONDS = 1 / 64, 0.01

_abandoned: list[object] = []  # MPI cannot cancel these requests, and may still use their buffers.


def poll_until(poll: Callable[[], T], check: Callable[[], None]) -> T:
    """Repeats a call of MPI until its result is true, or `check` raises. MPI's own wait spins."""
    began = time.monotonic()
    try:
        while True:
            with calling_mpi():
                # A call that finds nothing may itself have fetched a message from the network.
                if result := poll() or poll():
                    return result
            check()
            time.sleep(min((time.monotonic() - began) * NAP_FRACTION, LONGEST_NAP_SECONDS))
    except BaseException:
        _abandoned.append(poll)
        raise


class WaitTracker:
    """The waits on one communicator. Once one has failed, the ranks are out of step for good."""

    def __init__(self) -> None:
        self._progress = Progress()

    @contextmanager
    def blocking(self, title: str) -> Iterator[None]:
        """Encloses a call that nothing can interrupt, so the job ends if it stalls."""
        self._check()
        number = self._progress.begun + 1
        call = PendingCall(number, title, thread=threading.get_ident())
        self._progress = self._progress._replace(steps=number, begun=number, call=call)
        try:
            yield
        finally:
            self._progress = self._progress._replace(call=None)

    @contextmanager
    def polling(self, title: str) -> Iterator[Wait]:
        """Encloses a call that is made of non-blocking ones, and gives the way to wait for each."""
        with self.blocking(title):
            try:
                yield partial(poll_until, check=self._check)
            except BaseException:
                self.fail(Cause.INTERRUPT, f"{title} was interrupted.")
                abort_at_exit()
                raise

    def complete(self, title: str, start: Callable[[], "Request"]) -> None:
        """Makes a non-blocking call and waits for it."""
        with self.polling(title) as wait:
            with calling_mpi():
                request = start()
            wait(request.Test)

    def sample(self) -> Progress:
        return self._progress

    def fail(self, cause: Cause, report: str) -> None:
        self._progress = self._progress._replace(failure=self._progress.failure or report)

    def _check(self) -> None:
        if self._progress.failure:
            raise RuntimeError(self._progress.failure)
