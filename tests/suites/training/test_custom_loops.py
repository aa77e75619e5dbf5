import dataclasses
import functools

import numpy as np
import pytest
import tensorflow as tf
from support.models import (
    IS_KERAS_3,
    assert_identical_on_all_ranks,
    assert_trained_as_one,
    keras,
    layers,
    network,
    samples,
    values,
)

from collectives import barrier, join, new_group
from collectives.runtime.groups import process_group_of
from collectives.training import (
    DistributedGradientTape,
    DistributedOptimizer,
    SyncBatchNormalization,
    alone,
    broadcast_variables,
    check_replicas,
    distribute,
    shard,
)

SGD = keras.optimizers.SGD
MODES = {
    "eager": lambda function: function,
    "graph": tf.function,
    "xla": tf.function(jit_compile=True),
}
every_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
uncompiled = pytest.mark.parametrize("mode", [MODES["eager"], tf.function], ids=["eager", "graph"])


def variable(value):
    return (keras.Variable if IS_KERAS_3 else tf.Variable)(np.float32(value))


def apply(optimizer, gradients, variables):
    optimizer.apply_gradients(zip(gradients, variables, strict=True))


def train(model, optimizer, x, y, mode=MODES["eager"], wrap=lambda tape: tape, clip=False):
    @mode
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x, training=True) - y) ** 2)
        gradients = wrap(tape).gradient(loss, model.trainable_variables)
        if clip:
            gradients = [tf.clip_by_value(gradient, -100, 100) for gradient in gradients]
        apply(optimizer, gradients, model.trainable_variables)

    for _ in range(3):
        step()
    return model


@every_mode
@pytest.mark.parametrize("wrapped", ["optimizer", "tape", "both"])
def test_a_sum_is_reduced_exactly_once(wrapped, mode, rank, size):
    x, y = samples(4 * size)
    reference = train(network(0), SGD(0.1 * size, 0.5), x, y)
    model, optimizer = network(rank), SGD(0.1, 0.5)
    broadcast_variables(model.variables)
    if wrapped != "tape":
        assert DistributedOptimizer(optimizer, op="sum") is optimizer

    def wrap(tape):
        return tape if wrapped == "optimizer" else DistributedGradientTape(tape, op="sum")

    train(model, optimizer, *shard((x, y)), mode, wrap, clip=True)
    assert_trained_as_one(model, reference)


def test_a_plain_tape_after_a_distributed_one_is_still_reduced(rank, size):
    weight, optimizer = variable(0), DistributedOptimizer(SGD(1.0))
    with DistributedGradientTape(tf.GradientTape()) as tape:
        loss = weight * 1.0
    tape.gradient(loss, weight)
    for step in (1, 2):
        apply(optimizer, [tf.constant(2.0 * rank)], [weight])
        assert weight.numpy() == -step * (size - 1)


@uncompiled
def test_gradients_from_a_distributed_and_a_plain_tape_in_one_update(mode, rank, size):
    a, b, optimizer = variable(0), variable(0), DistributedOptimizer(SGD(1.0), op="sum")

    def step():
        with tf.GradientTape(persistent=True) as tape:
            loss = a * 1.0 + b * 2.0
        reduced = DistributedGradientTape(tape, op="sum").gradient(loss, a)
        apply(optimizer, [reduced, tape.gradient(loss, b)], [a, b])

    mode(step)()
    assert (a.numpy(), b.numpy()) == (-size, -2 * size)
    if rank == 0:
        with alone():
            step()
        assert (a.numpy(), b.numpy()) == (-size - 1, -2 * size - 2)


@pytest.mark.internals
def test_every_way_of_driving_the_optimizer_reduces_and_its_state_stays(rank, size):
    weight, optimizer = variable(0), SGD(1.0, momentum=0.5)
    apply(optimizer, [tf.constant(4.0)], [weight])
    DistributedOptimizer(optimizer, op="sum")
    own = tf.constant(1.0)
    if IS_KERAS_3:
        ways = [lambda: optimizer.apply([own]), lambda: optimizer.apply([own], [weight])]
    else:
        ways = [lambda: optimizer.minimize(lambda: weight * own, [weight])]
    expected = velocity = -4
    for way in [*ways, lambda: apply(optimizer, [own], [weight])]:
        way()
        velocity = velocity / 2 - size
        expected += velocity
        assert weight.numpy() == expected
    assert type(optimizer) is SGD


@pytest.mark.skipif(IS_KERAS_3, reason="Keras 3 has none")
def test_a_legacy_optimizer(rank, size):
    x, y = samples(4 * size)
    models = network(0), network(rank)
    for model in models:
        model.compile(keras.optimizers.legacy.Adam(0.05), "mse")
    models[0].fit(x, y, epochs=2, verbose=0)
    distribute(models[1]).fit(*shard((x, y)), epochs=2, verbose=0)
    assert_trained_as_one(models[1], models[0])


def test_the_tape_takes_all_that_a_tape_takes(rank, size):
    a, b, unused = tf.constant([1.0, 2.0]), tf.Variable(3.0), tf.Variable(0.0)
    with DistributedGradientTape(tf.GradientTape(persistent=True), op="sum") as tape:
        tape.watch(a)
        y = a * b * (rank + 1)
    total = size * (size + 1) / 2
    found = tape.gradient(
        y, {"a": a, "rest": (b, unused)}, output_gradients=tf.constant([1.0, 0.0])
    )
    assert found["a"].numpy().tolist() == [3 * total, 0]
    assert (found["rest"][0], found["rest"][1]) == (total, None)
    assert tape.gradient(y, unused, unconnected_gradients="zero") == 0
    assert tape.gradient(y, b) == 3 * total
    assert len(tape.watched_variables()) == 1


@every_mode
@pytest.mark.parametrize("outside", [True, False])
def test_an_overflow_on_one_rank_makes_all_skip(outside, mode, rank):
    Scaling = keras.mixed_precision.LossScaleOptimizer
    if outside:
        optimizer = DistributedOptimizer(Scaling(SGD(1.0), initial_scale=1.0))
    else:
        optimizer = Scaling(DistributedOptimizer(SGD(1.0)), initial_scale=1.0)
    weight = variable(0)
    step = mode(lambda gradient: apply(optimizer, [gradient], [weight]))
    step(tf.constant(2.0))
    assert weight.numpy() == pytest.approx(-2)
    step(tf.constant(np.inf if rank == 1 else 1.0))
    assert weight.numpy() == pytest.approx(-2)


def rows(rank):
    return tf.IndexedSlices(tf.ones([1, 2]), tf.constant([rank]), tf.constant([5, 2]))


@uncompiled
@pytest.mark.parametrize("as_dense", [False, True])
def test_embedding_gradients_stay_sparse(as_dense, mode, rank, size):
    table = tf.Variable(tf.zeros([5, 2]))

    @mode
    def gradient():
        with DistributedGradientTape(tf.GradientTape(), op="sum", sparse_as_dense=as_dense) as tape:
            loss = tf.gather(table, [rank])
        return tape.gradient(loss, table)

    assert isinstance(gradient(), tf.IndexedSlices) != as_dense
    assert tf.convert_to_tensor(gradient())[:, 0].numpy().tolist() == [1] * size + [0] * (5 - size)


@every_mode
@pytest.mark.parametrize(
    "case", ["none on all", "none on some", "sparse or none", "sparse or dense"]
)
def test_gradients_that_differ_in_kind(case, mode, rank, size):
    ones = tf.ones([5, 2])
    own, expected = {
        "none on all": (None, None),
        "none on some": (ones if rank == 0 else None, [1] * 5),
        "sparse or none": (rows(1) if rank == 1 else None, [0, 1, 0, 0, 0]),
        "sparse or dense": (rows(0) if rank else ones, [size, 1, 1, 1, 1]),
    }[case]
    weights = [variable(np.full([5, 2], 8)), variable(0)]
    # Weight decay tells a zero gradient from none.
    optimizer = DistributedOptimizer(SGD(1.0, weight_decay=0.5), op="sum")
    mode(lambda: apply(optimizer, [own, tf.constant(1.0)], weights))()
    assert weights[1].numpy() == -size
    np.testing.assert_array_equal(
        weights[0].numpy()[:, 0], 8 if expected is None else 4 - np.array(expected)
    )


@uncompiled
def test_the_tape_with_none(mode, rank, size):
    a, b = tf.Variable(1.0), tf.Variable(1.0)

    def gradients(uses_b):
        with DistributedGradientTape(tf.GradientTape(), op="sum") as tape:
            loss = a * b if uses_b else a * 1.0
        return tape.gradient(loss, [a, b])

    assert mode(gradients)(False) == [size, None]
    if mode is tf.function:
        with pytest.raises(
            tf.errors.InvalidArgumentError, match="Use DistributedOptimizer instead"
        ):
            mode(gradients)(rank == 0)
    else:
        assert gradients(rank == 0) == [size, 1]


@pytest.mark.internals
@every_mode
def test_accumulation_exchanges_and_updates_once(mode, rank, size):
    weight, optimizer = variable(0), DistributedOptimizer(SGD(1.0), op="sum", accumulate=3)
    step = mode(lambda gradient: apply(optimizer, [gradient], [weight]))
    for update in (1, 2):
        for number, gradient in enumerate((1.0, 2.0, 6.0)):
            # The barriers pair up only if the first two steps exchange nothing.
            if number == (2 if rank else 0):
                barrier()
            step(tf.constant(gradient))
        assert (weight.numpy(), optimizer.iterations.numpy()) == (-3 * size * update, update)


def test_a_missing_gradient_behind_a_bucket_that_has_left(monkeypatch, size):
    team = process_group_of(None).team
    monkeypatch.setattr(team, "settings", dataclasses.replace(team.settings, bucket_bytes=0))
    weights, optimizer = (
        [tf.Variable(0.0) for _ in range(3)],
        DistributedOptimizer(SGD(1.0), op="sum"),
    )
    tf.function(lambda x: apply(optimizer, [x, None, x], weights))(tf.constant(1.0))
    assert [each.numpy() for each in weights] == [-size, 0, -size]


def test_buckets_leave_as_backpropagation_fills_them(monkeypatch):
    team = process_group_of(None).team
    monkeypatch.setattr(team, "settings", dataclasses.replace(team.settings, bucket_bytes=100))
    model, optimizer = network(0, layers.Dense(5)), DistributedOptimizer(SGD())

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            loss = model(x)
        apply(optimizer, tape.gradient(loss, model.trainable_variables), model.trainable_variables)

    graph = step.get_concrete_function(tf.ones([2, 4])).graph
    _, *buckets = [op for op in graph.get_operations() if op.type == "RankwiseCollective"]
    shapes = [[tuple(each.shape) for each in list(op.inputs)[3:]] for op in buckets]
    assert shapes == [[(1,), (5, 1), (5,)], [(5, 5)], [(5,), (4, 5)]]

    @functools.cache
    def ancestors(op):
        sources = [each.op for each in op.inputs] + op.control_inputs
        return {op, *(ancestor for source in sources for ancestor in ancestors(source))}

    first_gradient, last_gradient = buckets[0].inputs[3].op, list(buckets[-1].inputs)[-1].op
    assert last_gradient not in ancestors(buckets[0])
    assert first_gradient in ancestors(last_gradient)


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [3, 2, 1, 0], [2, 0, 3, 1]], ids=str)
def test_buckets_of_variables_in_any_order(order, monkeypatch, rank, size):
    team = process_group_of(None).team
    monkeypatch.setattr(team, "settings", dataclasses.replace(team.settings, bucket_bytes=0))
    weights = [tf.Variable([2.0]) for _ in order]

    @tf.function
    def gradients(x):
        with DistributedGradientTape(tf.GradientTape(), op="sum") as tape:
            x = x * weights[0] * weights[1]
            x = tf.cond(x[0] > 0, lambda: x * weights[2], lambda: x) * weights[3] * weights[0]
        return tape.gradient(x, [weights[index] for index in order])

    expected = [[(16 if index else 32) * sum(range(size + 1))] for index in order]
    np.testing.assert_array_equal(gradients(tf.constant([rank + 1.0])), expected)


@pytest.mark.parametrize("masked", [False, True])
def test_synchronized_batch_norm_with_unequal_batches(masked, rank, size):
    rng = np.random.default_rng(0)
    parts = [1000 + rng.normal(size=(1 + 2 * r, 3, 2)).astype("float32") for r in range(size)]
    masks = [rng.random(part.shape[:2]) < (0.7 if masked else 2) for part in parts]
    weights = [rng.normal(size=part.shape).astype("float32") for part in parts]

    def run(x, mask, weight):
        x, layer = tf.constant(x), SyncBatchNormalization()
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x, training=True, mask=tf.constant(mask) if masked else None)
            loss = y * weight
        return y, tape.gradient(loss, x)

    with alone():
        # Keras 3's own variance is not accurate so far from zero.
        expected = run(np.concatenate(parts) - 1000, *map(np.concatenate, (masks, weights)))
    own_rows = slice(rank**2, (rank + 1) ** 2)
    for actual, whole in zip(run(parts[rank], masks[rank], weights[rank]), expected, strict=True):
        np.testing.assert_allclose(actual, whole[own_rows], atol=2e-3)


@uncompiled
def test_broadcast_variables(mode, rank, size):
    state = {"a": tf.Variable([rank]), "b": [variable(rank), tf.Variable(rank == 0)]}
    mode(lambda: broadcast_variables(state, root=size - 1))()
    assert [each.tolist() for each in values(tf.nest.flatten(state))] == [
        [size - 1],
        size - 1,
        False,
    ]
    with pytest.raises(TypeError, match="needs variables"):
        broadcast_variables([tf.constant(1.0)])


def test_check_replicas_names_the_variable_and_the_ranks(rank):
    model = network(rank, layers.Dropout(0.5))
    broadcast_variables(model.variables)
    check_replicas(model.variables)
    assert_identical_on_all_ranks(model.get_weights())

    odd = tf.Variable(1 + 2e-7 * (rank == 1), name="odd")
    message = r"first in odd.*variable 2 of 3.*checksum \w+ on ranks? 0.*checksum \w+ on rank 1\b"
    with pytest.raises(tf.errors.FailedPreconditionError, match=message):
        check_replicas([tf.Variable(1), odd, tf.Variable(rank)])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: DistributedOptimizer("adam"), "'adam' is not a Keras optimizer"),
        (lambda: DistributedOptimizer(SGD(), op="max"), "op='max'.*mean, sum"),
        (lambda: DistributedOptimizer(SGD(), accumulate=0), "accumulate=0"),
        (lambda: DistributedGradientTape(tf.GradientTape), "Pass a GradientTape"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@every_mode
@pytest.mark.parametrize("by_rank", [0, 1], ids=["equal", "different"])
@pytest.mark.parametrize("apart", [False, True], ids=["one function", "two functions"])
def test_a_sum_stays_a_sum_after_gradients_that_were_only_logged(apart, by_rank, mode, rank, size):
    weight, optimizer = variable(0), DistributedOptimizer(SGD(1.0), op="sum")

    def gradient(wrap, x):
        with tf.GradientTape() as tape:
            loss = weight * x
        return wrap(tape).gradient(loss, weight)

    def log(x):
        return gradient(lambda tape: DistributedGradientTape(tape, op="sum"), x)

    def update(x):
        own = gradient(lambda tape: tape, x)
        apply(optimizer, [2 * own if by_rank else own], [weight])

    steps = [mode(log), mode(update)] if apart else [mode(lambda x: (log(x), update(x)))]
    for step in 2 * steps:
        step(tf.constant(1.0 + by_rank * rank))
    assert weight.numpy() == -2 * (size * (size + 1) if by_rank else size)


@uncompiled
def test_gradients_that_differ_only_in_their_order_are_not_taken_for_reduced(mode, rank, size):
    weight, optimizer = variable(np.zeros(size)), DistributedOptimizer(SGD(1.0), op="sum")
    with DistributedGradientTape(tf.GradientTape()) as tape:
        loss = weight * 1.0
    tape.gradient(loss, weight)
    mode(lambda own: apply(optimizer, [own], [weight]))(tf.one_hot(rank, size))
    assert weight.numpy().tolist() == [-1] * size


@every_mode
def test_complex_gradients(mode, rank, size):
    weight = tf.Variable([1 + 2j], dtype=tf.complex64)

    @mode
    def gradient():
        with DistributedGradientTape(tf.GradientTape(), op="sum") as tape:
            loss = tf.math.real(weight * tf.math.conj(weight)) * (rank + 1)
        return tape.gradient(loss, weight)

    assert gradient().numpy() == (1 + 2j) * size * (size + 1)


@uncompiled
@pytest.mark.parametrize("wrapped", ["optimizer", "tape"])
def test_a_rank_that_has_joined_catches_up(wrapped, mode, rank, size):
    weight, optimizer = variable([1, 2]), keras.optimizers.Adam(0.1)
    wrap = DistributedGradientTape if wrapped == "tape" else lambda tape: tape
    if wrapped == "optimizer":
        DistributedOptimizer(optimizer)

    @mode
    def step():
        with tf.GradientTape() as tape:
            loss = weight**2 * (rank + 1.0)
        apply(optimizer, [wrap(tape).gradient(loss, weight)], [weight])

    for _ in range(2):
        for _ in range(1 + rank):
            step()
        join()
    assert optimizer.iterations.numpy() == 2 * size
    assert_identical_on_all_ranks(values([weight, *optimizer.variables]))


def test_a_rank_that_joins_before_its_first_update_is_an_error(rank, size):
    group = new_group(range(size))
    weight, optimizer = variable(0), DistributedOptimizer(SGD(), group=group)
    if rank:
        apply(optimizer, [tf.constant(1.0)], [weight])
    with pytest.raises(tf.errors.FailedPreconditionError, match="ShardedBatches"):
        join(group=group)
    group.close()


@pytest.mark.skipif(not IS_KERAS_3, reason="Keras 2 makes its averages with the weights' values")
def test_a_moving_average_starts_right_when_passes_are_counted():
    weight = variable(1)
    optimizer = DistributedOptimizer(SGD(0.0, use_ema=True), accumulate=2, count_passes=True)
    for _ in range(4):
        apply(optimizer, [tf.constant(1.0)], [weight])
    optimizer.finalize_variable_values([weight])
    assert weight.numpy() == pytest.approx(1)


@pytest.mark.slow
def test_synchronized_layers_follow_the_group_of_the_optimizer(rank, size):
    group = [new_group([each]) for each in range(size)][rank]
    layer = layers.BatchNormalization(momentum=0.0, synchronized=True)
    model = keras.Sequential([keras.Input([1]), layer])
    model.compile(DistributedOptimizer(SGD(), group=group), "mse")
    model.fit(np.full((4, 1), 10.0 * rank), np.zeros((4, 1)), verbose=0)
    assert layer.moving_mean.numpy() == pytest.approx(10 * rank)
    group.close()


@pytest.mark.parametrize("mode", ["eager", "graph", "session"])
def test_variables_of_any_dtype_and_size_are_broadcast(mode, rank, size):
    def contents(rank):
        texts = np.array([[b"\xff\x00" * rank, b""]] * (rank + 1), object)
        return [f"rank {rank}".encode(), texts, np.arange(rank + 2.0), rank == 0, np.uint64(rank)]

    def variables():
        return [tf.Variable(each, shape=tf.TensorShape(None)) for each in contents(rank)[:3]] + [
            tf.Variable(each) for each in contents(rank)[3:]
        ]

    if mode == "session":
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            op = broadcast_variables(sent := variables(), size - 1)
            session.run(tf.compat.v1.global_variables_initializer())
            session.run(op)
            found = session.run(sent)
    else:
        sent = variables()
        MODES[mode](lambda: broadcast_variables(sent, size - 1))()
        found = [each.numpy() for each in sent]
    for pair in zip(found, contents(size - 1), strict=True):
        assert np.asarray(pair[0]).tolist() == np.asarray(pair[1]).tolist()


@uncompiled
def test_a_model_with_adapted_layers_is_broadcast(mode, rank):
    text = layers.TextVectorization(output_mode="tf_idf")
    text.adapt(["a b", "b c"])
    bins = layers.Discretization(num_bins=3)
    bins.adapt(np.arange(3.0 + rank))
    model = keras.Sequential([keras.Input([1], dtype="string"), text, bins, layers.Dense(1)])
    model.weights[-1].assign([rank])
    mode(lambda: broadcast_variables(model.variables))()
    check_replicas(model.variables)
    assert model.weights[-1].numpy() == [0]


@pytest.mark.skipif(IS_KERAS_3, reason="Keras 3 does not list tables among the variables")
def test_vocabularies_that_differ_are_refused(rank):
    lookup = layers.StringLookup(name="words")
    lookup.adapt([f"word {rank}"])
    with pytest.raises(tf.errors.InvalidArgumentError, match="differ in the table of words"):
        broadcast_variables(lookup.variables)
    with pytest.raises(tf.errors.FailedPreconditionError, match="first in the table of words"):
        check_replicas(lookup.variables)
