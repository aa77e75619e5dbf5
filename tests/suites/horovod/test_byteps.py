"""The BytePS layer. It shares the Horovod layer's job, as it does its adapters."""

import inspect
import os

import byteps.keras
import byteps.tensorflow as bps
import byteps.tensorflow.keras
import numpy as np
import pytest
import tensorflow as tf
from support.models import assert_trained_as_one, compiled, network, samples

import devices

tf1 = tf.compat.v1
KERAS_MODULES = pytest.mark.parametrize("module", [byteps.keras, byteps.tensorflow.keras])


@pytest.fixture
def total(size):
    """The sum of `rank + 1` over the ranks."""
    return size * (size + 1) // 2


def test_the_place_in_the_job():
    bps.init(lazy=False)
    world = devices.current()
    place = bps.rank(), bps.size(), bps.local_rank(), bps.local_size()
    assert place == (world.rank, world.size, world.local_rank, world.local_size)
    assert os.environ["DMLC_WORKER_ID"] == str(world.node_rank)


@pytest.mark.parametrize(
    ("call", "parameters"),
    [
        (
            bps.push_pull,
            "tensor scope average device_dense device_sparse compression op enable_async",
        ),
        (bps.broadcast, "tensor root_rank scope name is_variable"),
        (bps.broadcast_variables, "variables root_rank scope"),
        (
            bps.DistributedOptimizer,
            "optimizer name use_locking device_dense device_sparse compression sparse_as_dense "
            "backward_passes_per_step op",
        ),
        (
            bps.DistributedGradientTape,
            "gradtape device_dense device_sparse compression sparse_as_dense op",
        ),
        (
            byteps.keras.DistributedOptimizer,
            "optimizer name device_dense device_sparse compression sparse_as_dense",
        ),
        (
            byteps.keras.callbacks.LearningRateScheduleCallback,
            "multiplier start_epoch end_epoch staircase momentum_correction steps_per_epoch "
            "initial_lr",
        ),
        (
            byteps.keras.callbacks.LearningRateWarmupCallback,
            "warmup_epochs momentum_correction steps_per_epoch verbose initial_lr",
        ),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_the_order_of_parameters_is_that_of_byteps(call, parameters):
    assert list(inspect.signature(call).parameters) == parameters.split()


def test_push_pull_averages_and_op_sum_sums(call, rank, size, total):
    def reduce(x):
        return bps.push_pull(x), bps.push_pull(x, "Scope/"), bps.push_pull(x, op=bps.Sum)

    for dtype in (tf.float16, tf.float32, tf.float64):
        results = call(reduce, tf.constant([rank + 1], dtype))
        assert [each.numpy().tolist() for each in results] == [[total / size]] * 2 + [[total]]
        assert {each.dtype for each in results} == {dtype}


def test_an_average_of_integers_is_a_true_division(call, rank, size):
    def reduce(x):
        return bps.push_pull(x, compression=bps.Compression.fp16), bps.push_pull(x % 2, op="Sum")

    mean, odd = call(reduce, tf.constant(2**31 - 2 + (rank == 0)))
    assert (mean.dtype, odd.dtype, odd) == (tf.float64, tf.int32, 1)
    assert mean.numpy() == pytest.approx(2**31 - 2 + 1 / size, abs=1e-6)


def test_the_deprecated_average(rank, total):
    with pytest.warns(DeprecationWarning, match="average=") as warnings:
        assert bps.push_pull(rank + 1.0, average=False) == total
    assert [each.filename for each in warnings] == [__file__]


def test_compression_slices_and_the_gradient(rank, size, total):
    third = tf.constant(1 / 3)
    assert bps.push_pull(third, compression=bps.Compression.fp16) == float(np.float16(1 / 3))
    slices = tf.IndexedSlices(tf.ones([2]), tf.constant([rank, 0]), tf.constant([size]))
    assert bps.push_pull(slices, op=bps.Sum).numpy().tolist() == [size + 1] + [1] * (size - 1)
    with tf.GradientTape() as tape:
        tape.watch(third)
        loss = bps.push_pull(third, op=bps.Sum) * (rank + 1)
    assert tape.gradient(loss, third) == total


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"op": bps.Sum, "average": False}, ValueError, "both passed"),
        ({"op": bps.Adasum}, ValueError, "op='Adasum' is not valid"),
        ({"op": "sum"}, ValueError, "Use bps.Average or bps.Sum"),
        ({"scope": False}, TypeError, "scope=False is not text"),
        ({"enable_async": True}, ValueError, "only synchronously"),
    ],
)
def test_a_bad_argument_on_one_rank_fails_the_call_on_all(options, error, text, rank, size):
    expected = pytest.raises(error, match=text) if rank == 0 else pytest.raises(tf.errors.OpError)
    with expected:
        bps.push_pull(1.0, **(options if rank == 0 else {}))
    assert bps.push_pull(1.0, op=bps.Sum) == size


def test_broadcasts(rank, size):
    variable = tf.Variable(rank + 1.0)
    assert (bps.broadcast(variable, size - 1), variable) == (size, rank + 1)
    assert bps.broadcast(tf.constant(rank), 1, "scope", "name", False) == 1
    bps.broadcast_variables([variable], 1, "scope")
    assert variable == 2
    with pytest.raises(RuntimeError, match="needs a TensorFlow 1 graph"):
        bps.broadcast_global_variables(0)


@pytest.mark.parametrize("op", [bps.Average, bps.Sum])
def test_the_tape_and_both_kinds_of_optimizer_honour_op(op, rank, size, total):
    expected = total if op == bps.Sum else total / size
    weight, unused = tf.Variable(0.0), tf.Variable(0.0)
    with tf.GradientTape() as tape:
        loss = weight * (rank + 1)
    gradient, nothing = bps.DistributedGradientTape(tape, op=op).gradient(loss, [weight, unused])
    assert (gradient, nothing) == (expected, None)

    optimizer = bps.DistributedOptimizer(tf.keras.optimizers.SGD(1.0), op=op)
    optimizer.apply_gradients([(tf.constant(rank + 1.0), weight)])
    assert weight == -expected

    with tf.Graph().as_default():
        weight = tf1.Variable(5.0 + rank)
        optimizer = bps.DistributedOptimizer(tf1.train.GradientDescentOptimizer(1.0), op=op)
        step = optimizer.minimize(weight * (rank + 1))
        hooks = [bps.BroadcastGlobalVariablesHook(0)]
        with tf1.train.MonitoredTrainingSession(hooks=hooks) as session:
            session.run(step)
            assert session.run(weight) == 5 - expected


def test_what_is_refused():
    for optimizer, options in [
        (tf.keras.optimizers.SGD(), {"op": bps.Adasum}),
        (tf.keras.optimizers.SGD(), {"backward_passes_per_step": 2}),
        ("sgd", {}),
    ]:
        with pytest.raises(ValueError, match=next(iter(options), "optimizer")):
            bps.DistributedOptimizer(optimizer, **options)
    with pytest.raises(NotImplementedError, match=r"call collectives\.training\.distribute"):
        bps.distribute.MirroredStrategy(devices=["/cpu:0"])


def test_in_a_session_calls_match_by_scope_and_name_in_any_order(rank, size, total):
    with tf.Graph().as_default():
        factors = {"a": 1, "b": 10}
        inputs = {name: tf.constant(k * (rank + 1), name=name) for name, k in factors.items()}
        variables = {name: tf1.Variable(k * (rank + 1)) for name, k in factors.items()}
        sums, broadcasts = {}, []
        for name in "ab" if rank else "ba":
            sums[name] = bps.push_pull(inputs[name], "My scope/", op=bps.Sum)
            broadcasts.append(bps.broadcast_variables([variables[name]], size - 1, name))
        with tf1.Session() as session:
            assert session.run(sums) == {"a": total, "b": 10 * total}
            session.run(tf1.global_variables_initializer())
            session.run(broadcasts)
            assert session.run(variables) == {"a": size, "b": 10 * size}


@KERAS_MODULES
def test_values_in_the_keras_modules(module, rank, size, total):
    assert module.push_pull(rank + 1.0, "loss") == total / size
    assert module.push_pull([rank + 1], average=False).numpy().tolist() == [total]
    assert module.broadcast(rank, size - 1, name="epoch") == size - 1


def test_fit_equals_one_process_and_goes_on_after_load_model(rank, size, tmp_path):
    module, (x, y) = byteps.tensorflow.keras, samples(2 * size)
    own = x[rank::size], y[rank::size]
    reference = compiled(network(0))
    expected = reference.fit(x, y, epochs=3, verbose=0).history["loss"]

    model = compiled(network(0), module.DistributedOptimizer(tf.keras.optimizers.SGD(0.3, 0.5)))
    callbacks = [
        module.callbacks.BroadcastGlobalVariablesCallback(0, device="GPU:0"),
        module.callbacks.MetricAverageCallback(device="GPU:0"),
    ]
    losses = model.fit(*own, epochs=2, verbose=0, callbacks=callbacks).history["loss"]
    assert losses == pytest.approx(expected[:2], rel=1e-5)
    model.save(tmp_path / "model.keras")
    model = module.load_model(tmp_path / "model.keras")
    model.fit(*own, verbose=0)
    assert_trained_as_one(model, reference)


def rates(callback, epochs, steps=2):
    """The rate of each batch, starting from an optimizer's 0.6."""
    model = compiled(network(0), tf.keras.optimizers.SGD(0.6))
    callback.set_model(model)
    callback.set_params({"steps": steps})
    seen = []
    for epoch in range(epochs):
        callback.on_train_begin()  # as in a script that calls `fit` for each epoch
        callback.on_epoch_begin(epoch)
        for batch in range(steps):
            callback.on_train_batch_begin(batch)
            seen.append(float(model.optimizer.learning_rate.numpy()))
    return pytest.approx(seen)


@KERAS_MODULES
def test_the_learning_rate_callbacks(module, size):
    schedule = module.callbacks.LearningRateScheduleCallback
    assert rates(schedule(0.1, 1), 3) == [0.6] * 2 + [0.06] * 4
    assert rates(schedule(lambda at: 1 + at, staircase=False, initial_lr=2), 2) == [2, 3, 4, 5]

    warmup = module.callbacks.LearningRateWarmupCallback
    linear = np.linspace(1 / size, 1, 5)[[1, 2, 3, 4, 4, 4]]
    assert rates(warmup(2), 3) == list(0.6 * linear)
    assert rates(warmup(2, initial_lr=3.0), 3) == list(3 * linear)
