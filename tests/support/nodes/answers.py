"""Compares the host collectives with NumPy, on each layout of a JSON list."""

import json
import sys
from itertools import pairwise

import numpy as np
import pytest

from support.answers import OPS, assert_same, reduced

from .calls import WORLD, jobs_on

# The first travels in the handshake, the second leaves slices empty, and the last has two chunks.
LENGTHS = (5, 4_200, 270_001)


def check_reductions(calls):
    draw = np.random.default_rng(0)
    for dtype in ("int8", "int32", "float16", "float64"):
        for op in OPS:
            values = draw.integers(-1, 3, (calls.size, 20_011)).astype(dtype)
            for rows in (values[:, :7].copy(), values):
                expected = reduced(list(rows), op)
                assert_same(
                    calls.allreduce(rows[calls.rank], op, is_flat=True), expected, op == "mean"
                )


def check_bits(calls):
    """They depend neither on the rank, nor on an element's place, nor on the call's size."""
    terms = np.random.default_rng(1).normal(size=(calls.size, 5)).astype("float32")
    for op in ("sum", "mean"):
        by_route = {}
        for length in LENGTHS:
            for is_flat in (False, True):
                result = calls.allreduce(np.resize(terms[calls.rank], length), op, is_flat)
                assert_same(result, np.resize(result[:5], length))
                assert_same(result[:5], reduced(list(terms), op), roundings=8)
                by_route[length, is_flat] = result[:5].tobytes()
        if op == "sum":
            assert len({by_route[length, False] for length in LENGTHS}) == 1
        assert by_route[LENGTHS[1], True] == by_route[LENGTHS[2], True]
        own = b"".join(by_route.values())
        assert calls.allgather(own) == own * calls.size


def check_partial_results(calls):
    """None is rounded to 16 bits, and none of a mean overflows."""
    for length in LENGTHS[::2]:
        own = np.full(length, 1 if calls.rank else 2048, "float16")
        total = np.full(length, 2047 + calls.size, "float16")
        assert_same(calls.allreduce(own, is_flat=True), total)
        options = {"compression": "float16", "prescale": 0.25, "postscale": 2}
        compressed = calls.allreduce(own.astype("float32") * 4, is_flat=True, **options)
        assert_same(compressed, 2 * total.astype("float32"))
        for extreme in (np.float32(3e38), np.float64(-1.7e308), np.int64(2**63 - 1), np.int8(-128)):
            own = np.full(length, extreme)
            assert_same(calls.allreduce(own, "mean", is_flat=True), own, roundings=4)


def check_movement(calls):
    rank, size, draw = calls.rank, calls.size, np.random.default_rng(2)
    for length in (3, 5_000, 2_400_001):
        value = np.arange(length, dtype="int32")
        for root in {0, size - 1, size // 2}:
            assert_same(calls.broadcast(value + rank, root), value + root)
    # The second overflows the handshake, from 5 ranks on.
    for longest in (9, 4_000, 3_000_000 // size):
        parts = [draw.bytes(0 if peer == 1 else longest - peer % 3) for peer in range(size)]
        assert calls.allgather(parts[rank]) == b"".join(parts)
    for longest in (3, 1_500_000 // size):
        counts = draw.integers(longest, size=size).tolist()
        value = (np.arange(sum(counts)) % 101).astype("float16")
        begin = sum(counts[:rank])
        expected = value[begin : begin + counts[rank]] + np.float16((size - 1) / 2)
        assert_same(calls.reducescatter(value + np.float16(rank), counts, "mean"), expected)
    counts = draw.integers(50, size=(size, size))
    counts[0, -1] = 300_000
    ends = np.cumsum(np.pad(counts, [(0, 0), (1, 0)]), 1)
    rows = [np.arange(ends[peer, -1], dtype="int32") * (peer + 1) for peer in range(size)]
    expected = np.concatenate(
        [row[slice(*list(pairwise(e))[rank])] for row, e in zip(rows, ends, strict=True)]
    )
    assert_same(
        calls.alltoall(rows[rank], counts[rank].tolist(), counts[:, rank].tolist()), expected
    )


def check_disagreement(calls):
    """The ranks' calls may differ in size, in route, or only in what the signature holds."""
    last, one = calls.size - 1, np.ones(1, "float32")
    for length, name in ((2, None), (100_000, None), (1, "other")):
        own = (
            {"value": np.ones(length, "float32"), "name": name}
            if calls.rank == last
            else {"value": one}
        )
        with pytest.raises(RuntimeError, match=f"The ranks disagree(.|\n)* on rank {last}\n"):
            calls.allreduce(**own)
    assert calls.allreduce(one) == calls.size


for job in jobs_on(json.loads(sys.argv[1])):
    for check in (
        check_reductions,
        check_bits,
        check_partial_results,
        check_movement,
        check_disagreement,
    ):
        check(job)
    if WORLD.rank == 0:
        print(f"Checked {job.nodes}", flush=True)
