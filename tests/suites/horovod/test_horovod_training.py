"""Where the layer's training wrappers do better than Horovod's, or differ between Kerases."""

import pickle

import horovod.tensorflow as hvd
import horovod.tensorflow.keras as hvd_keras
import numpy as np
import pytest
import tensorflow as tf
from horovod.common import util

keras = tf.keras
IS_KERAS_3 = hasattr(keras, "ops")


def line(optimizer):
    """y = w * x, from w = 0."""
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input([1]), dense])
    model.compile(optimizer, "mse")
    return model


def weight_of(model):
    return model.get_weights()[0].item()


def test_applying_gradients_reduces_them_with_the_op_asked_for(rank, size):
    weight, optimizer = tf.Variable(0.0), keras.optimizers.SGD(1.0)
    optimizer.apply_gradients([(tf.constant(0.0), weight)])
    optimizer = hvd.DistributedOptimizer(optimizer, op=hvd.Sum)
    optimizer.apply_gradients([(tf.constant(rank + 1.0), weight)])
    assert (weight.numpy(), optimizer.iterations.numpy()) == (-size * (size + 1) / 2, 2)


@pytest.mark.skipif(IS_KERAS_3, reason="Keras 3 has no such methods")
@pytest.mark.parametrize("is_legacy", [False, True])
def test_keras_2_s_own_gradients_are_reduced_before_clipping(is_legacy, rank, size):
    kinds = keras.optimizers.legacy if is_legacy else keras.optimizers
    weight, optimizer = tf.Variable(0.0), hvd.DistributedOptimizer(kinds.SGD(1.0), op=hvd.Sum)
    compute = optimizer._compute_gradients if is_legacy else optimizer.compute_gradients
    [(gradient, _)] = compute(lambda: weight * (rank + 1), [weight])
    assert gradient == size * (size + 1) / 2
    optimizer.apply_gradients([(tf.minimum(gradient, 4.0), weight)])
    optimizer.minimize(lambda: weight * 1.0, [weight])
    assert weight.numpy() == -4 - size


@pytest.mark.skipif(IS_KERAS_3, reason="Keras 3 has no such methods")
@pytest.mark.parametrize("is_legacy", [False, True])
def test_a_loss_scale_optimizer_that_is_wrapped_twice_reduces_once(is_legacy, size):
    inner = (keras.optimizers.legacy if is_legacy else keras.optimizers).SGD(1.0)
    outer = keras.mixed_precision.LossScaleOptimizer(hvd.DistributedOptimizer(inner, op=hvd.Sum))
    outer, weight = hvd.DistributedOptimizer(outer, op=hvd.Sum), tf.Variable(0.0)
    with tf.GradientTape() as tape:
        loss = weight * 1.0
    compute = outer._compute_gradients if is_legacy else outer.compute_gradients
    assert compute(loss, [weight], tape=tape)[0][0] == size


@pytest.mark.skipif(IS_KERAS_3, reason="Keras 3 has no such methods")
def test_minimize_reduces_for_an_update_that_a_library_has_replaced(rank, size):
    optimizer, weight = hvd.DistributedOptimizer(keras.optimizers.legacy.SGD(1.0)), tf.Variable(0.0)
    optimizer.apply_gradients = lambda pairs, name: optimizer._resource_apply_dense(*pairs[0])
    optimizer.minimize(lambda: weight * rank, [weight])
    assert weight.numpy() == -(size - 1) / 2


@pytest.mark.skipif(IS_KERAS_3, reason="Keras 3 takes only its own optimizers")
def test_keras_2_s_wrapper_around_a_v1_optimizer_reduces(rank, size):
    plain = tf.compat.v1.train.GradientDescentOptimizer(0.5)
    model = line(hvd.DistributedOptimizer(plain, op=hvd.Sum))
    model.train_on_batch(np.ones([1, 1]), np.float32([[rank + 1]]))
    assert weight_of(model) == size * (size + 1) / 2


def test_a_copy_knows_the_local_variables_or_is_refused(rank, size):
    own, optimizer = tf.Variable(0.0), hvd.DistributedOptimizer(keras.optimizers.SGD(1.0))
    optimizer.register_local_var(own)
    optimizer.from_config(optimizer.get_config()).apply_gradients([(tf.constant(rank * 1.0), own)])
    assert own.numpy() == pytest.approx(-rank / size)
    if IS_KERAS_3:  # Keras 2 pickles no optimizer.
        with pytest.raises(TypeError, match="with local variables cannot be pickled"):
            pickle.dumps(optimizer)
        unpickled = pickle.loads(pickle.dumps(hvd.DistributedOptimizer(keras.optimizers.SGD(1.0))))
        unpickled.apply_gradients([(tf.constant(rank * 1.0), shared := tf.Variable(0.0))])
        assert shared.numpy() == -(size - 1) / 2


def test_the_first_batch_s_broadcast_takes_tables_and_strings(rank):
    lookup = keras.layers.IntegerLookup(output_mode="one_hot")
    lookup.adapt([3, 5])
    model = keras.Sequential([keras.Input([1], dtype="int64"), lookup, keras.layers.Dense(1)])
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD()), "mse")
    model.label = tf.Variable(f"rank {rank}", trainable=False)
    callback = hvd_keras.callbacks.BroadcastGlobalVariablesCallback(0)
    model.fit(np.int64([[3]]), np.float32([[rank]]), verbose=0, callbacks=[callback])
    assert len(set(hvd.allgather_object(model.layers[1].get_weights()[0].tobytes()))) == 1
    assert IS_KERAS_3 or model.label.numpy() == b"rank 0"  # Keras 3 lists only its own variables.


def test_helpers_describe_this_installation():
    assert [util.extension_available(name) for name in ("tensorflow", "torch")] == [True, False]
    assert not util.gpu_available("tensorflow")
    assert (util.mpi_built(verbose=True), util.gloo_built(), hvd.hccl_built()) == (True, False, 0)
    with pytest.raises(ImportError, match="serves only TensorFlow"):
        util.check_extension("horovod.torch", "HOROVOD_WITH_PYTORCH", __file__, "mpi_lib")
    eagerness = hvd._cache(lambda: [tf.executing_eagerly()])
    assert eagerness() is eagerness()
    assert not tf.function(eagerness, autograph=False)()[0]


def test_a_tape_s_local_source_stays_local_in_the_optimizer(rank, size):
    own, shared = tf.Variable(0.0), tf.Variable(0.0)
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0))
    with hvd.DistributedGradientTape(tf.GradientTape(), scale_local_gradients=False) as tape:
        loss = (own + shared) * rank
    tape.register_local_source(own)
    optimizer.apply_gradients(zip(tape.gradient(loss, [own, shared]), [own, shared], strict=True))
    assert (own.numpy(), shared.numpy()) == (-rank, -(size - 1) / 2)


def test_passes_take_sparse_and_missing_gradients(rank, size):
    table, unused = tf.Variable(tf.zeros([size])), tf.Variable(0.0)
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), backward_passes_per_step=2)
    for _ in range(2):
        row = tf.IndexedSlices(tf.constant([float(size)]), tf.constant([rank]), [size])
        optimizer.apply_gradients([(row, table), (None, unused)])
    np.testing.assert_array_equal(table, [-2] * size)


def test_an_overflow_on_one_rank_makes_all_skip_the_step(rank):
    inner = hvd_keras.DistributedOptimizer(keras.optimizers.SGD(0.25))
    model = line(keras.mixed_precision.LossScaleOptimizer(inner))
    targets = np.float32([[np.inf if rank == 1 else 1], [1]])
    model.fit(np.ones([2, 1], "float32"), targets, batch_size=1, shuffle=False, verbose=0)
    assert weight_of(model) == 0.5


@pytest.mark.parametrize("wraps", ["tape", "optimizer", "both"])
def test_traced_steps_go_on_after_a_rank_has_joined(wraps, rank, size):
    weight, optimizer = tf.Variable(0.0), keras.optimizers.SGD(1.0)
    optimizer = optimizer if wraps == "tape" else hvd.DistributedOptimizer(optimizer)

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = weight * size
        tape = tape if wraps == "optimizer" else hvd.DistributedGradientTape(tape)
        optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])

    for _ in range(rank + 1):
        step()
    hvd.join()
    assert weight.numpy() == -sum(size - done for done in range(size))


def test_a_loaded_model_keeps_its_optimizer_s_state(rank, size, tmp_path):
    x, y = np.ones([1, 1], "float32"), np.float32([[rank]])
    model = line(hvd_keras.DistributedOptimizer(keras.optimizers.Adam(0.1)))
    model.fit(x, y, epochs=2, verbose=0)
    model.save(path := str(tmp_path / "model.keras"))
    loaded = hvd_keras.load_model(path)
    for each in (model, loaded):
        each.fit(x, y, epochs=2, verbose=0)
    assert hvd.allgather_object(weight_of(loaded)) == [weight_of(model)] * size
    assert type(keras.models.load_model(path).optimizer) is keras.optimizers.Adam


def test_batch_normalisation_is_exact_for_unequal_batches_and_can_be_loaded(rank, size, tmp_path):
    model = keras.Sequential([keras.Input([1]), hvd.SyncBatchNormalization(momentum=0.0)])
    model.save(path := str(tmp_path / "model.keras"))
    model = hvd_keras.load_model(path)
    model(tf.fill([rank + 1, 1], float(rank)), training=True)
    samples = np.repeat(np.arange(size), np.arange(size) + 1)
    np.testing.assert_allclose(model.get_weights()[2:], [[samples.mean()], [samples.var()]], 1e-5)


def test_momentum_that_is_a_plain_number_is_corrected_too():
    model = line(keras.optimizers.SGD(0.1, momentum=0.5))
    halving = hvd_keras.callbacks.LearningRateScheduleCallback(0.1, 0.5)
    model.fit(*np.ones([2, 1, 1], "float32"), epochs=2, verbose=0, callbacks=[halving])
    first = 0.1 * 2
    assert weight_of(model) == pytest.approx(first + first * 0.5 / 2 + 0.05 * 2 * (1 - first))


@pytest.mark.parametrize(
    ("rate", "callback", "message"),
    [
        (
            keras.optimizers.schedules.CosineDecay(0.1, 9),
            lambda: hvd_keras.callbacks.LearningRateWarmupCallback(0.1),
            "a schedule computes",
        ),
        (0.1, lambda: hvd_keras.callbacks.LearningRateWarmupCallback(0.1), "steps_per_epoch"),
        (0.1, hvd_keras.callbacks.BestModelCheckpoint, "Set its filepath"),
    ],
)
def test_callbacks_that_cannot_work_say_why(rate, callback, message):
    of_unknown_length = tf.data.Dataset.from_tensors(([[1.0]], [[1.0]])).filter(lambda x, y: True)
    with pytest.raises(ValueError, match=message):
        line(keras.optimizers.SGD(rate)).fit(of_unknown_length, verbose=0, callbacks=[callback()])


def test_metrics_with_other_keys_are_not_averaged_together(rank):
    with pytest.raises(tf.errors.FailedPreconditionError, match="recall"):
        hvd_keras.callbacks.MetricAverageCallback().on_epoch_end(
            0, {"loss" if rank else "recall": 1}
        )


@pytest.mark.parametrize("passes", [1, 2])
def test_a_session_with_local_unused_and_reordered_variables(passes, rank, size):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        first, second, own, unused = variables = [
            v1.get_variable(n, initializer=0.0) for n in "abcd"
        ]
        optimizer = v1.train.GradientDescentOptimizer(1 / passes)
        optimizer = hvd.DistributedOptimizer(optimizer, backward_passes_per_step=passes)
        optimizer.register_local_var(own)
        loss = (first + 10 * second + size * own) * rank
        train = optimizer.minimize(loss, var_list=variables[::-1] if rank else variables)
        session.run([v1.global_variables_initializer(), v1.local_variables_initializer()])
        for _ in range(passes):
            session.run(train)
        mean = (size - 1) / 2
        assert session.run([first, second, own, unused]) == pytest.approx(
            [-mean, -10 * mean, -rank, 0]
        )


def test_each_compute_gradients_has_its_own_window():
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        first, second = (v1.get_variable(name, initializer=0.0) for name in "ab")
        plain = v1.train.MomentumOptimizer(1.0, 0.5)
        optimizer = hvd.DistributedOptimizer(plain, backward_passes_per_step=2)
        pairs = [optimizer.compute_gradients(2 * each, [each]) for each in (first, second)]
        steps = [optimizer.apply_gradients([(g / 2, v) for g, v in each]) for each in pairs]
        with pytest.raises(ValueError, match="Get the gradients from this optimizer"):
            optimizer.apply_gradients([(tf.constant(1.0), first)])
        session.run([v1.global_variables_initializer(), v1.local_variables_initializer()])
        seen = []
        for which in (1, 0, 0, 1):
            session.run(steps[which])
            seen.append(session.run([first, second]))
        assert seen == [[0, 0], [0, 0], [-2, 0], [-2, -2]]
