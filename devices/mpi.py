"""Starting MPI, and ending a job through it."""

import atexit
import os
import sys
import time
from types import TracebackType
from typing import TYPE_CHECKING, NoReturn

from .errors import ConfigurationError
from .launch_checks import check_before_start, check_world
from .launchers import own_launch
from .mpi_library import load_library

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm


def find_communicator(given: object) -> "Intracomm | None":
    """The ranks of the job, or None for a lone process. Starts MPI if there is a launcher."""
    launch = own_launch()
    if given is None and launch is None and "mpi4py.MPI" not in sys.modules:
        return None
    try:
        library = load_library()
    except (ImportError, RuntimeError) as error:
        starter = launch.launcher.name if launch else "a launcher"
        raise ConfigurationError(
            f"This process was started by {starter}, but no MPI library can be loaded. Load your "
            f"cluster's MPI module, or run `pip install mpich`. mpi4py says: {error}"
        ) from None
    from mpi4py import MPI, rc

    if MPI.Is_finalized():
        raise ConfigurationError("MPI has been finalised. Remove the MPI.Finalize() call above.")
    if not MPI.Is_initialized():
        if launch:
            check_before_start(launch, library, os.environ)
        MPI.Init_thread(MPI.THREAD_MULTIPLE)
        _exit.must_finalize = rc.finalize is None  # the script turned mpi4py's own start off
    _exit.arm()
    if MPI.Query_thread() < MPI.THREAD_SERIALIZED:
        raise ConfigurationError(
            "MPI was started for the main thread only, but collectives run on TensorFlow's "
            "threads. Leave mpi4py.rc.threads and mpi4py.rc.thread_level at their defaults."
        )
    comm = MPI.COMM_WORLD if given is None else given
    if not isinstance(comm, MPI.Intracomm) or comm == MPI.COMM_NULL:
        raise ConfigurationError(
            f"initialize(comm={given!r}) is not valid. Pass an mpi4py intracommunicator that "
            "this process belongs to."
        )
    if launch:
        check_world(launch, library, MPI.COMM_WORLD.size)
    return comm


def library_name() -> str:
    return str(load_library())


def abort(exit_code: int) -> NoReturn:
    """Ends every rank. A normal exit would wait in MPI_Finalize for ranks that wait for us."""
    from mpi4py import MPI

    sys.stdout.flush()
    sys.stderr.flush()
    time.sleep(0.2)  # the launcher drops output that it has not forwarded yet
    MPI.COMM_WORLD.Abort(exit_code)
    os._exit(exit_code)


def abort_at_exit() -> None:
    """Makes this process end the whole job, as a failure, when it exits."""
    _exit.must_abort = True


class _Exit:
    """How a process that has joined an MPI job leaves it."""

    must_abort = False
    must_finalize = False
    _pid: int | None = None

    def arm(self) -> None:
        if self._pid is None:
            self._pid = os.getpid()
            self._report, sys.excepthook = sys.excepthook, self._on_exception
            atexit.register(self._on_exit)

    def _on_exception(
        self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        self._report(kind, error, traceback)
        if self._has_peers():
            abort(130 if isinstance(error, KeyboardInterrupt) else 1)

    def _on_exit(self) -> None:
        from mpi4py import MPI

        if self.must_abort and self._has_peers():
            abort(1)
        if self.must_finalize and os.getpid() == self._pid and not MPI.Is_finalized():
            MPI.Finalize()

    def _has_peers(self) -> bool:
        from mpi4py import MPI

        return os.getpid() == self._pid and not MPI.Is_finalized() and MPI.COMM_WORLD.size > 1


_exit = _Exit()
