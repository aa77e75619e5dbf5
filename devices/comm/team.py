"""The ranks that a transport serves, as a plugin may know them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeVar

from ..hardware.member import Member

T = TypeVar("T")


class Team(ABC):
    """The ranks of a job, a group or a node, and a slow but safe way for them to talk.

    Only Rankwise makes one. A transport gets its team as the argument of its constructor.

    Example:
        def connect(self):
            addresses = self.team.together(self._listen)
    """

    rank: int
    """This process's place in `members`."""
    size: int
    members: Sequence[Member]
    """Those on other machines have no `cores` and no `device`, which `allgather` can fetch."""

    @property
    def own(self) -> Member:
        """The member that is this process."""
        return self.members[self.rank]

    @property
    @abstractmethod
    def timeout(self) -> float:
        """`RANKWISE_TIMEOUT` in seconds, where 0 is never."""

    def on_own_node(self) -> list[Member]:
        """Returns the members on this process's node, this one included.

        Example:
            local_rank = team.on_own_node().index(team.own)
        """
        return [member for member in self.members if member.node == self.own.node]

    @abstractmethod
    def ranks_sharing_devices(self) -> list[list[int]]:
        """Returns a list of global ranks for each device that several members use.

        Example:
            if team.ranks_sharing_devices():  # [[0, 1], [2, 3]]
                raise ConfigurationError("It needs a device per rank.")
        """

    @abstractmethod
    def allgather(self, value: T) -> list[T]:
        """Exchanges a value among the members. Every member must call it.

        Equal values travel as one, so it is cheap at any size if few members differ.

        Args:
            value: anything that pickle can carry.

        Returns:
            Every member's value, in the order of `members`.

        Example:
            ports = team.allgather(port)
        """

    @abstractmethod
    def together(self, step: Callable[[], T]) -> list[T]:
        """Runs a step on each member, so that all succeed or all fail. Every member must call it.

        Args:
            step: a function without arguments, whose result pickle can carry.

        Returns:
            Every member's result, in the order of `members`.

        Raises:
            ConfigurationError: on all members, if the step fails on any.

        Example:
            unique_id = team.together(lambda: make_id() if team.rank == 0 else None)[0]
        """
