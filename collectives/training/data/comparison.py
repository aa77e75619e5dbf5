"""Compares the ranks' data. Ranks that see different orders would lose and repeat samples."""

import random
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import tensorflow as tf

from devices.internal import name_ranks, name_values_by_rank

from ...ops.objects import allgather_alike
from ...runtime.groups import Group, process_group_of
from ..step_scope import is_alone
from .checksums import column_checksum
from .samples import leaves_of

T = TypeVar("T")

SAME_ORDER = (
    "Give every rank the same samples in the same order: sort file names, and seed what shuffles "
    "or splits them with one seed on all ranks."
)


@dataclass(frozen=True)
class Comparison:
    """The ranks that compare their data. Each method is a collective, and raises on all or none."""

    caller: str
    group: Group | None
    is_wanted: bool = True

    @property
    def is_possible(self) -> bool:
        """Whether there are other ranks, and they can be asked here."""
        is_tracing = tf.inside_function() and not tf.executing_eagerly()
        if is_alone.get() or is_tracing or not self.is_wanted:
            return False
        return process_group_of(self.group).size > 1

    def gather(self, value: T) -> list[T]:
        if not self.is_possible:
            return [value]
        return allgather_alike(value, group=self.group, name=self.caller)

    def common_seed(self, seed: int | None = None) -> int:
        """The seed that all ranks gave, or else one that the first rank draws."""
        # Every rank draws, so that generators that were in step stay so.
        given, drawn = zip(
            *self.gather((seed, random.getrandbits(63) if seed is None else seed)), strict=True
        )
        self._check_equal(given, "different seeds", "Pass the same seed on every rank, or none.")
        return int(drawn[0])

    def check_equal(self, value: Hashable, what: str, fix: str) -> None:
        self._check_equal(self.gather(value), what, fix)

    def check_columns(self, columns: Any) -> None:
        """Compares a nest whose leaves have one row per sample."""
        leaves = leaves_of(columns)
        tensors = tf.nest.flatten(leaves, expand_composites=True)
        if not self.is_possible or any(map(_is_symbolic, tensors)):
            return
        own = tuple(leaf.shape[0] for leaf in leaves), tuple(map(column_checksum, leaves))
        lengths, checksums = zip(*self.gather(own), strict=True)
        counts = [each[0] if len(set(each)) == 1 else each for each in lengths]
        self._check_equal(counts, "different numbers of samples", "Pass all samples on every rank.")
        self.check_same_content(checksums)

    def check_same_content(self, by_rank: Sequence[object], fix: str = SAME_ORDER) -> None:
        """Takes what was gathered, and so is no collective."""
        ranks = process_group_of(self.group).ranks
        if others := [ranks[place] for place, each in enumerate(by_rank) if each != by_rank[0]]:
            raise ValueError(
                f"{self.caller} got other samples, or another order, on {name_ranks(others)} than "
                f"on rank {ranks[0]}, so samples would be lost. {fix}"
            )

    def _check_equal(self, by_rank: Sequence[Hashable], what: str, fix: str) -> None:
        if len(set(by_rank)) > 1:
            values = zip(process_group_of(self.group).ranks, by_rank, strict=True)
            raise ValueError(f"{self.caller} got {what}: {name_values_by_rank(values)}. {fix}")


def stable_checksums(loads_by_rank: Sequence[Sequence[Sequence[int]]]) -> list[dict[int, int]]:
    """For each rank, the checksums of those leaves that no rank saw change between its loads.

    The other leaves are augmented at random, which loses no samples.
    """
    changing = {
        leaf
        for loads in loads_by_rank
        for leaf, values in enumerate(zip(*loads, strict=False))
        if len(set(values)) > 1
    }
    return [
        {leaf: value for leaf, value in enumerate(loads[0]) if leaf not in changing}
        for loads in loads_by_rank
    ]


def _is_symbolic(leaf: object) -> bool:
    if isinstance(leaf, tf.Variable):
        return not tf.executing_eagerly()
    return bool(tf.is_symbolic_tensor(leaf))
