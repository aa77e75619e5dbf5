"""Opens transports for a team, which knows them only as entry points."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from . import registry
from .errors import ConfigurationError, list_choices
from .log import logger
from .settings import Settings
from .team import Team

HOST_TRANSPORT = "mpi"


@dataclass
class Transports:
    """A team's `collectives.Transport`s: MPI opens every call, and a vendor's may carry it."""

    host: Any
    vendor: Any | None = None

    @property
    def name(self) -> str:
        return str((self.vendor or self.host).name)

    def close(self) -> None:
        self.host.close()
        if self.vendor is not None:
            self.vendor.close()


def check_transport_name(settings: Settings) -> None:
    choices = ["auto", *sorted(registry.transports())]
    if settings.transport not in choices:
        raise ConfigurationError(
            f"{settings.source('transport')} is not valid. "
            + list_choices(settings.transport, choices)
        )


def open_host_transport(team: Team) -> Transports:
    return Transports(_open(HOST_TRANSPORT, team))


def open_vendor_transport(team: Team, preferred: Sequence[str]) -> Any | None:
    """The one that the settings name, or else the first of `preferred` that starts on all ranks."""
    requested = team.settings.transport
    if requested == HOST_TRANSPORT or (requested == "auto" and team.size == 1):
        return None
    for name in preferred if requested == "auto" else [requested]:
        try:
            return _open(name, team)
        except ConfigurationError as error:
            if requested != "auto":
                raise ConfigurationError(
                    f"{team.settings.source('transport')} asks for {name}, which cannot start. "
                    f"{error}"
                ) from error
            if team.rank == 0:
                logger.warning(
                    "%s cannot start, so collectives go through host memory and MPI, which is "
                    "slower. %s\nTo use MPI without this warning, set RANKWISE_TRANSPORT=mpi.",
                    name,
                    error,
                )
    return None


def _open(name: str, team: Team) -> Any:
    """In two steps, so that no rank waits in `connect` for one that could not even load."""
    loaded = []

    def load() -> None:
        points = registry.transports()
        if name not in points:
            raise ConfigurationError(f"No transport named {name} is installed.")
        loaded.append(points[name].load()(team))

    try:
        team.together(load)
        team.together(lambda: loaded[0].connect())
    except ConfigurationError:
        for transport in loaded:
            transport.close()
        raise
    return loaded[0]
