"""Markdown tables of the rounds' medians."""

import math
from collections.abc import Callable, Iterable, Sequence
from statistics import median
from typing import Any

from harness import CONTENDERS, HOROVODS, Rounds
from tabulate import tabulate

Seconds = Callable[[dict[str, Any], str, str], float]
"""From a round, a job's name and a case to the time that counts."""


def plain_seconds(results: dict[str, Any], job: str, case: str) -> float:
    return float(results[job][case]["seconds"])


def median_seconds(rounds: Rounds, job: str, case: str, seconds: Seconds = plain_seconds) -> float:
    return median(seconds(each, job, case) for each in rounds)


def show(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    alignment = ["left"] + ["right"] * (len(headers) - 1)
    table = tabulate(rows, headers, "pipe", colalign=alignment, disable_numparse=True)
    print(table, end="\n\n", flush=True)


def microsecond_rows(
    rounds: Rounds, jobs: Iterable[str], cases: Sequence[str], seconds: Seconds = plain_seconds
) -> list[list[str]]:
    return [
        [CONTENDERS[job].title]
        + [f"{median_seconds(rounds, job, case, seconds) * 1e6:,.0f}" for case in cases]
        for job in jobs
    ]


def speedup_rows(
    rounds: Rounds,
    ours: str,
    cases: Sequence[str],
    rivals: Sequence[str] = HOROVODS,
    seconds: Seconds = plain_seconds,
) -> list[list[str]]:
    """Each ratio is taken within a round, against the best of the rivals."""

    def ratio(results: dict[str, Any], case: str) -> float:
        own = seconds(results, ours, case)
        theirs = min(seconds(results, rival, case) for rival in rivals)
        # A difference of two times can drown in their noise.
        return max(theirs, 0) / own if own > 0 else math.inf

    ratios = [sorted(ratio(each, case) for each in rounds) for case in cases]
    rows = [["**Times faster than Horovod**", *(f"**{median(r):.1f}**" for r in ratios)]]
    if len(rounds) > 1:
        rows.append(["Range over the rounds", *(f"{r[0]:.1f} to {r[-1]:.1f}" for r in ratios)])
    return rows
