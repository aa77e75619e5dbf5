"""What a rank knows of the others: where each runs, and the details of those on its own machine."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, overload

from ..hardware.member import Member
from .tally import Tally


class Site(NamedTuple):
    """The fields of a `Member` that the ranks of a node have in common."""

    host: str
    node: int
    machine: str


class Roster:
    """One for the job, by global ranks. It grows with the nodes, and all teams share it."""

    def __init__(self, sites: Tally[Site]) -> None:
        self.sites = sites
        self.hosts = sites.map(lambda site: site.host)
        self.neighbours: dict[int, Member] = {}
        """The ranks of this machine, with their cores and devices."""
        self.first_users: Tally[int | None] = sites.map(lambda site: None)
        """For a rank that shares its device, the lowest rank on that device."""


class Members(Sequence[Member]):
    """Those of a team. Each is made when it is asked for."""

    def __init__(self, roster: Roster, ranks: Sequence[int]) -> None:
        self._roster, self._ranks = roster, ranks

    def __len__(self) -> int:
        return len(self._ranks)

    @overload
    def __getitem__(self, index: int) -> Member: ...

    @overload
    def __getitem__(self, index: slice) -> tuple[Member, ...]: ...

    def __getitem__(self, index: int | slice) -> Member | tuple[Member, ...]:
        if isinstance(index, slice):
            return tuple(Members(self._roster, self._ranks[index]))
        return self._member(self._ranks[index], self._roster.sites)

    def __iter__(self) -> Iterator[Member]:
        sites = list(self._roster.sites)
        return (self._member(rank, sites) for rank in self._ranks)

    def _member(self, rank: int, sites: Sequence[Site]) -> Member:
        return self._roster.neighbours.get(rank) or Member(rank, *sites[rank], frozenset())
