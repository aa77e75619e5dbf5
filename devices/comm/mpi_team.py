"""The control communicator: a set of ranks, and the slow but safe calls with which they set up."""

import os
import pickle
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, cast

from ..errors import ConfigurationError, describe_exception
from ..hardware.backend import Device
from ..hardware.member import Member, ranks_sharing_devices
from ..log import logger
from ..settings import Settings
from ..watchdog import exits
from ..watchdog.messenger import MpiMessenger
from ..watchdog.monitor import Watchdog, Watched
from ..wording import name_ranks, name_ranks_and_hosts, ranks_by_value
from . import mpi_memory
from .mpi_lock import calling_mpi
from .rendezvous import Rendezvous
from .roster import Members, Roster, Site
from .tally import Tally, compact
from .team import T, Team
from .tree import tally_bytes
from .waits import WaitTracker

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

INITIALIZE = "devices.initialize()"
_SETTING_UP = f"Setting up, in {INITIALIZE} or new_group(),"
# The next serial number would depend on when a rank asks for its duplicate.
_DUPLICATE = -1
_TALLY_TAG = 3  # The rendezvous has the lower ones.
_MOST_TEXTS = 8

# By their ranks in MPI's world. They last as long as MPI, since a rank can fail after `shutdown`.
_watchdogs: dict[Sequence[int], Watchdog] = {}


class MpiTeam(Team):
    """The ranks of a job or group, on a communicator that the script never uses.

    All ranks take each step together. A lone process has no communicator and needs no MPI.
    """

    ranks: Sequence[int]
    """The members' global ranks."""
    roster: Roster

    def __init__(self, comm: "Intracomm | None", settings: Settings) -> None:
        self.comm = comm
        self.settings = settings
        self.rank, self.size = 0, 1
        if comm:
            with calling_mpi():
                self.rank, self.size = comm.rank, comm.size
        self._shared_error: Exception | None = None
        self.oversubscribed = False
        """Whether this machine has more ranks than cores for them."""
        self.watchdog: Watchdog | None = None
        """The job's watchdog, which all its teams share. None in a job of one rank."""
        self.key: tuple[int, ...] = ()
        """Identifies this team on all its members. It is empty for the team of the whole job."""
        self.rendezvous = Rendezvous(partial(self.watch_progress, serial=_DUPLICATE))
        self._serials = count()
        self._waits = WaitTracker()
        self._cleanups = ExitStack()

    @classmethod
    def gather(cls, parent: "Intracomm | None", settings: Settings) -> "MpiTeam":
        """Makes the team of all ranks in `parent`, and starts its watchdog."""
        team = cls(parent if parent is not None and parent.size > 1 else None, settings)
        node = 0 if team.comm is None else team._meet(team.comm)
        if parent is not None and parent.size == _world_size():
            mpi_memory.unlink_own_file()
        site = Site(socket.gethostname(), node, _machine_id())
        team._enrol(Roster(team.tally(site)), range(team.size))
        cores = team.of_neighbours(frozenset(os.sched_getaffinity(0)))
        for member, own in zip(team.neighbours(), cores, strict=True):
            team.roster.neighbours[member.rank] = replace(member, cores=own)
        team.oversubscribed = len(cores) > len(frozenset().union(*cores))
        if team.watchdog and not team.watchdog.messenger:
            team._connect(team.watchdog)
        exits.grace_period = settings.grace_period
        return team

    def _enrol(self, roster: Roster, ranks: Sequence[int]) -> None:
        self.roster, self.ranks, self.members = roster, ranks, Members(roster, ranks)

    def _meet(self, parent: "Intracomm") -> int:
        """Waits for all ranks, and returns the lowest one of this node."""
        from mpi4py import MPI

        if (ranks := _world_ranks(parent)) not in _watchdogs:
            _watchdogs[ranks] = Watchdog.start(self.settings)
        self.watchdog = watchdog = _watchdogs[ranks]
        watchdog.settings = self.settings
        self._cleanups.callback(watchdog.finish_job)
        self._cleanups.callback(watchdog.add((), range(self.size), self.rank, self._waits))
        self._waits.complete(INITIALIZE, parent.Ibarrier)
        with self.waiting():
            self.comm = parent.Dup()
            local = self.comm.Split_type(MPI.COMM_TYPE_SHARED, key=self.rank)
            node: int = local.bcast(self.rank)
            local.Free()
        return node

    def _connect(self, watchdog: Watchdog) -> None:
        from mpi4py import MPI

        if MPI.Query_thread() == MPI.THREAD_MULTIPLE:
            messenger = MpiMessenger(self.new_communicator())
            watchdog.connect(messenger, self.roster.hosts)
            exits.ending.connect(messenger)
            messenger.start()
        elif self.rank == 0:
            logger.warning(
                "MPI was not started with MPI_THREAD_MULTIPLE, so reports cannot name missing "
                "ranks, and a rank that exits early is noticed only at RANKWISE_TIMEOUT. Leave "
                "mpi4py.rc.thread_level at its default."
            )

    @property
    def timeout(self) -> float:
        return self.settings.timeout

    @property
    def is_whole_job(self) -> bool:
        return not self.key

    @property
    def is_watched(self) -> bool:
        return self.watchdog is not None and self.size > 1

    def neighbours(self) -> list[Member]:
        """The members that compete with this one for cores and devices, itself included."""
        machine = self.own.machine
        return [member for member in self.members if member.machine == machine]

    def of_neighbours(self, value: T) -> list[T]:
        """Returns the value that each of the `neighbours` passes. Every member must call it."""
        return self.among(self.neighbours(), value)

    def among(self, members: Sequence[Member], value: T) -> list[T]:
        """As `allgather`, within each of several sets of members that do not overlap."""
        places = [self.ranks.index(member.rank) for member in members]
        return list(self._tally_pickles(value, places, _SETTING_UP).map(pickle.loads))

    def nodes(self) -> list[int]:
        return sorted({member.node for member in self.members})

    def announce_device(self, device: Device | None) -> None:
        """Records this rank's device for all teams. Every rank of the job must call it."""
        for member, theirs in zip(self.neighbours(), self.of_neighbours(device), strict=True):
            self.roster.neighbours[member.rank] = replace(member, device=theirs)
        shared = (each for each in ranks_sharing_devices(self.neighbours()) if self.rank in each)
        self.roster.first_users = self.tally(next(map(min, shared), None))

    def ranks_sharing_devices(self) -> list[list[int]]:
        first_users = list(self.roster.first_users)
        users = ranks_by_value((rank, first_users[rank]) for rank in self.ranks)
        return [ranks for first, ranks in users.items() if first is not None and len(ranks) > 1]

    def tally(self, value: T) -> Tally[T]:
        """As `allgather`, but members that have passed equal values share one copy."""
        return self._tally_pickles(value, range(self.size), _SETTING_UP).map(pickle.loads)

    def allgather(self, value: T, title: str = _SETTING_UP) -> list[T]:
        if self.comm is None:
            return [value]
        return list(map(pickle.loads, self._tally_pickles(value, range(self.size), title)))

    def _tally_pickles(self, value: object, places: Sequence[int], title: str) -> Tally[bytes]:
        own = pickle.dumps(value)
        if self.comm is None:
            return Tally([(own, [range(1)])])
        with self._waits.polling(title) as wait:
            return tally_bytes(self.comm, places, own, _TALLY_TAG, wait)

    def all_or_none(self, step: Callable[[], T]) -> T:
        """As `together`, but returns only this member's result, which stays here."""
        failure = None
        try:
            results, problem = [step()], ""
        except Exception as error:
            if error is self._shared_error:  # from a `together` inside the step
                raise
            results, problem = [], describe_exception(error)
            failure = None if isinstance(error, ConfigurationError) else error
        if any((texts := self.tally(problem)).values):
            problems = ranks_by_value((i, text) for i, text in enumerate(texts) if text)
            self._shared_error = ConfigurationError(self._attribute(problems))
            raise self._shared_error from failure
        return results[0]

    def together(self, step: Callable[[], T]) -> list[T]:
        return self.allgather(self.all_or_none(step))

    def warn_once(self, warnings: Sequence[str]) -> None:
        """Prints each distinct warning of any rank, on the first rank alone."""
        by_rank = self.tally(list(warnings))
        if self.rank == 0:
            pairs = ((i, text) for i, own in enumerate(by_rank) for text in own)
            for text, ranks in ranks_by_value(pairs).items():
                logger.warning("%s", self._attribute({text: ranks}))

    def subset(self, ranks: Sequence[int]) -> "MpiTeam | None":
        """Makes the team of these ranks, in this order. The other ranks call it too, and get None.

        Ranks may pass different sets, which form several teams at once, if no two overlap.
        """
        serial, is_included, comm = next(self._serials), self.rank in ranks, None
        if self.comm is not None:
            has_peers = is_included and len(ranks) > 1
            color, place = (ranks[0], ranks.index(self.rank)) if has_peers else (None, 0)
            comm = self.split_communicator(color, place)
        if not is_included:
            return None
        team = self._derived(comm, compact([self.ranks[rank] for rank in ranks]), serial)
        team._cleanups.callback(team.watch_progress(team._waits))  # noqa: SLF001
        return team

    def split_communicator(self, color: int | None, place: int) -> "Intracomm | None":
        """A communicator of the ranks that pass this `color`, if it is not None. All call it."""
        from mpi4py import MPI

        assert self.comm is not None
        with self.waiting(), _explaining_exhaustion():
            comm = self.comm.Split(MPI.UNDEFINED if color is None else color, place)
        return cast("Intracomm", comm) or None

    def new_communicator(self) -> "Intracomm":
        """A duplicate of `comm`, whose traffic cannot be taken for this team's. All call it."""
        assert self.comm is not None
        self._waits.complete(_SETTING_UP, self.comm.Ibarrier)  # The next call would spin.
        with self.waiting(), _explaining_exhaustion():
            return self.comm.Dup()

    def duplicate(self, title: str, timeout: float | None) -> "MpiTeam":
        """A team of the same members. Call it at most once, on any thread of every member."""
        comm = self.rendezvous.duplicate(self.comm, title, timeout) if self.comm else None
        team = self._derived(comm, self.ranks, _DUPLICATE)
        team._cleanups.callback(team.watch_progress(team._waits))  # noqa: SLF001
        return team

    def watch_progress(self, watched: Watched, serial: int | None = None) -> Callable[[], None]:
        """Has the watchdog follow `watched`, and returns the function that stops it.

        Every member must add the same things in the same order, unless it gives a `serial`.
        """
        if self.watchdog is None or self.size == 1:
            return lambda: None
        key = (*self.key, next(self._serials) if serial is None else serial)
        return self.watchdog.add(key, self.ranks, self.rank, watched)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Encloses a blocking call on `comm`, so that a stall in it is reported and ended."""
        with self._waits.blocking(_SETTING_UP), calling_mpi() if self.comm else nullcontext():
            yield

    def close(self) -> None:
        """Frees the communicator. Unlike the other steps, it does not wait for any rank."""
        if self.comm is not None:
            self.rendezvous.decline()
            free_communicator(self.comm)
            self.comm = None
        self._cleanups.close()

    def _derived(self, comm: "Intracomm | None", ranks: Sequence[int], serial: int) -> "MpiTeam":
        team = MpiTeam(comm, self.settings)
        team._enrol(self.roster, ranks)
        team.key = (*self.key, serial)
        team.oversubscribed, team.watchdog = self.oversubscribed, self.watchdog
        return team

    def _attribute(self, texts: dict[str, list[int]]) -> str:
        """Joins the texts, naming the ranks of each that does not come from all."""
        lines, hosts = [], list(self.roster.hosts)
        by_text = [(text, [self.ranks[place] for place in each]) for text, each in texts.items()]
        for text, ranks in by_text[:_MOST_TEXTS]:
            who = name_ranks_and_hosts(ranks, (hosts[rank] for rank in ranks))
            lines.append(text if len(ranks) == self.size else f"On {who}: {text}")
        if others := [rank for _, ranks in by_text[_MOST_TEXTS:] for rank in ranks]:
            lines.append(f"It has also failed on {name_ranks(others)}.")
        return "\n".join(lines)


def free_communicator(comm: "Intracomm") -> None:
    from mpi4py import MPI

    if not MPI.Is_finalized():
        with calling_mpi():
            comm.Free()


@contextmanager
def _explaining_exhaustion() -> Iterator[None]:
    from mpi4py import MPI

    try:
        yield
    except MPI.Exception as error:
        raise ConfigurationError(
            "MPI cannot make another communicator. If the script keeps hundreds of groups, reuse "
            f"them, or close() those that it has finished with. MPI says: {error}"
        ) from None


def _world_size() -> int:
    from mpi4py import MPI

    return MPI.COMM_WORLD.size


def _world_ranks(comm: "Intracomm") -> Sequence[int]:
    from mpi4py import MPI

    own, world = comm.Get_group(), MPI.COMM_WORLD.Get_group()
    try:
        return compact(own.Translate_ranks(range(comm.size), world))
    finally:
        own.Free()
        world.Free()


def _machine_id() -> str:
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return socket.gethostname()
