"""Which library carries each phase of an allreduce, on two nodes, with the switch on or off."""

import ctypes
import os
from collections import Counter
from ctypes import c_int, c_void_p

import numpy as np
import pytest
from mpi4py import MPI
from support.answers import OPS, assert_same, reduced, values_by_rank
from support.nodes.memory import window_bytes

import collectives
import devices
from collectives import allreduce
from collectives.runtime import core

WORLD = devices.current()
IS_ON = os.environ.get("RANKWISE_HIERARCHICAL_ALLREDUCE") == "on"
WITHIN = WORLD.transport if WORLD.transport != "mpi" else "mpi (shared memory"
SMALLEST_NODE = min(collectives.allgather_object(WORLD.local_size))
LENGTH = 3 << 19  # several chunks, in equal shards

HANDSHAKE_BYTES = 64

Isend = ctypes.CFUNCTYPE(c_int, c_void_p, c_int, c_void_p, c_int, c_int, c_void_p, c_void_p)


@pytest.fixture(scope="module")
def tapped():
    """All ranks, and the bytes that this one sends through MPI after handshakes, by receiver."""
    sent, callbacks, find_library = Counter(), [], core._mpi_library

    def tapped_library(comms):
        library = find_library(comms)
        real = Isend(library.isend)

        def count(data, length, datatype, receiver, *more):
            sent[receiver] += length * (length > HANDSHAKE_BYTES)
            return real(data, length, datatype, receiver, *more)

        callbacks.append(Isend(count))
        library.isend = ctypes.cast(callbacks[-1], c_void_p).value
        return library

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(core, "_mpi_library", tapped_library)
        group = collectives.new_group(range(WORLD.size))
    yield group, sent
    group.close()


def vendor_counters():
    """Bytes that the simulated library reduced within the node and over all ranks, and staged."""
    if "SIM_VENDOR" not in os.environ:
        return np.zeros(3, int)
    from simulator import rig

    sizes = (WORLD.local_size, WORLD.size)
    return np.array([*(rig.count(f"reduced_among_{n}") for n in sizes), rig.count("staged_bytes")])


def test_context_and_route():
    assert WORLD.node_count == 2
    assert WORLD.hierarchical == IS_ON
    route = collectives.route("float32")
    assert ("hierarchical" in route) == IS_ON
    if IS_ON and WORLD.local_size > 1:
        assert f"hierarchical, {WITHIN}" in route
        assert f"within nodes and mpi ({MPI.get_vendor()[0]}" in route
    assert "hierarchical" not in collectives.route("int64", "mean")


def test_who_carries_each_phase(tapped, size):
    group, sent = tapped
    sent.clear()
    before, windows_before = vendor_counters(), window_bytes()
    total = allreduce(np.ones(LENGTH, np.float32), "sum", group=group)
    assert_same(total, np.full(LENGTH, size, np.float32))

    receivers = list(+sent)
    whole, has_vendor = 4 * LENGTH, WORLD.transport != "mpi"
    shard = whole // SMALLEST_NODE * (WORLD.local_rank < SMALLEST_NODE)
    if IS_ON:
        by_mpi, by_vendor = shard, [whole, 0, shard]
        nodes = collectives.allgather_object(WORLD.node_rank)
        assert [nodes[receiver] for receiver in receivers] == [1 - WORLD.node_rank] * bool(shard)
    else:
        by_mpi = 2 * whole * (size - 1) // size * (WORLD.transport == "mpi")
        by_vendor = [0, whole, 0]
    assert sent.total() == by_mpi
    if has_vendor:  # Its group takes no memory for the host's collectives.
        assert window_bytes() - windows_before < 64 << 10
    elif IS_ON and WORLD.local_size > 1:
        assert window_bytes() - windows_before >= 512 << 10  # two slots
    assert (vendor_counters() - before).tolist() == (by_vendor if has_vendor else [0, 0, 0])


@pytest.mark.skipif(not IS_ON, reason="is about the phase between nodes")
def test_compression_halves_what_crosses(tapped):
    group, sent = tapped
    crossed = []
    for compression in (None, "bfloat16"):
        sent.clear()
        allreduce(np.ones(LENGTH, np.float32), "sum", compression=compression, group=group)
        crossed.append(sent.total())
    assert crossed[0] == 2 * crossed[1]
    assert bool(crossed[0]) == (WORLD.local_rank < SMALLEST_NODE)


@pytest.mark.parametrize("op", OPS)
def test_lengths_around_shards_and_chunks(op, rank, size):
    lengths = (0, 1, 3, 255, 256, 257, 513, 2**18 - 1, 2**19 + 1, 5, 2**18)
    cases = [values_by_rank(length, size, (length,), "float32") for length in lengths]
    for result, values in zip(allreduce([c[rank] for c in cases], op), cases, strict=True):
        assert_same(result, reduced(values, op), roundings=2 * (op == "mean"))


@pytest.mark.parametrize("ranks", [(0, 1, 3), (1, 2, 3), (0, 3), (0, 2)])
def test_groups_that_span_nodes(ranks, rank):
    nodes = Counter(np.take(collectives.allgather_object(WORLD.node_rank), ranks))
    group = collectives.new_group(ranks)
    if group.rank is not None:
        can_be_hierarchical = len(nodes) > 1 and max(nodes.values()) > 1
        assert ("hierarchical" in collectives.route("float32", group=group)) == (
            IS_ON and can_be_hierarchical
        )
        if WORLD.transport != "mpi":
            is_unequal = WORLD.transport == "hccl" and len(set(nodes.values())) > 1
            takes_mpi = len(nodes) == len(ranks) if IS_ON else is_unequal
            assert (": mpi" in collectives.route("float32", group=group)) == takes_mpi
        values = values_by_rank(0, len(ranks), (300_001,), "float32")
        result = allreduce(values[group.rank], group=group)
        assert_same(result, reduced(values, "mean"), roundings=2)
    group.close()
