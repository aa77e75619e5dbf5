"""A distributed optimizer that is copied, wrapped or changed by a library reduces, or raises."""

import copy
import json
import pickle

import numpy as np
import pytest
import tensorflow as tf
from support.models import IS_KERAS_3, keras

from collectives import new_group
from collectives.training import (
    DistributedGradientTape,
    DistributedOptimizer,
    alone,
    gather_optimizer_state,
    reduce_gradients,
)

SGD, LossScale = keras.optimizers.SGD, keras.mixed_precision.LossScaleOptimizer
FAMILIES = {"current": SGD} | ({} if IS_KERAS_3 else {"legacy": keras.optimizers.legacy.SGD})
COPYABLE = FAMILIES.get("legacy", SGD)
every_family = pytest.mark.parametrize("sgd", FAMILIES.values(), ids=FAMILIES)
keras_2 = pytest.mark.skipif(IS_KERAS_3, reason="Keras 3 has no such arguments or classes")


@pytest.fixture
def total(size):
    return size * (size + 1) / 2


def moved(optimizer, gradient, *args, **kwargs):
    """How far one update moves a new variable."""
    weight = tf.Variable(0.0)
    optimizer.apply_gradients([(tf.constant(gradient, tf.float32), weight)], *args, **kwargs)
    return -weight.numpy()


def as_text(config):
    return json.loads(json.dumps(config, default=float))


def through_serialize(optimizer):
    is_legacy = {} if IS_KERAS_3 else {"use_legacy_optimizer": type(optimizer) is not SGD}
    return keras.optimizers.deserialize(keras.optimizers.serialize(optimizer), **is_legacy)


COPIES = {
    "from_config": lambda each: each.from_config(as_text(each.get_config())),
    "class": lambda each: type(each).from_config(copy.deepcopy(each.get_config())),
    "renamed": lambda each: type(each).from_config(each.get_config() | {"name": "other"}),
    "keywords": lambda each: type(each)(**each.get_config()),
    "serialize": through_serialize,
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda each: pickle.loads(pickle.dumps(each)),
}


@every_family
@pytest.mark.parametrize("duplicate", COPIES.values(), ids=COPIES)
def test_a_copy_of_a_copy_reduces_with_the_same_options(duplicate, sgd, rank, total):
    original = DistributedOptimizer(sgd(1.0), op="sum")
    try:
        duplicate(sgd(1.0))
    except Exception as refusal:  # Keras 2 pickles no optimizer, and deep-copies only legacy ones.
        assert not IS_KERAS_3
        with pytest.raises(type(refusal)):
            duplicate(original)
        return
    second = duplicate(duplicate(original))
    assert type(second) is sgd
    assert moved(second, rank + 1) == total
    shares_state = duplicate is copy.copy and not IS_KERAS_3
    assert shares_state or original.iterations.numpy() == 0


@every_family
def test_a_copy_reduces_if_its_class_drops_the_name(sgd, rank, total):
    class Nameless(sgd):
        def __init__(self, rate):
            super().__init__(rate)

        def get_config(self):
            return {"rate": 1.0}

    config = DistributedOptimizer(Nameless(1.0), op="sum").get_config()
    assert moved(Nameless.from_config(config), rank + 1) == total
    assert moved(Nameless.from_config({"rate": 1.0}), rank) == rank


@pytest.mark.skipif(not IS_KERAS_3, reason="Keras 2's configs hold NumPy's numbers")
@pytest.mark.parametrize("name", ["dump", "safe_dump"])
def test_a_config_is_written_to_yaml_as_a_plain_one_is(name):
    dump = getattr(pytest.importorskip("yaml"), name)
    optimizer = SGD(1.0)
    expected = dump(optimizer.get_config())
    assert dump(DistributedOptimizer(optimizer).get_config()) == expected


def test_a_copy_is_extended_and_has_its_own_window():
    extended, weight = [], tf.Variable(0.0)
    original = DistributedOptimizer(COPYABLE(1.0), accumulate=2, extend=extended.append)
    duplicate = copy.deepcopy(original)
    for optimizer in (original, duplicate):
        optimizer.apply_gradients([(tf.constant(1.0), weight)])
    assert (weight.numpy(), extended) == (0, [original, duplicate])
    with pytest.raises(TypeError, match="extend=1 is not valid"):
        DistributedOptimizer(SGD(), extend=1)


def test_a_config_that_has_been_stored_is_a_plain_optimizer_s(rank):
    config = DistributedOptimizer(SGD(1.0)).get_config()
    stored = pickle.dumps(config)
    assert b"collectives" not in stored
    for each in (pickle.loads(stored), as_text(config)):
        assert moved(SGD.from_config(each), rank) == rank


def test_a_group_is_copied_but_not_pickled(rank, size):
    groups = [new_group([each]) for each in range(size)]
    optimizer = DistributedOptimizer(COPYABLE(1.0), group=groups[rank])
    assert moved(copy.deepcopy(optimizer), rank) == rank
    if IS_KERAS_3:
        with pytest.raises(TypeError, match=r"distributed over Group.* cannot be pickled"):
            pickle.dumps(optimizer)


@pytest.mark.skipif(not IS_KERAS_3, reason="Keras 2 cannot copy those that can be sharded")
def test_a_copy_of_a_sharded_optimizer_has_its_whole_state(size):
    weight = tf.Variable(tf.zeros([2 * size]))
    optimizer = DistributedOptimizer(SGD(1.0, momentum=0.5), shard_optimizer=True)
    optimizer.apply_gradients([(tf.range(2.0 * size), weight)])
    gather_optimizer_state(optimizer)
    plain = SGD(1.0, momentum=0.5)
    plain.apply_gradients([(tf.range(2.0 * size), tf.Variable(tf.zeros([2 * size])))])
    found, expected = copy.deepcopy(optimizer), copy.deepcopy(plain)
    gather_optimizer_state(found)
    for pair in zip(found.variables, expected.variables, strict=True):
        np.testing.assert_array_equal(*(each.numpy() for each in pair))


@pytest.mark.parametrize("is_outside", [False, True])
def test_a_copy_of_a_loss_scale_optimizer_reduces(is_outside, rank, total):
    inner = SGD(1.0) if is_outside else DistributedOptimizer(SGD(1.0), op="sum")
    optimizer = LossScale(inner, initial_scale=1.0)
    optimizer = DistributedOptimizer(optimizer, op="sum") if is_outside else optimizer
    assert moved(type(optimizer).from_config(optimizer.get_config()), rank + 1) == total


@pytest.mark.parametrize(
    "copier", [copy.copy, copy.deepcopy, *[keras.models.clone_model] * IS_KERAS_3]
)
def test_a_copy_of_a_model_trains_with_the_others(copier, rank, total):
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input([1]), dense])
    model.compile(DistributedOptimizer(SGD(0.5), op="sum"), "mse")
    duplicate = copier(model)
    duplicate.train_on_batch(np.ones([1, 1]), np.float32([[rank + 1]]))
    assert (duplicate.get_weights()[0].item(), dense.get_weights()[0].item()) == (total, 0)


def wrapper_around(*inner):
    """As the moving averages of libraries, it calls only the rule of the first inner optimizer."""
    is_legacy = type(inner[0]) is not SGD

    class Wrapper(keras.optimizers.legacy.Optimizer if is_legacy else keras.optimizers.Optimizer):
        def __init__(self):
            super().__init__(name="wrapper", **({"learning_rate": 1.0} if IS_KERAS_3 else {}))
            self._learning_rate = inner[0].learning_rate
            vars(self).update({f"_inner_{index}": each for index, each in enumerate(inner)})

        def build(self, variables):
            super().build(variables)
            inner[0].build(variables)

        def update_step(self, *args):
            inner[0].update_step(*args)

        def _resource_apply_dense(self, grad, var):
            return inner[0]._resource_apply_dense(grad, var)

    return Wrapper()


@every_family
@pytest.mark.parametrize("scales_loss", [False, True])
def test_a_wrapper_reduces_for_the_optimizer_inside(scales_loss, sgd, rank, total):
    optimizer = wrapper_around(DistributedOptimizer(sgd(1.0), op="sum"))
    optimizer = LossScale(optimizer, initial_scale=1.0) if scales_loss else optimizer
    assert moved(optimizer, rank + 1) == total


@every_family
def test_a_wrapper_around_several_raises_unless_a_tape_reduces(sgd, rank, size):
    optimizer, weight = wrapper_around(DistributedOptimizer(sgd(1.0)), sgd(1.0)), tf.Variable(0.0)
    with pytest.raises(RuntimeError, match="The ranks would train apart"):
        optimizer.apply_gradients([(tf.constant(1.0), weight)])
    assert weight.numpy() == 0
    with DistributedGradientTape(tf.GradientTape()) as tape:
        loss = weight * rank
    optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])
    assert weight.numpy() == -(size - 1) / 2


def test_a_wrapper_around_a_sharded_optimizer_raises():
    with pytest.raises(RuntimeError, match="Wrapper wraps an optimizer with shard_optimizer"):
        moved(wrapper_around(DistributedOptimizer(SGD(1.0), shard_optimizer=True)), 1)


def replace_update(optimizer, update):
    """`update` takes pairs of gradients and variables."""
    if IS_KERAS_3:
        optimizer.apply = lambda *lists: update(list(zip(*lists, strict=True)))
    else:
        optimizer.apply_gradients = update
    return optimizer


@every_family
def test_a_library_s_call_of_the_base_class_reduces(sgd, rank, total):
    optimizer = DistributedOptimizer(sgd(1.0), op="sum")
    name = "apply" if IS_KERAS_3 else "apply_gradients"
    method = [vars(cls)[name] for cls in sgd.__mro__ if name in vars(cls)][-1]
    setattr(optimizer, name, method.__get__(optimizer))
    assert moved(optimizer, rank + 1) == total


@every_family
def test_a_library_s_own_update_raises_until_it_is_distributed(sgd, rank, total):
    optimizer = DistributedOptimizer(sgd(1.0), op="sum")

    def doubled(pairs):
        [(gradient, weight)] = pairs
        if sgd is not SGD:
            return optimizer._resource_apply_dense(2 * gradient, weight)
        optimizer.built = optimizer._built = False
        optimizer.build([weight])
        return optimizer.update_step(2 * gradient, weight, *([1.0] if IS_KERAS_3 else []))

    with pytest.raises(RuntimeError, match="Call DistributedOptimizer last"):
        moved(replace_update(optimizer, doubled), 1)
    optimizer = replace_update(sgd(1.0), doubled)
    assert moved(DistributedOptimizer(optimizer, op="sum"), rank + 1) == 2 * total
    optimizer = replace_update(DistributedOptimizer(sgd(1.0)), doubled)
    with alone():
        assert moved(optimizer, rank) == 2 * rank


@keras_2
@every_family
@pytest.mark.parametrize("is_true", [True, False])
def test_gradients_that_are_said_to_be_reduced_are_checked(is_true, sgd, rank, total):
    gradient = total if is_true else rank + 1
    ways = [((), {"experimental_aggregate_gradients": False}), ((None, sgd is SGD), {})]
    for args, kwargs in ways:
        assert moved(DistributedOptimizer(sgd(1.0), op="sum"), gradient, *args, **kwargs) == total


def test_gradients_can_be_reduced_unless_a_tape_has(rank, size, total):
    taped, other = tf.Variable(0.0), tf.Variable(0.0)
    with DistributedGradientTape(tf.GradientTape(), op="sum") as tape:
        loss = taped * (rank + 1)
    gradients = [tape.gradient(loss, taped) / 2, tf.constant(1.0)]
    for _ in range(2):
        assert reduce_gradients(gradients, [taped, other], op="sum", once=True) == [total / 2, size]


@every_family
@pytest.mark.parametrize("mode", [lambda step: step, tf.function], ids=["eager", "graph"])
def test_an_overflow_spoils_only_its_own_window(mode, sgd, rank, size):
    inner = DistributedOptimizer(sgd(1.0), accumulate=2, count_passes=True)
    optimizer, weight = LossScale(inner, initial_scale=8.0), tf.Variable(0.0)

    @mode
    def step(gradient):
        scaled = optimizer.scale_loss(gradient) if IS_KERAS_3 else gradient
        optimizer.apply_gradients([(scaled, weight)])

    seen = []
    for spoilt in ([np.inf, 1], [1, 1], [1, np.nan], [1, 1]):
        for gradient in spoilt if rank == size - 1 else [1, 1]:
            step(tf.constant(gradient, tf.float32))
        seen.append(weight.numpy())
    assert seen == [0, -1, -1, -2]
    assert (optimizer.dynamic_scale if IS_KERAS_3 else optimizer.loss_scale).numpy() == 2
