"""Collectives inside jit_compile=True."""

import numpy as np
import pytest
import tensorflow as tf
from support.answers import (
    MOVABLE,
    OPS,
    REDUCIBLE,
    adasum,
    assert_same,
    reduced,
    related_values,
    values_by_rank,
)

import collectives
from collectives import allgather, allreduce, broadcast, reducescatter
from collectives.graph import xla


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


@pytest.mark.internals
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


def test_allgather(rank, size):
    cases = [values_by_rank(0, size, (2, 3), dtype) for dtype in MOVABLE]
    cases += [values_by_rank(0, size, shape, "float32") for shape in [(), (0, 2), (70_001, 2)]]
    results = compiled(lambda own: list(map(allgather, own)))([each[rank] for each in cases])
    for result, values in zip(results, cases, strict=True):
        assert_same(result, np.concatenate(list(map(np.atleast_1d, values))))


@pytest.mark.parametrize("op", ["mean", "max"])
def test_reducescatter(op, rank, size):
    shapes = [(2 * size, 3), (size + 1, 2), (1,), (0, 2)]
    cases = [values_by_rank(0, size, shape, d) for shape in shapes for d in ("float32", "int32")]
    scatter = compiled(lambda own: [reducescatter(each, op) for each in own])
    for result, values in zip(scatter([each[rank] for each in cases]), cases, strict=True):
        assert_same(result, np.array_split(reduced(values, op), size)[rank], roundings=2)


@pytest.mark.parametrize("tensors", [1, 2])
def test_rows_that_differ_fail_a_compiled_allgather_on_all_ranks(tensors, peers, rank, size):
    """Rank 0 is eager, and of three ranks the middle one has compiled the right total."""
    rows = tf.ones([rank + 1, 2])

    def gather(x):
        return allgather(x) if tensors == 1 else total(tf.IndexedSlices(x, tf.range(rank + 1)))

    with pytest.raises(tf.errors.OpError, match=r"needs equally many rows.*they have \[1, 2"):
        (compiled(gather) if rank else gather)(rows)
    assert total(1.0) == size


def test_sparse_values_with_equally_many_rows(rank, size):
    def dense_total(x):
        return tf.convert_to_tensor(total(tf.IndexedSlices(x, tf.constant([rank]), [size + 1])))

    result = compiled(dense_total)(tf.constant([rank + 1.0]))
    np.testing.assert_array_equal(result, [*range(1, size + 1), 0])


@pytest.mark.parametrize("tape_inside", [True, False])
def test_gradients_of_allgather_and_an_uneven_reducescatter(tape_inside, rank, size):
    def loss(a, b):
        gathered, kept = allgather(a), reducescatter(b, "sum")
        return tf.reduce_sum(gathered * tf.range(2.0 * size)) + (rank + 1) * tf.reduce_sum(kept)

    def gradients(a, b):
        with tf.GradientTape() as tape:
            tape.watch([a, b])
            value = (loss if tape_inside else compiled(loss))(a, b)
        return tape.gradient(value, [a, b])

    of_a, of_b = (compiled(gradients) if tape_inside else gradients)(tf.ones(2), tf.ones(size + 1))
    np.testing.assert_array_equal(of_a, [size * 2 * rank, size * (2 * rank + 1)])
    np.testing.assert_array_equal(of_b, [1, *range(1, size + 1)])


def test_a_compiled_rank_pairs_with_an_eager_one(rank, size):
    assert (compiled(total) if rank else total)(tf.constant(2.0)) == 2 * size


@pytest.mark.internals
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


@pytest.mark.internals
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


@pytest.mark.internals
def test_disagreement_is_an_error(rank, size):
    with pytest.raises(tf.errors.OpError, match=r"(?s)disagree about allreduce.*\[1\] on rank 0"):
        compiled(total)(tf.ones([rank + 1]))
    assert total(1.0) == size


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (collectives.alltoall, "only allreduce, reducescatter, broadcast, allgather and barrier"),
        (lambda x: total(x[x > 0]), r"the value has shape \(None,\) while tracing"),
        (lambda x: collectives.join(), "only allreduce"),
        (lambda x: broadcast(tf.bitcast(x, tf.qint32)), "the value has dtype qint32"),
    ],
)
def test_what_cannot_be_compiled_is_refused(function, reason, size):
    with pytest.raises(RuntimeError, match=f"cannot run inside jit_compile=True: {reason}"):
        compiled(function)(tf.ones([1]))
    assert total(1.0) == size


def test_a_function_may_return_just_what_its_last_call_does(size):
    result = compiled(lambda x: total(total(x @ x)))(tf.ones([3, 3]))
    assert_same(result, np.full([3, 3], 3 * size**2, "float32"))


def test_adasum_with_its_gradient_and_with_joined_ranks(peers, rank, size):
    cases = [related_values(0, size, shape, "float32") for shape in [(), (0,), (3, 5)]]
    own = [tf.constant(each[rank]) for each in cases]

    def gradient(own):
        with tf.GradientTape() as tape:
            tape.watch(own)
            loss = tf.reduce_sum(allreduce(own, "adasum")[2] ** 2) * (rank + 1)
        return tape.gradient(loss, own[2])

    assert_same(compiled(gradient)(own), gradient(own).numpy(), roundings=20)
    combine = compiled(lambda own: allreduce(own, "adasum"))
    for batch in range(rank + 1):
        for result, values in zip(combine(own), cases, strict=True):
            expected = adasum([x * (peer >= batch) for peer, x in enumerate(values)])
            assert_same(result, np.float32(expected), roundings=1)
    collectives.join()

    with pytest.raises(tf.errors.OpError, match="op: sum on rank 0; adasum on rank"):
        compiled(lambda x: allreduce(x, "adasum" if rank else "sum"))(own[2])
    assert_same(combine(own)[0], np.float32(adasum(cases[0])), roundings=1)
