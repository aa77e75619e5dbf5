"""Counts what each rank hands to MPI in a call, on each layout of a JSON list, and its memory.

`native/counting_mpi.cc` must be preloaded. Rank 0 prints one line of JSON per layout.
"""

import ctypes
import json
import os
import sys

import numpy as np
from mpi4py import MPI

from .calls import jobs_on, wait_for_all
from .memory import heap_bytes, window_bytes

COUNTER = ctypes.CDLL(os.environ["LD_PRELOAD"])


class Counts(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_long) for name in ("messages", "bytes", "collectives"))


def counted(call):
    counts = Counts()
    COUNTER.count_into(ctypes.byref(counts))
    call()
    COUNTER.count_into(None)
    return {name: getattr(counts, name) for name, _ in Counts._fields_}


def measure(calls):
    nothing, small = np.ones(0, "float32"), np.ones(1, "float32")
    large = np.ones(1 << 20, "float32")
    before = heap_bytes()
    counts = {
        "handshake": counted(lambda: calls.allreduce(nothing)),
        "small": counted(lambda: calls.allreduce(small)),
        "equal facts": counted(lambda: calls.allgather(bytes(64))),
    }
    counts["memory"] = {"small": heap_bytes() - before + window_bytes()}
    counts["large"] = counted(lambda: calls.allreduce(large))
    counts["broadcast"] = counted(lambda: calls.broadcast(large, calls.size - 1))
    counts["memory"]["large"] = heap_bytes() - before
    return counts


COUNTER.use_library(MPI.__file__.encode())
for job in jobs_on(json.loads(sys.argv[1])):
    own = measure(job)
    wait_for_all(job.comm)
    if by_rank := job.comm.gather(own):
        print("COUNTS", json.dumps({"nodes": job.nodes, "ranks": by_rank}), flush=True)
