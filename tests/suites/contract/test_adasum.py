"""Adasum, against a tree in NumPy."""

import numpy as np
import pytest
import tensorflow as tf
from support.answers import FLOATS, adasum, assert_same, related_values

from collectives import allgather_object, allreduce, join, new_group, route

OTHERS = ("float16", "float32", "float64")
SHAPES = [(), (0, 2), (1,), (3, 5), (2, 1, 7), (20_011,)]


def assert_combined(result, values, factor=1):
    expected = np.asarray(adasum(values) * factor).astype(values[0].dtype)
    assert_same(result, expected, roundings=100 if expected.dtype == np.float64 else 1)


@pytest.mark.many_ranks
@pytest.mark.parametrize(
    "dtypes",
    [
        ("bfloat16",),
        ("float16", "float64"),
        *(pytest.param(each, marks=pytest.mark.exhaustive) for each in [*zip(OTHERS), FLOATS[:2]]),
    ],
    ids="+".join,
)
def test_each_tensor_of_a_nest_has_its_own_tree(dtypes, rank, size):
    cases = [related_values(0, size, shape, dtype) for shape in SHAPES for dtype in dtypes]
    results = allreduce({"own": [each[rank] for each in cases], "none": None}, "adasum")
    assert results["none"] is None
    for result, values in zip(results["own"], cases, strict=True):
        assert_combined(result, values)
    assert len(set(allgather_object(tuple(each.numpy().tobytes() for each in results["own"])))) == 1


def test_orthogonal_tensors_add_and_equal_ones_average(call, rank, size):
    def combine(*values):
        return allreduce(values, "adasum")

    own = [np.eye(size)[rank], np.arange(5.0), np.zeros(3), np.full(2, 3.0 * (rank == size - 1))]
    expected = [np.ones(size), np.arange(5.0), np.zeros(3), np.full(2, 3.0)]
    for result, answer in zip(call(combine, *map(tf.constant, own)), expected, strict=True):
        assert_same(result, answer)
    assert allreduce([None], "adasum") == [None]
    assert [allreduce(tf.constant(2.0), "adasum") for _ in range(2)] == [2, 2]
    assert route("float32", "adasum").startswith("float32 adasum: ")


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_an_overflow_reaches_every_rank_and_no_other_tensor(bad, rank, size):
    spoilt = np.float32([bad if rank == size - 1 else 1, 1])
    spoilt, sound = allreduce([spoilt, np.float32([1, 2])], "adasum")
    assert not np.isfinite(spoilt).all()
    assert_same(sound, np.float32([1, 2]))


def test_scales_and_compression(rank, size):
    values = related_values(1, size, (50,), "float32")
    assert_combined(allreduce(values[rank], "adasum", prescale=-4, postscale=0.5), values, -2)
    halves = [each.astype(np.float16) for each in values]
    result = allreduce(halves[rank], "adasum", prescale=2.0**20, postscale=2.0**-20)
    assert_combined(result, halves)

    # These would overflow in float16 without the prescale, and again after the postscale.
    large = values[rank] * 2**20
    result = allreduce(large, "adasum", compression="float16", prescale=2.0**-20, postscale=2.0**20)
    assert_same(result, adasum(halves).astype(np.float16).astype(np.float32) * 2**20)


@pytest.mark.exhaustive
def test_a_group(peers, rank, size):
    group, values = new_group(range(1, size)), related_values(2, size, (9,))
    if rank:
        assert_combined(allreduce(values[rank], "adasum", group=group), values[1:])
    group.close()


def test_the_gradient_is_that_of_the_sum_of_all_ranks_losses(call, rank, size):
    values, weights = related_values(3, size, (2, 3)), related_values(4, size, (2, 3))

    def gradient(x, zeros):
        with tf.GradientTape() as tape:
            tape.watch([x, zeros])
            combined, _ = allreduce([x, zeros], "adasum", postscale=2)
            loss = tf.reduce_sum(combined * weights[rank])
        return tape.gradient(loss, [x, zeros], unconnected_gradients="zero")

    def loss_after(step):
        moved = [each + step * (peer == rank) for peer, each in enumerate(values)]
        return 2 * np.vdot(adasum(moved), sum(weights))

    steps = 1e-6 * np.eye(6).reshape(6, 2, 3)
    slopes = [(loss_after(step) - loss_after(-step)) / 2e-6 for step in steps]
    found, unused = call(gradient, tf.constant(values[rank]), tf.zeros([2], tf.float64))
    np.testing.assert_allclose(found, np.reshape(slopes, (2, 3)), atol=1e-6)
    assert_same(unused, np.zeros(2))


def test_a_joined_rank_counts_as_zeros(call, rank, size):
    cases = [related_values(5, size, shape, "float32") for shape in [(), (4, 3)]]

    def combine(*own):
        return allreduce(own, "adasum", postscale=2, name="step"), allreduce([], "adasum")

    for batch in range(rank + 1):
        results, _ = call(combine, *(tf.constant(each[rank]) for each in cases))
        for result, values in zip(results, cases, strict=True):
            assert_combined(result, [x * (peer >= batch) for peer, x in enumerate(values)], 2)
    assert join() == size - 1


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ({"op": "sum"}, "op: sum on rank 0; adasum on rank"),
        ({"values": np.ones([3, 2])}, r"the value: \[0, 3, 2\] on rank 0; \[0, 2, 3\] on rank"),
        ({"values": np.ones([2, 3], "float32")}, "the value: float32 on rank 0; float64 on rank"),
        ({"postscale": 2}, "postscale: 2.0 on rank 0; 1.0 on rank"),
    ],
)
def test_a_disagreement_names_the_ranks(odd, message, peers, rank):
    arguments = {"values": np.ones([2, 3]), "op": "adasum"} | ({} if rank else odd)
    with pytest.raises(tf.errors.FailedPreconditionError, match=message):
        allreduce(**arguments)
    assert allreduce(1.0, "adasum") == 1


def test_only_dense_floats_are_taken():
    with pytest.raises(TypeError, match=r"cannot combine values\[1\], which has dtype int64"):
        allreduce([1.0, 1], "adasum")
    with pytest.raises(ValueError, match="op='adasum' cannot keep the value sparse"):
        allreduce(tf.IndexedSlices(tf.ones([1]), tf.constant([0])), "adasum")
