"""The native core, as `native/core/exports.cc` offers it."""

import ctypes
from collections import deque
from collections.abc import Sequence
from ctypes import (
    POINTER,
    byref,
    c_bool,
    c_char,
    c_char_p,
    c_double,
    c_int,
    c_int32,
    c_size_t,
    c_uint64,
    c_void_p,
    py_object,
)
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from devices import ConfigurationError
from devices.internal import (
    Cause,
    MpiTeam,
    NodeLayout,
    PendingCall,
    Progress,
    free_communicator,
    mutex_address,
)

from ..abi import ERROR_BYTES, Table, address_of_function, call_native

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

# A wait spins this long before it sleeps, since waking takes some 50 microseconds. Where ranks
# share cores, spinning delays the very rank that is being waited for. That does not hold for
# MPI, which moves a message only while it is polled, and cannot wake a sleeper.
SPIN_SECONDS = 500e-6
OVERSUBSCRIBED_SPIN_SECONDS = 20e-6

_MPI_FUNCTIONS = ("Iallgather", "Iallgatherv", "Ialltoallv", "Ibcast", "Test", "Error_string")

members_by_channel: dict[int, tuple[tuple[int, ...], Sequence[int]]] = {}
"""The key and the global ranks of each channel's team, for the timeline, which reads it late."""
_closed: deque[int] = deque()
_REMEMBERED_CHANNELS = 4096


class _Membership(ctypes.Structure):
    _fields_ = (
        ("rank", c_int32),
        ("size", c_int32),
        ("global_ranks", POINTER(c_int32)),
        ("spin_seconds", c_double),
    )


class _MpiLibrary(ctypes.Structure):
    _fields_ = (
        ("communicator", c_size_t),
        ("byte_type", c_size_t),
        *((name.lower(), c_void_p) for name in _MPI_FUNCTIONS),
        ("mutex", c_void_p),
    )


class _NodeLayout(ctypes.Structure):
    _fields_ = (
        *((name, c_int32) for name in ("local_rank", "local_size", "shards", "nodes")),
        ("weight", c_double),
    )


class _Sample(ctypes.Structure):
    _fields_ = (
        ("steps", c_uint64),
        ("handshakes", c_uint64),
        ("is_busy", c_bool),
        ("failure", c_char * ERROR_BYTES),
        ("handshake", c_uint64),
        ("thread", c_uint64),
        ("timeout_seconds", c_double),
        ("title", c_char * 256),
        ("source", c_char * 1024),
    )


@cache
def library() -> ctypes.CDLL:
    path = Path(__file__).parent.with_name("libcore.so")
    if not path.exists():
        raise ConfigurationError(
            f"{path} is missing, so this is a source folder and not an installed Rankwise. "
            "Run `pip install .` there, and start Python from another folder."
        )
    core = ctypes.CDLL(str(path))
    core.rankwise_window_bytes.restype = c_size_t
    core.rankwise_idle_pool_bytes.restype = c_size_t
    core.rankwise_instruction_set.restype = c_char_p
    core.rankwise_last_failure.restype = c_char_p
    core.rankwise_allreduce_array.argtypes = (c_char_p, c_int, c_int, py_object, py_object)
    core.rankwise_hold_progress.restype = c_void_p
    core.rankwise_take_timeline.restype = c_char_p
    return core


def window_bytes(ranks: int) -> int:
    return int(library().rankwise_window_bytes(ranks))


def instruction_set() -> str:
    return str(library().rankwise_instruction_set().decode())


class Channel:
    """A team's native half: over the shared memory at `window`, or else over MPI."""

    def __init__(self, team: MpiTeam, window: int | None) -> None:
        members = _Membership(
            team.rank,
            team.size,
            (c_int32 * team.size)(*team.ranks),
            OVERSUBSCRIBED_SPIN_SECONDS if team.oversubscribed and window else SPIN_SECONDS,
        )
        # A rank that is setting something up must not meet the others' data.
        self._comm = None if window else team.new_communicator()
        self._id = c_uint64()
        self.host_table = Table()
        call_native(
            library().rankwise_open,
            byref(members),
            c_void_p(window),
            None if self._comm is None else byref(_mpi_library(self._comm)),
            byref(self._id),
            byref(self.host_table),
        )
        self.id = self._id.value
        self._closed_early = False
        """Whether it has closed before it could tell the others of calls that it left out."""
        members_by_channel[self.id] = team.key, team.ranks
        self._progress = c_void_p(library().rankwise_hold_progress(self._id))
        self._stop_watching = team.watch_progress(self)

    def attach_vendor(self, table: Table, is_self_test: bool = False) -> None:
        call_native(library().rankwise_attach_vendor, self._id, byref(table), c_bool(is_self_test))

    def has_stream_waited(self) -> bool:
        """Whether a device's stream has waited for the vendor's transfer in the host's place."""
        answer = c_bool()
        call_native(library().rankwise_has_stream_waited, self._id, byref(answer))
        return answer.value

    def attach_hierarchy(
        self, layout: NodeLayout, rank: int, node: "Channel", cross: "Channel | None"
    ) -> None:
        place, size = layout.node.index(rank), len(layout.node)
        native = _NodeLayout(place, size, layout.shards, layout.nodes, layout.weight)
        ids = c_uint64(node.id), c_uint64(cross.id if cross else 0)
        call_native(library().rankwise_attach_hierarchy, self._id, byref(native), *ids)

    def sample(self) -> Progress:
        sample = _Sample()
        library().rankwise_sample(self._progress, byref(sample))
        title, source, failure = (
            text.decode(errors="replace") for text in (sample.title, sample.source, sample.failure)
        )
        timeout = sample.timeout_seconds if sample.timeout_seconds >= 0 else None
        call = PendingCall(sample.handshake, title, source, sample.thread, timeout)
        has_left_out = self._closed_early or bool(library().rankwise_has_left_out_calls(self._id))
        pending = call if sample.is_busy else None
        return Progress(sample.steps, sample.handshakes, pending, failure, has_left_out)

    def fail(self, cause: Cause, report: str) -> None:
        library().rankwise_fail(self._progress, cause.value, report.encode(errors="replace"))

    def close(self) -> bool:
        """Returns whether a call had failed half-way."""
        was_broken, self._closed_early = c_bool(), self.sample().has_left_out_calls
        call_native(library().rankwise_close, self._id, byref(was_broken))
        self._stop_watching()
        _closed.append(self.id)
        if len(_closed) > _REMEMBERED_CHANNELS:
            members_by_channel.pop(_closed.popleft(), None)
        library().rankwise_release_progress(self._progress)
        if self._comm is not None and not was_broken:  # Otherwise MPI may still be using it.
            free_communicator(self._comm)
        return was_broken.value


def mpi_functions(*names: str) -> list[int]:
    """The addresses of these functions in whichever MPI mpi4py has loaded."""
    from mpi4py import MPI

    loaded = ctypes.CDLL(MPI.__file__)  # a lookup here also searches the libraries that it links
    return [address_of_function(loaded[f"MPI_{name}"]) for name in names]


def _mpi_library(comm: "Intracomm") -> _MpiLibrary:
    from mpi4py import MPI

    functions = mpi_functions(*_MPI_FUNCTIONS)
    return _MpiLibrary(comm.handle, MPI.BYTE.handle, *functions, mutex_address())
