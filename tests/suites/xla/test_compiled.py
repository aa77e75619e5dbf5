"""Collectives inside jit_compile=True."""

import numpy as np
import pytest
import tensorflow as tf
from support.answers import MOVABLE, OPS, REDUCIBLE, assert_same, reduced, values_by_rank

import collectives
from collectives import allreduce, broadcast, xla


def compiled(function):
    return tf.function(function, jit_compile=True)


def total(x, name=None):
    return allreduce(x, "sum", name=name)


def test_the_two_tested_tensorflows_cover_both_calling_conventions():
    version = tuple(map(int, tf.__version__.split(".")[:2]))
    if (2, 15) < version < (2, 22):
        pytest.skip("either convention may be in use")
    assert xla._register("Host") == (version >= (2, 22))


@pytest.mark.parametrize("op", OPS)
def test_every_dtype(op, rank, size):
    cases = [
        values_by_rank(0, size, shape, dtype) for dtype in REDUCIBLE for shape in [(), (0,), (3, 5)]
    ]
    cases.append(values_by_rank(0, size, (300_001,), "float32"))
    results = compiled(lambda own: allreduce(own, op))([each[rank] for each in cases])
    for result, values in zip(results, cases, strict=True):
        assert_same(result, reduced(values, op), roundings=2 * (op == "mean"))


def test_broadcast_barrier_and_options(rank, size):
    cases = [values_by_rank(0, size, (2, 3), dtype) for dtype in MOVABLE]

    @compiled
    def step(own, x):
        collectives.barrier()
        return broadcast(own, size - 1), allreduce(x, compression="bfloat16", postscale=2)

    results, mean = step([each[rank] for each in cases], tf.constant(1.001))
    for result, values in zip(results, cases, strict=True):
        assert_same(result, values[-1])
    assert mean == 2


def test_a_compiled_rank_pairs_with_an_eager_one(rank, size):
    assert (compiled(total) if rank else total)(tf.constant(2.0)) == 2 * size


def test_calls_keep_their_order_and_unused_ones_run(rank, size):
    """The eager rank's order is certain, and the names turn any other into an error."""

    def step(x):
        slow = tf.reduce_sum(tf.tanh(x @ x)) * 0 + 1
        first = total(slow, "0")
        total(x, "1 is unused")
        third = total(tf.constant(3.0), "2")
        total(tf.constant(4.0), "3 is unused")
        return third, first

    run = compiled(step) if rank else step
    for _ in range(20):
        assert [float(each) for each in run(tf.ones([64, 64]))] == [3 * size, size]


def test_nested_compiled_functions(rank, size):
    wrap = compiled if rank else lambda function: function
    first = wrap(lambda x: total(tf.reduce_sum(tf.tanh(x @ x)) * 0 + 1, "a"))
    second = wrap(lambda: total(tf.constant(2.0), "b"))

    def outer(x):
        return first(x), second(), total(3.0, "c"), second()

    for run in (tf.function(outer), wrap(outer)):
        for _ in range(20):
            assert [float(each) / size for each in run(tf.ones([64, 64]))] == [1, 2, 3, 2]


def test_control_flow(size):
    @compiled
    def loop(x):
        for i in tf.range(4):
            if i % 2 == 0:
                x = total(x)
        return x

    assert loop(tf.constant(1.0)) == size**2


def test_ranks_that_compile_different_batch_shapes(rank, size):
    step = compiled(lambda batch: (total(tf.reduce_sum(batch, 0)), total(tf.reduce_max(batch))))
    for extra in range(3):
        rows = [1 + (r * extra) % 3 * 100 for r in range(size)]
        sums, maxima = step(tf.ones([rows[rank], 2]))
        assert (sums.numpy().tolist(), float(maxima)) == ([sum(rows)] * 2, size)


@pytest.mark.parametrize("tape_inside", [True, False])
def test_gradients(tape_inside, rank, size):
    def loss(a, b):
        return 3 * total(a) + 500 * allreduce(b, "max") + 7 * broadcast(a)

    def gradients(a, b):
        with tf.GradientTape() as tape:
            tape.watch([a, b])
            value = (loss if tape_inside else compiled(loss))(a, b)
        return tape.gradient(value, [a, b])

    run = compiled(gradients) if tape_inside else gradients
    expected = [size * (3 + 7 * (rank == 0)), size * 500 * (rank == size - 1)]
    np.testing.assert_array_equal(run(tf.constant(1.0), tf.constant(float(rank))), expected)


def test_disagreement_is_an_error(rank, size):
    with pytest.raises(tf.errors.OpError, match=r"(?s)disagree about allreduce.*\[1\] on rank 0"):
        compiled(total)(tf.ones([rank + 1]))
    assert total(1.0) == size


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (collectives.allgather, "only dense allreduce, broadcast and barrier can"),
        (lambda x: total(tf.IndexedSlices(x, tf.constant([0]))), "only dense"),
        (lambda x: total(x[x > 0]), r"the value has shape \(None,\) while tracing"),
        (lambda x: collectives.join(), "only dense"),
        (lambda x: broadcast(tf.bitcast(x, tf.qint32)), "the value has dtype qint32"),
    ],
)
def test_what_cannot_be_compiled_is_refused(function, reason, size):
    with pytest.raises(RuntimeError, match=f"cannot run inside jit_compile=True: {reason}"):
        compiled(function)(tf.ones([1]))
    assert total(1.0) == size
