"""Opens a team's transports, which this package knows only as entry points."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol, cast

from ..errors import ConfigurationError
from ..hardware import registry
from ..log import logger
from ..settings import Settings
from ..wording import list_choices
from .mpi_team import MpiTeam
from .topology import NodeLayout, node_layout

HOST_TRANSPORT = "mpi"


class Transport(Protocol):
    """What this package needs of a `collectives.Transport`."""

    name: ClassVar[str]
    on_device: ClassVar[bool]
    copies: ClassVar[bool]

    def __init__(self, team: MpiTeam) -> None: ...

    @staticmethod
    def obstacle_between_nodes(team: MpiTeam) -> str | None: ...

    def connect(self) -> None: ...

    def describe(self) -> str: ...

    def close(self) -> None: ...


class HostTransport(Transport, Protocol):
    shares_memory: bool

    def describe_within_nodes(self) -> str: ...

    def test_vendor(self, vendor: Transport, is_within_nodes: bool) -> None:
        """Raises a `ConfigurationError` on all ranks unless `vendor` gives known answers."""


@dataclass
class Transports:
    """A team's transports. MPI makes every call's handshake, and a vendor's may move its data."""

    team: MpiTeam
    host: HostTransport
    vendor: Transport | None = None
    layout: NodeLayout | None = None
    """This rank's part in a hierarchical allreduce, unless the team has no use for one."""
    is_vendor_within_nodes: bool = False
    """Whether `vendor` connects only this node's ranks, and so serves only the hierarchy."""
    node_team: MpiTeam | None = None
    """The ranks of such a vendor."""
    is_final: bool = False
    """Whether `add_vendor` has run. After `initialize(pin=False)` that comes late."""
    is_closed: bool = False

    @property
    def name(self) -> str:
        return (self.vendor or self.host).name

    @property
    def hierarchical(self) -> bool:
        """Whether an allreduce may run first within and then between nodes."""
        has_node_phase = self.is_vendor_within_nodes if self.vendor else self.host.shares_memory
        return self.layout is not None and has_node_phase

    def for_route(self, uses_vendor: bool) -> Transport:
        return self.vendor if uses_vendor and self.vendor else self.host

    def add_vendor(self, preferred: Sequence[str], self_test: bool = True) -> None:
        """Opens the transport that the settings name, or the first of `preferred` that works."""
        settings = self.team.settings
        requested = settings.transport
        # With the switch on, MPI carries all that crosses nodes. With one rank a node, that is all.
        only_crosses = settings.hierarchical and not self.layout and len(self.team.nodes()) > 1
        is_alone = requested == "auto" and self.team.size == 1
        names = preferred if requested == "auto" else [requested]
        for name in [] if requested == HOST_TRANSPORT or is_alone or only_crosses else names:
            try:
                self._open_vendor(name, self_test)
                break
            except ConfigurationError as error:
                if requested != "auto":
                    raise ConfigurationError(
                        f"{settings.source('transport')} asks for {name}, which cannot start. "
                        f"{error}"
                    ) from error
                if self.team.rank == 0:
                    logger.warning(
                        "%s cannot start, so collectives go through host memory and MPI, which is "
                        "slower. %s\nTo use MPI without this warning, set RANKWISE_TRANSPORT=mpi.",
                        name,
                        error,
                    )
        self.is_final = True

    def _open_vendor(self, name: str, self_test: bool) -> None:
        team, layout = self.team, self.layout
        # The vendors' libraries cross nodes well by themselves, so `auto` leaves that to them.
        is_within_nodes = bool(layout and team.settings.hierarchical)
        obstacle = None
        if len(team.nodes()) > 1 and not is_within_nodes:
            obstacle = team.together(lambda: _load(name).obstacle_between_nodes(team))[0]
        if obstacle and layout is None:
            raise ConfigurationError(obstacle)
        is_within_nodes = is_within_nodes or bool(obstacle)

        members: MpiTeam | None = team
        if layout and is_within_nodes:
            members = self.node_team = self.node_team or team.subset(layout.node)
            team.all_or_none(lambda: _check_copies(_load(name)))
        assert members is not None
        vendor = _open(name, members, agreeing=team)
        try:
            if self_test and team.size > 1:
                self.host.test_vendor(vendor, is_within_nodes)
        except ConfigurationError:
            vendor.close()
            raise
        self.vendor, self.is_vendor_within_nodes = vendor, is_within_nodes
        if obstacle and team.rank == 0:
            logger.info("%s works only within nodes, and MPI between them. %s", name, obstacle)

    def close(self) -> None:
        """Closes each transport once, though both the job and its group of all ranks call this."""
        if self.is_closed:
            return
        self.is_closed = True
        self.host.close()
        if self.vendor is not None:
            self.vendor.close()
        if self.node_team is not None:
            self.node_team.close()


def check_transport_name(settings: Settings) -> None:
    choices = ["auto", *sorted(registry.transports())]
    if settings.transport not in choices:
        raise ConfigurationError(
            f"{settings.source('transport')} is not valid. "
            + list_choices(settings.transport, choices)
        )


def open_flat_host_transport(team: MpiTeam) -> Transports:
    return Transports(team, cast(HostTransport, _open(HOST_TRANSPORT, team, team)))


def open_host_transport(team: MpiTeam) -> Transports:
    transports = open_flat_host_transport(team)
    if team.settings.hierarchical is not False:
        transports.layout = node_layout([member.node for member in team.members], team.rank)
    return transports


def _load(name: str) -> type[Transport]:
    point = registry.transports().get(name.lower())
    if point is None:
        raise ConfigurationError(f"No transport named {name} is installed.")
    kind: type[Transport] = point.load()
    registry.check_name(point, getattr(kind, "name", None))
    return kind


def _check_copies(kind: type[Transport]) -> None:
    if kind.on_device and not kind.copies:
        raise ConfigurationError(
            "It cannot copy between its device and the host, which a hierarchical allreduce needs."
        )


def _open(name: str, team: MpiTeam, agreeing: MpiTeam) -> Transport:
    """Loads and connects a transport for `team`, on all of `agreeing` or on none.

    The ranks agree after each step, so that none waits in `connect` for one that could not load.
    """
    loaded: list[Transport] = []
    try:
        agreeing.all_or_none(lambda: loaded.append(_load(name)(team)))
        agreeing.all_or_none(lambda: loaded[0].connect())
    except ConfigurationError:
        for transport in loaded:
            transport.close()
        raise
    return loaded[0]
