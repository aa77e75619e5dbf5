"""Phrases that messages share."""

from collections.abc import Hashable, Iterable
from difflib import get_close_matches
from itertools import groupby
from typing import TypeVar

Value = TypeVar("Value", bound=Hashable)


def name_ranks(ranks: Iterable[int]) -> str:
    """Returns text such as `rank 3` or `ranks 0-2, 5`."""
    ordered = sorted(ranks)
    runs = [
        [rank for _, rank in run]
        for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])
    ]
    listed = ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
    return f"rank {listed}" if len(ordered) == 1 else f"ranks {listed}"


def name_ranks_and_hosts(ranks: Iterable[int], hosts: Iterable[str]) -> str:
    """Returns text such as `ranks 0-2 (gpu-07, gpu-08)`."""
    distinct: list[str] = []
    for host in hosts:
        if host not in distinct:
            distinct.append(host)
        if len(distinct) > 4:  # Looking up thousands of hosts would take long.
            break
    return f"{name_ranks(ranks)} ({', '.join(distinct[:4])}{', ...' if distinct[4:] else ''})"


def ranks_by_value(pairs: Iterable[tuple[int, Value]]) -> dict[Value, list[int]]:
    by_value: dict[Value, list[int]] = {}
    for rank, value in pairs:
        by_value.setdefault(value, []).append(rank)
    return by_value


def name_values_by_rank(pairs: Iterable[tuple[int, Hashable]]) -> str:
    """Returns text such as `1 on ranks 0-2; 2 on rank 3`."""
    by_value = ranks_by_value(pairs)
    return "; ".join(f"{value} on {name_ranks(ranks)}" for value, ranks in by_value.items())


def list_choices(given: object, choices: Iterable[str]) -> str:
    """The sentences that follow a rejected value: the nearest valid one, and all of them."""
    valid = list(choices)
    nearest = get_close_matches(str(given).lower(), valid, n=1)
    guess = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{guess}Use one of: {', '.join(valid)}."
