import numpy as np
import pytest
import tensorflow as tf

from collectives import allgather_object
from collectives.training import shard

Dataset = tf.data.Dataset


def everyones(items):
    return sorted(int(item) for part in allgather_object(list(map(int, items))) for item in part)


@pytest.mark.parametrize(
    "make",
    [np.arange, tf.range, range, lambda n: list(range(n)), Dataset.range],
    ids=["array", "tensor", "range", "list", "dataset"],
)
@pytest.mark.parametrize("count", [0, 1, 11])
def test_no_sample_is_lost_or_repeated(make, count):
    assert everyones(shard(make(count))) == list(range(count))


def test_nests_stay_aligned():
    x, y, weights = shard(({"a": np.arange(7), "b": [tf.range(7) * 2]}, -np.arange(7), None))
    assert (list(x["b"][0]), list(y), weights) == (list(2 * x["a"]), list(-x["a"]), None)


def test_a_shuffle_must_be_the_same_on_every_rank(rank):
    tf.random.set_seed(None)
    assert everyones(shard(Dataset.range(11).shuffle(11, seed=3))) == list(range(11))
    for seed in (None, rank + 1):
        with pytest.raises(ValueError, match="Shard first and shuffle afterwards"):
            shard(Dataset.range(11).shuffle(11, seed=seed).map(lambda x: x))
    with pytest.raises(ValueError, match="deterministic=False"):
        shard(Dataset.range(11).map(lambda x: x, num_parallel_calls=2, deterministic=False))


def test_bad_input():
    with pytest.raises(ValueError, match=r"\[3, 4\] rows"):
        shard((np.zeros(3), np.zeros(4)))
    with pytest.raises(TypeError, match="cannot split a generator"):
        shard(x for x in ())
