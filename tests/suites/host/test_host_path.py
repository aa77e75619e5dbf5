"""What the built-in host collectives promise beyond the contract."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from support.answers import assert_same

import devices
from collectives import allgather, allreduce, alltoall, broadcast, reducescatter, route
from collectives.runtime import core


@pytest.mark.parametrize("length", [3, 700_001])
def test_a_sum_runs_in_a_fixed_order_so_reruns_give_the_same_bits(length, rank, size):
    """That is rank order within a node. On several nodes, this holds for up to three ranks."""
    values = np.random.default_rng(0).normal(size=(size, length)).astype(np.float32)
    first, *others = values[
        np.argsort(devices.allgather_object(devices.current().node_rank), kind="stable")
    ]
    assert_same(allreduce(values[rank], "sum"), sum(others, first))


@pytest.mark.parametrize("length", [3, 700_001])
def test_subnormals_survive_on_tensorflows_threads(length, call, size):
    result = call(lambda x: allreduce(x, "sum"), np.ones(length, np.uint32).view(np.float32))
    assert_same(result.numpy().view(np.uint32), np.full(length, size, np.uint32))


@pytest.mark.parametrize("op", ["min", "max", "mean"])
def test_a_nan_on_any_rank_wins(op, rank, size):
    own = np.where(np.arange(size) == rank, np.nan, 1.0)
    assert np.isnan(allreduce(own, op)).all()


def test_allgathers_around_the_size_that_rides_in_the_handshake(rank, size):
    for length in range(0, 9000, 101):
        parts = [np.full(length >> peer, peer + 1, np.uint8) for peer in range(size)]
        assert_same(allgather(parts[rank]), np.concatenate(parts))


def test_operations_of_odd_and_even_numbers_of_rounds_follow_each_other(rank, size):
    for rows in (40_001, 70_001, 140_001):  # One, two and three slots of shared memory.
        values = np.random.default_rng(rows).integers(0, 99, (size, size, rows), np.int32)
        flat, uneven = values[rank].ravel(), [values[p, 0, : rows >> p] for p in range(size)]
        assert_same(reducescatter(flat, "sum"), values[:, rank].sum(0, np.int32))
        assert_same(allgather(uneven[rank]), np.concatenate(uneven))
        assert_same(alltoall(flat, [rows] * size)[0], values[:, rank].ravel())
        assert_same(broadcast(flat, size - 1), values[-1].ravel())
        assert_same(allreduce(values[rank], "sum"), values.sum(0, np.int32))


def test_no_python_runs_in_a_graph(peers):
    function = tf.function(lambda x: allreduce([x, x])).get_concrete_function(tf.TensorSpec(None))
    types = [op.type for op in function.graph.get_operations()]
    assert types.count("RankwiseCollective") == 1
    assert not [name for name in types if "PyFunc" in name]


def test_results_that_are_held_are_never_reused(rank, size):
    held = [allreduce(np.full(100_000, step, np.int32), "sum") for step in range(8)]
    for step, result in enumerate(held):
        assert (result.numpy() == step * size).all()


def test_a_freed_result_is_reused(peers):
    value = tf.ones([4 << 20])
    allreduce(value)
    idle = core.library().rankwise_idle_pool_bytes()
    result = allreduce(value)
    assert idle - core.library().rankwise_idle_pool_bytes() == result.numpy().nbytes


def test_idle_results_stay_under_the_cap(peers):
    held = [allreduce(tf.zeros([60 << 20], tf.uint8), "max") for _ in range(6)]
    del held
    assert 128 << 20 < core.library().rankwise_idle_pool_bytes() <= 256 << 20


def test_a_result_above_the_cap_reuses_what_the_cap_allows(peers, rank, size):
    idle_bytes = core.library().rankwise_idle_pool_bytes
    for factor in (1, 2):
        result = allreduce(tf.fill([65 << 20], factor * (rank + 1)), "max")
        assert factor == 1 or idle_bytes() < 256 << 20
        assert int(tf.reduce_min(result)) == int(tf.reduce_max(result)) == factor * size
        del result
        assert idle_bytes() == 256 << 20


def test_the_window_is_small_private_and_has_no_name(size):
    files = [each for each in Path("/proc/self/fd").iterdir() if each.exists()]
    windows = [each.stat() for each in files if str(each.readlink()).startswith("/memfd:rankwise")]
    assert bool(windows) == (size > 1 and devices.current().node_count < size)
    assert all((each.st_mode & 0o777, each.st_nlink) == (0o600, 0) for each in windows)
    assert all(core.window_bytes(ranks) <= 17 << 20 for ranks in range(1, 257))


@pytest.mark.parametrize("compression", [None, "float16"])
@pytest.mark.parametrize("length", [3, 2_100_001])
def test_a_graph_overwrites_only_inputs_that_nothing_else_reads(length, compression, rank, size):
    pattern = np.arange(length, dtype=np.float32) % 31
    variable, argument = tf.Variable(pattern * (rank + 1)), tf.constant(pattern * (rank + 1))

    @tf.function
    def step(given):
        spent, kept, twice = given * 2, given * 3, given * 4
        totals = allreduce(
            [variable, given, spent, kept, twice, twice], "sum", compression=compression
        )
        return totals, kept + totals[3] - totals[3]

    for _ in range(2):  # the first run learns which inputs are shared
        totals, kept = step(argument)
        for factor, total in zip([1, 1, 2, 3, 4, 4], totals, strict=True):
            assert_same(total, pattern * factor * sum(range(size + 1)))
        for factor, value in [(1, variable), (1, argument), (3, kept)]:
            assert_same(tf.identity(value), pattern * factor * (rank + 1))


def test_a_spent_input_needs_no_memory_for_its_result(peers):
    if "hierarchical" in route("float32"):
        pytest.skip("the phases of a hierarchical allreduce keep their results apart")
    step = tf.function(lambda x: allreduce(x * 2))
    value = tf.ones([5 << 20])
    allreduce(value)
    idle = core.library().rankwise_idle_pool_bytes()
    results = [step(value), step(value)]
    assert core.library().rankwise_idle_pool_bytes() == idle
    assert (results[1].numpy() == 2).all()
