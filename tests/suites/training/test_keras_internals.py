"""Each private name of Keras that training uses exists, and means what we take it to mean."""

import inspect

import h5py
import numpy as np
import pytest
import tensorflow as tf
from support.models import IS_KERAS_3, keras

from collectives.training.keras import internals, versions
from devices.internal import logger

pytestmark = pytest.mark.internals

FAMILIES = {"current": keras.optimizers} | (
    {} if IS_KERAS_3 else {"legacy": keras.optimizers.legacy}
)
every_family = pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)


@pytest.fixture
def model():
    return keras.Sequential([keras.Input([2]), keras.Sequential([keras.layers.Dense(1, name="d")])])


def test_variables(model):
    kernel = model.weights[0]
    assert isinstance(internals.tf_variable(kernel), tf.Variable)
    assert "d/kernel" in internals.variable_name(kernel)
    assert not internals.is_seed_state(kernel)


@pytest.mark.skipif(IS_KERAS_3, reason="Keras 3 does not list tables among the variables")
def test_tables(model):
    lookup = keras.layers.IntegerLookup(name="ids")
    lookup.adapt([7])
    [table] = filter(internals.is_table, [*model.weights, *lookup.weights])
    assert internals.table_contents(table) == [[7]]
    assert internals.variable_name(table) == "the table of ids"


@every_family
def test_every_update_ends_in_a_rule_for_one_variable(family, model):
    optimizer, kernel, seen = family.SGD(), model.weights[0], []
    for name in internals.update_rules(optimizer):
        internals.override_method(
            optimizer, name, lambda _: lambda self, *args, **kwargs: seen.append(args[1])
        )
    for gradient in (tf.ones([2, 1]), tf.IndexedSlices(tf.ones([1, 1]), tf.constant([0]), [2, 1])):
        optimizer.apply_gradients([(gradient, kernel)])
    assert [internals.tf_variable(each) is internals.tf_variable(kernel) for each in seen] == [1, 1]


def test_seed_state_is_recognised_by_its_name():
    assert internals.is_seed_state(tf.random.Generator.from_seed(0).state)
    if IS_KERAS_3:  # Keras 2 uses TensorFlow's generator.
        [state] = keras.layers.Dropout(0.5, seed=1).variables
        assert internals.is_seed_state(state)


@every_family
@pytest.mark.parametrize("scales_loss", [False, True])
def test_optimizer_state(family, scales_loss, model):
    inner, variables = family.SGD(0.5, momentum=0.9), model.trainable_variables
    optimizer = keras.mixed_precision.LossScaleOptimizer(inner) if scales_loss else inner
    assert internals.is_optimizer(optimizer)
    assert internals.innermost(optimizer) is inner
    assert not internals.is_built(optimizer)
    internals.build(optimizer, variables)
    assert internals.is_built(optimizer)
    assert isinstance(internals.step_counter(optimizer), tf.Variable)
    assert internals.learning_rate_variable(optimizer).numpy() == 0.5
    state = internals.optimizer_state(optimizer, variables)
    assert (2, 1) in [tuple(each.shape) for each in state]
    assert any(np.array_equal(each.numpy(), 2**15) for each in state) == scales_loss
    if IS_KERAS_3:
        assert len(optimizer._trainable_variables) == len(variables)
    if scales_loss:
        assert type(optimizer) in internals.loss_scale_classes(versions.keras_of(optimizer))


@every_family
def test_an_optimizer_tells_which_variables_it_has_slots_for(family, model):
    optimizer, (kernel, bias) = family.Adam(), model.trainable_variables
    assert internals.built_for(optimizer, [kernel, bias]) == []
    internals.build(optimizer, [bias, kernel])
    assert internals.built_for(optimizer, [kernel, bias]) == [1, 0]
    assert internals.built_for(optimizer, [kernel]) == [None, 0]


@every_family
def test_a_schedule_has_no_rate_variable(family):
    schedule = keras.optimizers.schedules.ExponentialDecay(0.5, 10, 0.5)
    assert internals.learning_rate_variable(family.SGD(schedule)) is None


def test_the_statistics_of_batch_normalisation_can_be_intercepted():
    calls = []

    def moments(layer, inputs, axes, keep_dims, mask):
        calls.append(list(axes))
        return tf.nn.moments(inputs, axes, keepdims=keep_dims)

    layer = keras.layers.BatchNormalization(synchronized=True)
    name, method = internals.intercepted_moments(versions.keras_of(layer), bool, moments)
    internals.set_untracked(layer, name, method.__get__(layer))
    layer(tf.ones([3, 2]), training=True)
    assert calls == [[0]]


def test_models(model):
    assert not internals.is_compiled(model)
    model.compile("sgd", "mse", steps_per_execution=3)
    assert internals.is_compiled(model)
    assert model.loss == "mse"
    internals.check_backend(model)
    assert int(internals.steps_per_execution(model)) == 3
    assert "d" in [layer.name for layer in internals.all_layers(model)]
    for is_training in (True, False):
        internals.count_step(model, is_training)
    internals.map_resumed_epoch(model, lambda epoch: epoch)


def test_kerass_loops_use_the_hooks_and_flags(model):
    fit, evaluate = map(inspect.getsource, (keras.Model.fit, keras.Model.evaluate))
    for name in ("make_train_function", "train_function", "stop_training"):
        assert f"self.{name}" in fit
    assert hasattr(keras.Model, "make_test_function")
    assert ("self.stop_evaluating" in evaluate) == IS_KERAS_3
    assert f"self.{internals.metrics_hook(model)}(" in fit
    assert f"self.{internals.metrics_hook(model)}(" in evaluate
    assert f"self.{internals.resume_hook(model) or '_initial_epoch'}" in fit


def test_what_callbacks_keep_in_private():
    names = "ModelCheckpoint", "TensorBoard", "SwapEMAWeights"
    classes = [getattr(keras.callbacks, each) for each in names if hasattr(keras.callbacks, each)]
    source = "".join(map(inspect.getsource, classes))
    missing = {name for name in internals.PRIVATE_CALLBACK_STATE if f"self.{name}" not in source}
    assert missing == (set() if IS_KERAS_3 else {"_ema_weights_in_model"})


def test_a_callback_keeps_its_best_value_once_its_direction_is_settled(model):
    model.compile("sgd", "mse")
    callback = keras.callbacks.EarlyStopping("loss")
    callback.set_model(model)
    internals.settle_direction(callback)
    callback.best = 1.0
    callback.on_epoch_end(1, {"loss": 2.0})
    assert (callback.best, callback.wait) == (1.0, 1)


def test_the_recorded_weights_file_has_the_datasets_of_kerass_own(model, tmp_path):
    model.compile("adam", "mse")
    internals.build(model.optimizer, model.trainable_variables)
    model.save_weights(str(tmp_path / "own.weights.h5"))
    with h5py.File(tmp_path / "own.weights.h5") as file:
        file.visit((paths := []).append)
        expected = {path for path in paths if isinstance(file[path], h5py.Dataset)}
    groups = internals.record_weights_file(model)
    assert {f"{group}/{key}" for group in groups for key in groups[group]} == expected
    assert len(expected) >= 7


@pytest.mark.skipif(IS_KERAS_3, reason="only Keras 2 runs in a Session")
def test_kerass_session_can_be_told_of_a_variable():
    optimizer = keras.optimizers.legacy.SGD()
    with tf.Graph().as_default():
        internals.initialize_with_keras_session(optimizer, tf.Variable(0))


@pytest.mark.parametrize("is_newer", [False, True])
def test_a_newer_keras_gets_one_warning_from_rank_0(is_newer, rank, monkeypatch):
    major, minor = versions.NEWEST_TESTED["keras"]
    package = type(inspect)("keras")
    package.__version__ = f"{major}.{minor + is_newer}.1.dev0"
    warnings = []
    monkeypatch.setattr(logger, "warning", warnings.append)
    for _ in range(2):
        versions.warn_if_untested(package)
    assert len(warnings) == (is_newer and rank == 0)
    assert all(f"is newer than {major}.{minor}" in text for text in warnings)


def test_the_state_of_layers():
    layers = keras.layers
    normalization, lookup = layers.Normalization(), layers.TextVectorization(output_mode="tf_idf")
    normalization.adapt(np.float32([[1], [3]]))
    lookup.adapt(["a b", "a"])
    pairs = [
        (normalization, layers.Normalization(mean=0.0, variance=1.0), np.float32([[5]])),
        (lookup, layers.TextVectorization(output_mode="tf_idf"), tf.constant(["b a a"])),
        (layers.Discretization([0.5]), layers.Discretization([9.0]), np.float32([[5]])),
    ]
    pairs[0][1].build((None, 1))
    for source, target, x in pairs:
        assert internals.has_derived_state(source)
        internals.set_derived_state(target, internals.derived_state(source))
        np.testing.assert_allclose(target(x), source(x))
    statistics = layers.BatchNormalization()
    statistics.build((None, 3))
    assert len(internals.direct_weights(statistics)) == 2
    assert internals.declared_aggregation(layers.Layer().add_weight(shape=(), name="w")) == "none"


def test_losses_and_metrics(model):
    loss, metric = keras.losses.Huber(2.0), keras.metrics.TopKCategoricalAccuracy(3)
    assert internals.function_of(loss).keywords == {"delta": 2.0}
    assert internals.function_of(metric).keywords == {"k": 3}
    assert internals.keras_class_defining(keras.metrics.Mean(), "update_state") == "Mean"
    assert internals.keras_class_defining(keras.metrics.Sum(), "update_state") not in ("Mean", None)
    masked = keras.layers.Masking()(tf.constant([[[0.0], [1.0]]]))
    assert internals.mask_of(masked).numpy().tolist() == [[False, True]]
    probabilities = keras.activations.softmax(tf.ones([1, 2]))
    assert internals.map_with_mask(tf.negative, probabilities)._keras_logits[0, 0] == -1

    model.compile("sgd", "mse", metrics=["mae"])
    model.test_on_batch(np.ones((1, 2)), np.ones((1, 1)))
    assert callable(internals.losses_container(versions.keras_of(model)))
    assert any(map(internals.holds_other_metrics, model.metrics)) == IS_KERAS_3
    assert internals.weighs_by_first_input(model, model.metrics[0]) == IS_KERAS_3
