"""Where a rank runs, and on which device."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..wording import ranks_by_value
from .backend import Device


@dataclass(frozen=True)
class Member:
    """One rank of a `Team`: where it runs, and on which device.

    Example:
        hosts = {member.host for member in team.members}
    """

    rank: int
    """Its rank in the whole job."""
    host: str
    node: int
    """The lowest rank that MPI puts on the same node."""
    machine: str
    """Identifies the kernel that it runs on, which several containers or nodes may share."""
    cores: frozenset[int]
    """The CPUs that it may run on. Empty if it is on another machine than this process."""
    device: Device | None = None
    """None until the ranks have their devices, and if it is on another machine."""


def ranks_sharing_devices(members: Sequence[Member]) -> list[list[int]]:
    users = ranks_by_value((m.rank, (m.machine, m.device.identity)) for m in members if m.device)
    return [ranks for ranks in users.values() if len(ranks) > 1]
