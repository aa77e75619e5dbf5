"""Groups: the handle that a script holds, and the state behind it."""

import os
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import ExitStack
from functools import lru_cache, partial, wraps
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, cast
from weakref import ref

from devices.internal import LateBinding, MpiTeam, Transports, active_job, check_is_rank

from ..transport import Transport
from .core import Channel
from .steps import Steps
from .within_nodes import WithinNodes

P = ParamSpec("P")
T = TypeVar("T")

CACHED_PLANS = 1024


class Group:
    """Some or all ranks of the job, as `new_group` returns them. Pass it to a call as `group=`.

    Example:
        evens = collectives.new_group(range(0, devices.size(), 2))
        if evens.rank is not None:
            total = collectives.allreduce(1, "sum", group=evens)
        evens.close()
    """

    def __init__(self, ranks: Sequence[int], pg: "ProcessGroup | None") -> None:
        self._ranks = ranks
        self._pg = pg

    @property
    def ranks(self) -> tuple[int, ...]:
        """The members' global ranks, in ascending order."""
        self._ranks = tuple(self._ranks)  # Until it is asked for, a range may stand for it.
        return self._ranks

    @property
    def rank(self) -> int | None:
        """This process's place in `ranks`, or None if it is not a member."""
        return None if self._pg is None else self._pg.rank

    @property
    def size(self) -> int:
        """The number of members."""
        return len(self._ranks)

    def close(self) -> None:
        """Frees the group's memory and communicators.

        So does `devices.shutdown()`, and the next `new_group` once no member refers to the group.

        Example:
            evens.close()  # a later call with group=evens raises
        """
        if self._pg is not None:
            self._pg.close()

    def __repr__(self) -> str:
        return f"Group({list(self._ranks)})"


class ProcessGroup:
    """A member's side of a group: its control communicator, transports, channel and caches."""

    def __init__(self, team: MpiTeam, transports: Transports, is_self_test: bool = False) -> None:
        self.team = team
        self.rank, self.size = team.rank, team.size
        self.ranks = team.ranks
        self.transports = transports
        self.channel = _channel_of(transports)
        self.steps = Steps(self.channel)
        self._handle: Callable[[], Group | None] = lambda: None
        self.trained_variables: list[ref[Any]] = []
        """What the group's gradients update, in the order of first use. Training adds to it."""
        self.is_open = True
        self.late_binding: LateBinding | None = None
        """Set on the whole job's group from `initialize(pin=False)` until its devices are bound."""
        self.caches: dict[Hashable, Any] = {}
        self.cleanups = ExitStack()
        """They run when the group closes, while its transports are still open."""
        # A self-test runs before there is an active job, and places its ops as on an accelerator.
        self.has_accelerator = is_self_test or active_job().backend.exclusive
        self._is_self_test = is_self_test
        if transports.layout is not None:
            self.channel.attach_hierarchy(transports.layout, team.rank)
        self.attach_vendor()
        _process_groups[self.channel.id] = self

    @property
    def group(self) -> Group:
        """The script's handle. It is held weakly, to learn when the script has dropped it."""
        if (handle := self._handle()) is None:
            self._handle = ref(handle := Group(self.ranks, self))
        return handle

    @property
    def is_dropped(self) -> bool:
        return self._handle() is None

    def attach_vendor(self) -> None:
        """Hands the core the vendor's transport, which may have opened later than the group."""
        self.late_binding = None
        self.vendor = vendor_of(self.transports) if self.size > 1 else None
        if self.vendor is not None:
            self.channel.attach_vendor(self.vendor.table, self._is_self_test)

    @property
    def queues_waits(self) -> bool:
        """Whether the vendor can make the device wait for a transfer in the host's place."""
        return self.vendor is not None and bool(self.vendor.table.queue_wait)

    def own_rows(self, rows: int) -> int:
        """This rank's share of `rows` that are divided evenly. Low ranks take any extra."""
        return rows // self.size + (self.rank < rows % self.size)

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self.cleanups.close()
            self.caches.clear()
            del _process_groups[self.channel.id]
            self.transports.close()
            self.team.close()


def cached_per_group(
    function: Callable[Concatenate[ProcessGroup, P], T],
) -> Callable[Concatenate[ProcessGroup, P], T]:
    """As `lru_cache`, but each group has a cache of its own, which ends when the group closes."""

    @wraps(function)
    def call(pg: ProcessGroup, /, *args: P.args, **kwargs: P.kwargs) -> T:
        if (cached := pg.caches.get(function)) is None:
            cached = pg.caches[function] = lru_cache(CACHED_PLANS)(partial(function, pg))
        return cast("Callable[P, T]", cached)(*args, **kwargs)

    return call


class _HasChannel(Protocol):
    channel: Channel


# `devices` opens transports from entry points, and knows only how to connect and close them.
def _channel_of(transports: Transports) -> Channel:
    return cast(_HasChannel, transports.host).channel


def vendor_of(transports: Transports) -> Transport | None:
    vendor = cast(Transport | None, transports.vendor)
    return WithinNodes(vendor) if vendor and transports.is_vendor_within_nodes else vendor


# The active job's groups by channel, and that of all its ranks. `devices.shutdown()` empties both.
_process_groups: dict[int, ProcessGroup] = {}
_world: ProcessGroup | None = None
_opening_world = threading.RLock()


def _disown_process_groups() -> None:
    """A forked child shares its parent's windows and sockets, and must never touch them."""
    for pg in _process_groups.values():
        pg.is_open = False


os.register_at_fork(after_in_child=_disown_process_groups)


def process_group_of(group: Group | None) -> ProcessGroup:
    """This rank's side of `group`, where None is all ranks."""
    if group is None:
        return _world if _world is not None and _world.is_open else _open_world()
    if not isinstance(group, Group):
        raise TypeError(f"group={group!r} is not a group. Make one with collectives.new_group().")
    pg = group._pg  # noqa: SLF001
    if pg is None:
        raise ValueError(
            f"Rank {process_group_of(None).rank} is not in {group}, so it cannot join its "
            "collectives. Guard the call with `if group.rank is not None:`."
        )
    if not pg.is_open:
        check_is_rank()
        raise ValueError(f"{group} is closed. Make another with collectives.new_group().")
    return pg


def open_process_groups(channels: Iterable[int] | None = None) -> list[ProcessGroup]:
    """The groups of these channels that are still open. None means all."""
    chosen = list(_process_groups) if channels is None else channels
    return [pg for each in chosen if (pg := _process_groups.get(each)) and pg.is_open]


def group_of_channel(channel: int) -> Group:
    if channel not in _process_groups:
        raise ValueError("A gradient needs its collective's group. Close the group afterwards.")
    return _process_groups[channel].group


def _open_world() -> ProcessGroup:
    global _world
    job = active_job()
    with _opening_world:
        if _world is None or not _world.is_open:
            world = ProcessGroup(job.team, job.transports)
            if not job.transports.is_final:
                world.late_binding = LateBinding(job, on_bound=world.attach_vendor)
            job.cleanups.callback(_forget_world)
            job.cleanups.callback(world.close)
            _world = world
        return _world


def _forget_world() -> None:
    global _world
    _world = None
