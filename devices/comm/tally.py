"""A value for each rank, in a size that follows the number of different values."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar, overload

T = TypeVar("T")
U = TypeVar("U")
Key = TypeVar("Key", bound=Hashable)


class Tally(Sequence[T]):
    """Holds each different value once, with its ranks as evenly spaced runs.

    Launchers give a node a block of ranks, or deal them out in turn. Either way it is one run.
    """

    def __init__(self, groups: Iterable[tuple[T, list[range]]]) -> None:
        self.groups = list(groups)
        """In the order of their lowest ranks."""
        self._size = sum(len(run) for _, runs in self.groups for run in runs)

    @property
    def values(self) -> list[T]:
        return [value for value, _ in self.groups]

    def map(self, function: Callable[[T], U]) -> "Tally[U]":
        return Tally((function(value), runs) for value, runs in self.groups)

    def __len__(self) -> int:
        return self._size

    @overload
    def __getitem__(self, index: int) -> T: ...

    @overload
    def __getitem__(self, index: slice) -> list[T]: ...

    def __getitem__(self, index: int | slice) -> T | list[T]:
        if isinstance(index, slice):
            return list(self)[index]
        rank = range(self._size)[index]
        return next(value for value, runs in self.groups for run in runs if rank in run)

    def __iter__(self) -> Iterator[T]:
        by_rank: list[Any] = [None] * self._size
        for value, runs in self.groups:
            for run in runs:
                by_rank[run.start : run.stop : run.step] = [value] * len(run)
        return iter(by_rank)


def merge(lower: dict[Key, list[range]], higher: dict[Key, list[range]]) -> None:
    """Adds to `lower` the values of ranks that all come after its own."""
    for value, runs in higher.items():
        known = lower.setdefault(value, [])
        for run in runs:
            _append(known, run)


def compact(ranks: Sequence[int]) -> Sequence[int]:
    """The same ranks, as a `range` if they are evenly spaced, and otherwise as a tuple."""
    if len(ranks) > 1 and ranks[1] > ranks[0]:
        run = range(ranks[0], ranks[-1] + 1, ranks[1] - ranks[0])
        if list(run) == list(ranks):
            return run
    return tuple(ranks)


def _append(runs: list[range], run: range) -> None:
    if runs:
        last, step = runs[-1], run[0] - runs[-1][-1]
        if all(len(each) == 1 or each.step == step for each in (last, run)):
            runs[-1] = range(last[0], run[-1] + 1, step)
            return
    runs.append(run)
