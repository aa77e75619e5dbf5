"""Sessions, through tf.compat.v1."""

import itertools
import tempfile

import horovod.tensorflow as hvd
import numpy as np
import tensorflow.compat.v1 as tf

tf.disable_v2_behavior()
hvd.init()
rank, size = hvd.rank(), hvd.size()
CONFIG = tf.ConfigProto(inter_op_parallelism_threads=1, intra_op_parallelism_threads=1)
DTYPES = (tf.uint8, tf.int8, tf.int32, tf.int64, tf.float16, tf.float32, tf.float64)
TARGET = np.float32([[1.0], [-2.0]])


def values_of(rank, case, dimensions):
    return np.random.default_rng([rank, case]).integers(0, 20, [5] * dimensions)


def assert_same_everywhere(arrays):
    own = [np.asarray(each).tobytes() for each in arrays]
    assert hvd.allgather_object(own) == [own] * size


def hundreds_of_collectives_in_any_order_and_subset():
    sums, expected = [], []
    for case, (dtype, dimensions, _) in enumerate(itertools.product(DTYPES, (1, 2, 3), range(12))):
        tensor = tf.constant(values_of(rank, case, dimensions), dtype)
        sums.append(hvd.allreduce(tensor, average=False))
        expected.append(sum(values_of(each, case, dimensions) for each in range(size)))
    wrong = hvd.allreduce(tf.ones([rank + 1]))

    with tf.Session(config=CONFIG) as session:
        for stride in (1, 7, 100):
            cases = np.random.default_rng(rank).permutation(range(0, len(sums), stride))
            for case, result in zip(cases, session.run([sums[c] for c in cases]), strict=True):
                assert result.dtype == sums[case].dtype.as_numpy_dtype
                np.testing.assert_array_equal(result, expected[case])
            with np.testing.assert_raises(tf.errors.FailedPreconditionError):
                session.run(wrong)


def regression(features):
    weights = tf.get_variable("weights", initializer=np.float32([[rank], [rank]]))
    loss = tf.reduce_mean(tf.square(features @ weights - features @ TARGET))
    optimizer = hvd.DistributedOptimizer(tf.train.MomentumOptimizer(0.1, 0.5))
    return weights, loss, optimizer.minimize(loss, tf.train.get_or_create_global_step())


def own_features():
    """Each rank sees one feature only, so none could find the target by itself."""
    return np.eye(2, dtype="float32")[[rank % 2]] * 2


def monitored_session(folder):
    weights, _, train = regression(tf.constant(own_features()))
    hooks = [hvd.BroadcastGlobalVariablesHook(0), tf.train.StopAtStepHook(last_step=40)]
    with tf.train.MonitoredTrainingSession(
        checkpoint_dir=folder if rank == 0 else None, hooks=hooks, config=CONFIG
    ) as session:
        while not session.should_stop():
            session.run(train)
        found = session._tf_sess().run(weights)
    np.testing.assert_allclose(found, TARGET, atol=1e-3)
    assert_same_everywhere([found])


def estimator(folder):
    def model_fn(features, labels, mode):
        _, loss, train = regression(features)
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train)

    config = tf.estimator.RunConfig(session_config=CONFIG)
    model = tf.estimator.Estimator(model_fn, folder, config)
    hook = hvd.BroadcastGlobalVariablesHook(0)
    for _ in range(2):
        model.train(lambda: (tf.constant(own_features()), None), steps=20, hooks=[hook])
    found = model.get_variable_value("weights")
    np.testing.assert_allclose(found, TARGET, atol=1e-3)
    assert_same_everywhere([found])


def keras_2_in_a_session():
    import horovod.tensorflow.keras as hvd_keras

    model = tf.keras.Sequential([tf.keras.layers.Dense(1, use_bias=False, input_shape=[2])])
    model.set_weights([np.float32([[rank], [rank]])])
    for passes in (1, 2):
        optimizer = tf.keras.optimizers.legacy.SGD(0.1 / passes, momentum=0.5)
        model.compile(hvd.DistributedOptimizer(optimizer, backward_passes_per_step=passes), "mse")
        callbacks = [
            hvd_keras.callbacks.BroadcastGlobalVariablesCallback(0),
            hvd_keras.callbacks.MetricAverageCallback(),
            hvd_keras.callbacks.LearningRateWarmupCallback(0.1 / passes, warmup_epochs=1),
        ]
        x = np.repeat(own_features(), 20 * passes, 0)
        history = model.fit(x, x @ TARGET * passes, 1, epochs=2, verbose=0, callbacks=callbacks)
        np.testing.assert_allclose(model.get_weights()[0], TARGET * passes, atol=1e-3)
        assert_same_everywhere([*model.get_weights(), history.history["loss"]])
    assert hvd_keras.allreduce(2.0 * rank) == size - 1


with tf.Graph().as_default():
    hundreds_of_collectives_in_any_order_and_subset()
with tf.Graph().as_default(), tempfile.TemporaryDirectory() as scratch:
    monitored_session(scratch)
print("sessions passed")
if tf.__version__.startswith("2.15."):  # later releases have no Estimator, and Keras 3 no sessions
    with tempfile.TemporaryDirectory() as scratch:
        estimator(scratch)
    keras_2_in_a_session()
    print("Estimator and Keras passed")
