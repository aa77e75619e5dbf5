"""Prints rank 0's resident memory over 10,000 allreduces of varying size, name and scale."""

import os
from pathlib import Path

import numpy as np
import tensorflow as tf

import collectives
import devices

CALLS = 10_000
LARGEST = 4 << 20  # floats

world = devices.initialize()
source = tf.ones([LARGEST])
lengths = np.exp(np.random.default_rng(0).uniform(0, np.log(LARGEST), CALLS)).astype(int)

for call, length in enumerate(lengths, start=1):
    result = collectives.allreduce(source[:length], "sum", postscale=call, name=f"call {call}")
    if not (np.asarray(memoryview(result)) == call * world.size).all():
        raise AssertionError("wrong result")
    if world.rank == 0 and call % 1000 == 0:
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        print(f"{call:6,} calls: {pages * os.sysconf('SC_PAGE_SIZE') / 2**20:.1f} MiB resident")
