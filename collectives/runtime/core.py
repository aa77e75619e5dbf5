"""The native core, as `native/core/exports.cc` offers it."""

import ctypes
import os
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

_MPI_FUNCTIONS = ("Isend", "Irecv", "Ibcast", "Test", "Error_string")

members_by_channel: dict[int, tuple[tuple[int, ...], Sequence[int]]] = {}
"""The key and the global ranks of each channel's team, for the timeline, which reads it late."""
_closed: deque[int] = deque()
_REMEMBERED_CHANNELS = 4096


class _Membership(ctypes.Structure):
    _fields_ = (
        ("rank", c_int32),
        ("size", c_int32),
        ("global_ranks", POINTER(c_int32)),
        ("nodes", POINTER(c_int32)),
        ("is_oversubscribed", c_bool),
    )


class _MpiLibrary(ctypes.Structure):
    _fields_ = (
        ("communicator", c_size_t),
        ("leaders", c_size_t),
        ("byte_type", c_size_t),
        *((name.lower(), c_void_p) for name in _MPI_FUNCTIONS),
        ("mutex", c_void_p),
    )


class _NodeLayout(ctypes.Structure):
    _fields_ = (
        *((name, c_int32) for name in ("local_rank", "local_size", "shards", "nodes")),
        ("weight", c_double),
        ("cross", POINTER(c_int32)),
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


def create_memory_file() -> int:
    """Returns the descriptor of a new file that has no name, and is in no file system."""
    if (file := int(library().rankwise_create_memory_file())) < 0:
        raise OSError(-file, os.strerror(-file))
    return file


def instruction_set() -> str:
    return str(library().rankwise_instruction_set().decode())


class Channel:
    """A team's native half. Ranks with equal `nodes` share the memory at `window`."""

    def __init__(self, team: MpiTeam, nodes: Sequence[int], window: int) -> None:
        members = _Membership(
            team.rank,
            team.size,
            (c_int32 * team.size)(*team.ranks),
            (c_int32 * team.size)(*nodes),
            team.oversubscribed,
        )
        self._comms = _communicators(team, nodes)
        self._id = c_uint64()
        self.host_table = Table()
        call_native(
            library().rankwise_open,
            byref(members),
            c_void_p(window),
            byref(_mpi_library(self._comms)) if self._comms else None,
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

    def attach_hierarchy(self, layout: NodeLayout, rank: int) -> None:
        place, size = layout.node.index(rank), len(layout.node)
        cross = (c_int32 * layout.nodes)(*layout.cross) if layout.cross else None
        native = _NodeLayout(place, size, layout.shards, layout.nodes, layout.weight, cross)
        call_native(library().rankwise_attach_hierarchy, self._id, byref(native))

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
        for comm in () if was_broken else self._comms:  # MPI may still use a broken channel's.
            free_communicator(comm)
        return was_broken.value


def mpi_functions(*names: str) -> list[int]:
    """The addresses of the functions that mpi4py calls. A preloaded profiler's come first."""
    from mpi4py import MPI

    loaded = ctypes.CDLL(MPI.__file__)  # a lookup here also searches the libraries that it links
    process, symbols = ctypes.CDLL(None), (f"MPI_{name}" for name in names)
    return [address_of_function(getattr(process, each, None) or loaded[each]) for each in symbols]


def _communicators(team: MpiTeam, nodes: Sequence[int]) -> list["Intracomm"]:
    """None on one node. Otherwise one of all ranks, and then any other of the nodes' leaders.

    They are the channel's own, since a rank that is setting something up must not meet its data.
    """
    if (count := len(set(nodes))) == 1:
        return []
    everyone = team.new_communicator()
    if count == team.size:
        return [everyone]
    is_leader = nodes.index(nodes[team.rank]) == team.rank
    leaders = team.split_communicator(0 if is_leader else None, team.rank)
    return [everyone, leaders] if leaders else [everyone]


def _mpi_library(comms: Sequence["Intracomm"]) -> _MpiLibrary:
    from mpi4py import MPI

    handles = comms[0].handle, comms[-1].handle, MPI.BYTE.handle
    return _MpiLibrary(*handles, *mpi_functions(*_MPI_FUNCTIONS), mutex_address())
