"""A set of ranks and the slow, safe way in which they talk while setting up."""

import os
import pickle
import socket
import time
from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar, cast

from . import mpi
from .backend import Device
from .errors import ConfigurationError, describe_exception, name_ranks, ranks_by_value
from .log import logger
from .settings import Settings

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm, Request

T = TypeVar("T")


@dataclass(frozen=True)
class Member:
    rank: int
    """Global."""
    host: str
    node: int
    """The lowest rank that MPI puts on the same node."""
    machine: str
    """The same for all containers and nodes that one kernel runs."""
    cores: frozenset[int]
    device: Device | None = None


def ranks_sharing_devices(members: Sequence[Member]) -> list[list[int]]:
    users = ranks_by_value((m.rank, (m.machine, m.device.identity)) for m in members if m.device)
    return [ranks for ranks in users.values() if len(ranks) > 1]


class Team:
    """The ranks of a job or group, on a communicator that carries nobody else's traffic.

    All ranks call each method together. A lone process has no communicator and needs no MPI.
    """

    def __init__(self, comm: "Intracomm | None", settings: Settings) -> None:
        self.comm = comm
        self.settings = settings
        self.rank = comm.rank if comm else 0
        self.size = comm.size if comm else 1
        self.members: tuple[Member, ...] = ()
        self._shared_error: Exception | None = None
        self.crowded = False
        """Whether this machine has more ranks than cores for them."""

    @classmethod
    def gather(cls, parent: "Intracomm | None", settings: Settings) -> "Team":
        """Everyone in `parent`."""
        team = cls(None, settings)
        node = 0
        if parent is not None and parent.size > 1:
            from mpi4py import MPI

            comm, request = parent.Idup()
            team._wait(request)
            team = cls(comm, settings)
            local = comm.Split_type(MPI.COMM_TYPE_SHARED, key=comm.rank)
            node = local.bcast(comm.rank)
            local.Free()
        cores = frozenset(os.sched_getaffinity(0))
        own = Member(team.rank, socket.gethostname(), node, _machine_id(), cores)
        team.members = tuple(team.allgather(own))
        neighbours = team.neighbours()
        team.crowded = len(neighbours) > len(frozenset().union(*(m.cores for m in neighbours)))
        return team

    @property
    def own(self) -> Member:
        return self.members[self.rank]

    def on_own_node(self) -> list[Member]:
        return [member for member in self.members if member.node == self.own.node]

    def neighbours(self) -> list[Member]:
        """The members that compete with this one for cores and devices, itself included."""
        return [member for member in self.members if member.machine == self.own.machine]

    def nodes(self) -> list[int]:
        return sorted({member.node for member in self.members})

    def ranks_sharing_devices(self) -> list[list[int]]:
        """The global ranks on each device that has several."""
        return ranks_sharing_devices(self.members)

    def announce_devices(self, devices: Sequence[Device | None]) -> None:
        pairs = zip(self.members, devices, strict=True)
        self.members = tuple(replace(member, device=device) for member, device in pairs)

    def allgather(self, value: T) -> list[T]:
        if self.comm is None:
            return [value]
        pickled = pickle.dumps(value)
        own_length, lengths = array("q", [len(pickled)]), array("q", [0] * self.size)
        self._wait(self.comm.Iallgather(own_length, lengths))
        width = max(lengths)
        padded, everything = pickled.ljust(width), bytearray(width * self.size)
        self._wait(self.comm.Iallgather(padded, everything))
        return [pickle.loads(everything[i * width : (i + 1) * width]) for i in range(self.size)]

    def together(self, step: Callable[[], T]) -> list[T]:
        """Runs a local `step` and returns every rank's result. If it fails anywhere, all raise."""
        failure = None
        try:
            results, problem = [step()], ""
        except Exception as error:
            if error is self._shared_error:  # from a `together` inside the step
                raise
            results, problem = [], describe_exception(error)
            failure = None if isinstance(error, ConfigurationError) else error
        outcomes = self.allgather((results, problem))
        problems = ranks_by_value((i, text) for i, (_, text) in enumerate(outcomes) if text)
        if problems:
            self._shared_error = ConfigurationError(self._attribute(problems))
            raise self._shared_error from failure
        return [results[0] for results, _ in outcomes]

    def warn_once(self, warnings: Sequence[str]) -> None:
        """Prints each distinct warning of any rank, on the first rank alone."""
        pairs = [(i, text) for i, own in enumerate(self.allgather(warnings)) for text in own]
        if self.rank == 0:
            for text, ranks in ranks_by_value(pairs).items():
                logger.warning("%s", self._attribute({text: ranks}))

    def subset(self, ranks: Sequence[int]) -> "Team | None":
        """The team of these ranks, in this order; None on the others."""
        comm = None
        if self.comm is not None and len(ranks) > 1:
            included = self.rank in ranks
            key = ranks.index(self.rank) if included else 0
            comm = cast("Intracomm", self.comm.Split(included, key))
            if not included:
                comm.Free()
        if self.rank not in ranks:
            return None
        team = Team(comm, self.settings)
        team.members = tuple(self.members[rank] for rank in ranks)
        team.crowded = self.crowded
        return team

    def close(self) -> None:
        """Unlike the other methods, does not wait for anyone."""
        if self.comm is not None:
            from mpi4py import MPI

            if not MPI.Is_finalized():
                self.comm.Free()
            self.comm = None

    def _attribute(self, texts: dict[str, list[int]]) -> str:
        lines = []
        for text, ranks in texts.items():
            members = [self.members[rank] for rank in ranks]
            hosts = list(dict.fromkeys(member.host for member in members))
            where = ", ".join(hosts[:3]) + (", ..." if hosts[3:] else "")
            who = f"On {name_ranks(member.rank for member in members)} ({where}): "
            lines.append(text if len(ranks) == self.size else who + text)
        return "\n".join(lines)

    def _wait(self, request: "Request") -> None:
        """Polls, because MPI's own wait burns a core and knows no deadline."""
        start = time.monotonic()
        warn_at, timeout = self.settings.stall_warning, self.settings.timeout
        while not request.Test():
            waited = time.monotonic() - start
            if 0 < timeout <= waited:
                logger.error(_STALL + " If the wait is expected, raise RANKWISE_TIMEOUT.", timeout)
                mpi.abort(1)  # a pending MPI collective cannot be withdrawn
            if 0 < warn_at <= waited:
                logger.warning(_STALL, warn_at)
                warn_at = 0
            time.sleep(min(waited / 16, 0.01))


_STALL = (
    "This rank has waited %g s for the others while setting up. Every rank must call "
    "devices.initialize() and collectives.new_group()."
)


def _machine_id() -> str:
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return socket.gethostname()
