"""`rankwise bench`'s timing and checks, over plain MPI so that every contender gets the same."""

import hashlib
import math
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from mpi4py import MPI

from rankwise.bench.cases import Case, samples_of
from rankwise.bench.timing import Sample, measure

from . import RELAY_VARIABLE


class World:
    def __init__(self) -> None:
        self.comm = MPI.COMM_WORLD.Dup()
        self.rank, self.size = self.comm.rank, self.comm.size
        cores = set().union(*self.comm.allgather(os.sched_getaffinity(0)))
        self._is_crowded = self.size > len(cores)  # the test hosts share one machine

    def barrier(self) -> None:
        if not self._is_crowded:
            self.comm.Barrier()
            return
        request = self.comm.Ibarrier()
        while not request.Test():  # MPI's own wait would spin on a core that a peer needs
            time.sleep(50e-6)

    def allgather(self, value: Any, /) -> list[Any]:
        self.barrier()
        return self.comm.allgather(value)


world = World()


def pause() -> None:
    """Lets `relay.py` stop all threads of all ranks, until it gives this job its next turn."""
    mark = Path(os.environ[RELAY_VARIABLE], str(os.getpid()))
    mark.write_text(str(world.size))
    while mark.exists():
        time.sleep(0.005)
    world.barrier()


def sum_samples(shapes: Sequence[Sequence[int]], dtype: Any = np.float32) -> list[Sample]:
    """Their arguments are lists of arrays of these shapes, to be summed over the ranks."""
    ends = np.cumsum([math.prod(shape) for shape in shapes])

    def split(array: Any) -> list[Any]:
        return [x.reshape(s) for x, s in zip(np.split(array, ends[:-1]), shapes, strict=True)]

    case = Case("allreduce", np.dtype(dtype), int(ends[-1]))
    return [
        Sample(split(each.argument), split(each.expected[0]))
        for each in samples_of(case, world.rank, world.size)
    ]


def seconds_of(
    call: Callable[[Any], Sequence[Any]], samples: Sequence[Sample], seconds: float
) -> float:
    timing = measure(call, samples, world, seconds)
    check_right(timing.wrong)
    return timing.seconds


def check_right(wrong: int) -> None:
    if wrong:
        raise AssertionError(f"{wrong:,} values were wrong.")


def check_trained_together(before: Iterable[Any], after: Iterable[Any]) -> None:
    """The ranks train on different data, so only an exchange can keep their weights equal."""
    digests = world.allgather((_digest(before), _digest(after)))
    if len({end for _, end in digests}) > 1 or any(start == end for start, end in digests):
        raise AssertionError("The ranks' weights differ, or have not changed.")


def _digest(arrays: Iterable[Any]) -> str:
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


def medians_in_turns(cases: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """For cases that can share a job."""
    orders = (list(cases)[:: (-1) ** number] for number in range(rounds))
    results = [{name: cases[name]() for name in order} for order in orders]
    return {name: median(each[name] for each in results) for name in cases}
