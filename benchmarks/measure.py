"""One rank of one contender's job. Rank 0 prints the median seconds of each case as JSON."""

import json
import math
import sys
import time
from typing import Any

import numpy as np
import tensorflow as tf
from contenders import CONTENDERS, Run
from mpi4py import MPI
from shapes import resnet50_shapes

SIZES = {"4 B": 4, "64 KiB": 64 << 10, "1 MiB": 1 << 20, "16 MiB": 16 << 20, "64 MiB": 64 << 20}
SECONDS_PER_CASE = 0.5

comm = MPI.COMM_WORLD


def pattern(shape: tuple[int, ...]) -> Any:
    return (np.arange(math.prod(shape), dtype=np.float32) % 251).reshape(shape)


def median_seconds(run: Run, expected: list[Any]) -> float:
    """Of calls that all ranks start together, each taking as long as its slowest rank."""

    def timed() -> float:
        comm.Barrier()
        start = time.perf_counter()
        results = run()
        seconds = time.perf_counter() - start
        for result, wanted in zip(results, expected, strict=True):
            if not np.array_equal(memoryview(result), wanted):
                raise AssertionError("wrong result")
        return seconds

    # Untimed at first, while buffers are touched and the scheduler spreads the ranks.
    start, warm = time.perf_counter(), min(timed() for _ in range(2))
    while comm.bcast(time.perf_counter() - start < SECONDS_PER_CASE):
        warm = timed()
    warm = comm.allreduce(warm, MPI.MAX)
    repeats = max(5, min(1000, int(SECONDS_PER_CASE / warm)))
    return float(np.median(np.max(comm.allgather([timed() for _ in range(repeats)]), axis=0)))


def main() -> None:
    # Rankwise's own choice for 2 ranks on 2 cores, given to every contender.
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(2)
    prepare = CONTENDERS[sys.argv[1]].start()
    cases: dict[str, list[tuple[int, ...]]] = {name: [(size // 4,)] for name, size in SIZES.items()}
    cases["ResNet-50"] = resnet50_shapes()

    medians: dict[str, dict[str, float]] = {"eager": {}, "tf.function": {}}
    for name, shapes in cases.items():
        patterns = list(map(pattern, shapes))
        arrays = [each + comm.rank for each in patterns]
        expected = [comm.size * each + sum(range(comm.size)) for each in patterns]
        for mode, row in medians.items():
            row[name] = median_seconds(prepare(arrays, mode != "eager"), expected)
    if comm.rank == 0:
        print(json.dumps(medians), flush=True)
    comm.Barrier()


main()
