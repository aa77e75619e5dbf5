"""Ranks whose data runs out early."""

import time

import numpy as np
import pytest
import tensorflow as tf
from support.answers import assert_same

from collectives import allgather, allreduce, join


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "graph"])
def test_joined_ranks_bring_zeros(wrap, rank, size):
    def step():
        values = [tf.ones([70_001]), tf.ones([2, 0]), tf.constant(3, tf.int64)]
        return allreduce(values, "sum"), allreduce(1.0, prescale=2.0, compression="bfloat16")

    for batch in range(rank + 1):
        (large, _, integer), mean = wrap(step)()
        working = size - batch
        assert_same(large, np.full(70_001, working, np.float32))
        assert_same(integer, np.int64(3 * working))
        np.testing.assert_allclose(mean, 2 * working / size, rtol=2e-2)
    assert_same(wrap(join)(), np.int32(size - 1))
    assert allreduce(1.0, "sum") == size


def test_the_last_to_join_is_named(size, rank):
    allreduce(0.0)
    time.sleep(1.0 * (rank == 0 and size > 1))
    assert join() == 0


def test_errors_reach_the_working_ranks_alone(peers, rank, size):
    if rank:
        with pytest.raises(tf.errors.FailedPreconditionError, match=r"rank 0 called join\(\)"):
            allgather(1.0)
        with pytest.raises(ValueError, match="avg"):
            allreduce(1.0, "avg")
        if size > 2:
            with pytest.raises(tf.errors.FailedPreconditionError, match=r"\[1\] on rank 1"):
                allreduce(tf.ones([rank]))
        assert allreduce(1.0, "sum") == size - 1
    assert join() != 0
