"""Every operation, and its gradient, gives in a Session what it gives eagerly."""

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
from collectives import allgather, allreduce, alltoall, barrier, broadcast, reducescatter

v1 = tf.compat.v1


def test_allreduce_of_every_dtype_op_and_rank_in_one_run(session, rank, size):
    cases = [
        (op, values_by_rank(dimensions, size, [5] * dimensions, dtype))
        for dtype in REDUCIBLE
        for op, dimensions in [*(("sum", count) for count in range(4)), *((op, 2) for op in OPS)]
    ]
    results = session.run([allreduce(values[rank], op) for op, values in cases])
    for result, (op, values) in zip(results, cases, strict=True):
        assert_same(result, reduced(values, op), roundings=2 * (op == "mean"))


def test_options_are_not_mixed_up_when_calls_are_fused(session, rank, size):
    x = tf.fill([70_000], 1 + 2.0**-12)
    options = [{}, {"prescale": 2.0}, {"postscale": 4.0}, {"compression": "float16"}] * 3
    results = session.run([allreduce(x, "max", **each) for each in options])
    exact = 1 + 2.0**-12
    assert [set(result) for result in results] == [{exact}, {2 * exact}, {4 * exact}, {1}] * 3
    roots = [0, size - 1] * 3
    assert session.run([broadcast(float(rank), root) for root in roots]) == roots


def test_a_named_nest_with_sparse_and_absent_values(session, rank, size):
    rows = tf.IndexedSlices(tf.ones([1, 2]) * size, tf.constant([rank]), tf.constant([size, 2]))
    nest = allreduce({"rows": rows, "none": None, "dense": [2.0 * rank, 6]}, name="my nest!")
    assert nest.pop("none") is None
    assert isinstance(nest["rows"], tf.IndexedSlices)
    result = session.run(nest)
    assert result["dense"] == [size - 1, 6]
    assert_same(result["rows"].values, np.ones([size, 2], np.float32))
    assert list(result["rows"].indices) == list(range(size))


def test_the_result_of_assigning_to_a_reference_variable(session, size):
    variable = v1.Variable(np.zeros(size), use_resource=False)
    session.run(variable.initializer)
    assigned = v1.assign_add(variable, np.ones(size))
    assert assigned.dtype.name == "float64_ref"
    total, own = session.run([allreduce(assigned, "sum"), reducescatter(assigned, "sum")])
    assert_same(total, np.full(size, size, np.float64))
    assert_same(own, np.float64([size]))


def test_moving_every_dtype(session, rank, size):
    fetches, expected = [], []
    for dtype in MOVABLE:
        values = values_by_rank(1, size, [size, 3], dtype)
        own = values[rank]
        fetches += [broadcast(own, size - 1), allgather(own[: rank + 1]), alltoall(own)]
        expected += [
            values[-1],
            np.concatenate([each[: peer + 1] for peer, each in enumerate(values)]),
            np.stack([each[rank] for each in values]),
        ]
    for result, answer in zip(session.run(fetches), expected, strict=True):
        assert_same(result, answer)


def test_shapes_that_only_the_run_knows(session, rank, size):
    x, splits = v1.placeholder(tf.float32), v1.placeholder(tf.int32, [size])
    result, received = session.run(
        alltoall(x, splits), {x: np.full(size * rank, rank), splits: [rank] * size}
    )
    assert list(received) == list(range(size))
    assert list(result) == [peer for peer in range(size) for _ in range(peer)]
    scattered = session.run(reducescatter(x, "sum"), {x: np.arange(size + 1)})
    assert list(scattered / size) == ([0, 1] if rank == 0 else [rank + 1])
    assert list(session.run(allgather(x), {x: [0] if rank == 0 else rank})) == list(range(size))


def test_barrier_waits_for_the_last_rank(session, rank, size, tmp_path):
    folder = collectives.broadcast_object(tmp_path)
    gate = barrier(name="gate")
    (folder / str(rank)).touch()
    session.run(gate)
    assert len(list(folder.iterdir())) == size


def test_groups_and_the_world_in_one_run(session, rank, size):
    ends = collectives.new_group({0, size - 1})
    fetches = {"all": allreduce(rank, "sum", name="x")}
    if ends.rank is not None:
        fetches["ends"] = allgather(rank, group=ends, name="x")
    result = session.run(fetches)
    assert result["all"] == sum(range(size))
    ends.close()
    if ends.rank is not None:
        assert tuple(result["ends"]) == ends.ranks
        with pytest.raises(tf.errors.FailedPreconditionError, match="group is closed"):
            session.run(fetches["ends"])


DIFFERENTIABLE = {
    **{op: lambda x, op=op: allreduce(x, op, name=op) for op in OPS},
    "nest": lambda x: allreduce([x, 2 * x, 1], "sum")[1],
    "allgather": allgather,
    "broadcast": broadcast,
    "reducescatter": reducescatter,
    "alltoall": alltoall,
}


def test_gradients_equal_the_eager_ones(rank, size):
    value = np.arange(2 * size, dtype=np.float32).reshape(size, 2) - rank

    def losses(x):
        return [tf.reduce_sum(f(x) ** 2) * (rank + 1) for f in DIFFERENTIABLE.values()]

    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x := tf.constant(value))
        eager_losses = losses(x)
    expected = [tape.gradient(loss, x) for loss in eager_losses]
    with tf.Graph().as_default(), v1.Session() as session:
        x = tf.constant(value)
        some_twice = (once := losses(x)) + once[:2]
        results = session.run([tf.gradients(loss, x)[0] for loss in some_twice])
    for result, answer in zip(results, expected + expected[:2], strict=True):
        assert_same(result, answer.numpy(), roundings=2)


def test_cond(control_flow, session, rank, size):
    if rank == 0:  # which shifts the numbers that TensorFlow gives to inlined branches
        extra = tf.cond(v1.placeholder_with_default(True, []), lambda: 1, lambda: 2, name="a")
    x, choice = tf.constant(rank + 1.0), v1.placeholder(tf.bool, [])
    y = tf.cond(choice, lambda: allreduce(x, "sum"), lambda: allreduce(x, "max"))
    fetches = [y, *tf.gradients(y, x), *([extra] if rank == 0 else [])]
    assert session.run(fetches, {choice: True})[:2] == [size * (size + 1) / 2, size]
    assert session.run(fetches, {choice: False})[:2] == [size, size * (rank == size - 1)]


def test_a_loop_whose_iterations_overlap(control_flow, session, rank, size):
    if rank == 0:
        extra = tf.while_loop(lambda i: i < 3, lambda i: [i + 1], [0], name="a")
    x = tf.constant(1.0)

    def inner(i):
        step = lambda j, total: (j + 1, total + allreduce(10 * i + j, "sum", name="inner"))  # noqa: E731
        return tf.while_loop(lambda j, _: j < 3, step, (0, 0))[1]

    def body(i, total, weighted):
        term = allreduce(x * tf.cast(i, tf.float32), "sum")
        return i + 1, total + (i + 1) * inner(i), weighted + term * tf.cast(i, tf.float32)

    _, total, weighted = tf.while_loop(lambda i, *_: i < 20, body, (0, 0, 0.0))
    squares = sum(i * i for i in range(20))
    fetches = [total, weighted, *tf.gradients(weighted, x), *([extra] if rank == 0 else [])]
    assert session.run(fetches)[:3] == [
        size * sum((i + 1) * (30 * i + 3) for i in range(20)),
        size * squares,
        size * squares,
    ]


@pytest.mark.tracing
@pytest.mark.parametrize("is_inlined", [True, False])
def test_functions_that_are_called_several_times(control_flow, is_inlined, rank, size):
    @tf.function
    def total(x):
        return allreduce(x, "sum")

    @tf.function
    def largest(x):
        return tf.cond(x >= 0, lambda: allreduce(total(x), "max", name="x"), lambda: x)

    assert total(tf.constant(1.0)) == size
    if rank == 0:  # nothing that one rank has traced before may count
        with tf.Graph().as_default():
            tf.gradients(total(x := tf.constant(1.0)), x)

    config = v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = not is_inlined
    with tf.Graph().as_default(), v1.Session(config=config) as session:
        x = tf.constant(1.0)
        ys = [total(x * factor) for factor in range(10)]
        scoped = []
        for factor in range(3):
            with v1.name_scope(f"tower{factor}"):
                scoped.append(largest(x * factor))
        body = lambda i, y: (i + 1, y + i * total(i))  # noqa: E731
        _, looped = tf.while_loop(lambda i, _: i < 10, body, (0.0, 0.0))
        fetches = [ys, scoped, looped, allreduce(x, "sum"), *tf.gradients(ys, x)]
        multiples = [size * factor for factor in range(10)]
        assert session.run(fetches) == [multiples, multiples[:3], 285 * size, size, 45 * size]
    assert total(tf.constant(1.0)) == size, "and the same function still works eagerly"


def test_compiling_is_refused(peers, session):
    with pytest.raises(RuntimeError, match="cannot be compiled by XLA in a TensorFlow 1 graph"):
        tf.function(lambda: allreduce(1.0), jit_compile=True)()


@pytest.mark.tracing
@pytest.mark.once
def test_adasum_with_its_gradient_and_with_joined_ranks(control_flow, session, peers, rank, size):
    cases = {name: related_values(seed, size, (3, 5)) for seed, name in enumerate("ab")}
    fed = v1.placeholder(tf.float64, [None, 5])
    results = {}
    for name in sorted(cases, reverse=rank == 0):  # Only the names are the same on all ranks.
        own = [fed if name == "a" else cases[name][rank], np.float16(2)]
        results[name] = allreduce(own, "adasum", name=name)
    feeds = {fed: cases["a"][rank]}

    # Adasum is homogeneous, so along the ranks' own values its slope is its value.
    alone = allreduce(fed, "adasum")
    [gradient] = tf.gradients(tf.reduce_sum(alone), fed)
    slope = session.run(allreduce(tf.reduce_sum(gradient * fed)), feeds)
    np.testing.assert_allclose(slope, adasum(cases["a"]).sum())

    _, looped = tf.while_loop(
        lambda count, _: count < 2, lambda count, x: (count + 1, allreduce(x, "adasum")), [0, fed]
    )
    assert_same(session.run(looped, feeds), adasum(cases["a"]), roundings=100)

    for batch in range(rank + 1):
        for name, (result, constant) in session.run(results, feeds).items():
            expected = adasum([x * (peer >= batch) for peer, x in enumerate(cases[name])])
            assert_same(result, expected, roundings=100)
            assert_same(constant, np.float16(2))
    session.run(collectives.join())

    with pytest.raises(tf.errors.FailedPreconditionError, match="op: sum on rank 0; adasum on"):
        session.run(allreduce(1.0, "adasum" if rank else "sum", name="odd"))
