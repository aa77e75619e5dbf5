"""`op="adasum"` in training, against a tree in NumPy over the ranks' own gradients."""

import numpy as np
import pytest
import tensorflow as tf
from support.answers import adasum, related_values
from support.models import (
    assert_identical_on_all_ranks,
    compiled,
    keras,
    layers,
    network,
    samples,
    uneven_batches,
    values,
)

from collectives import allgather_object, allreduce, join
from collectives.training import (
    DistributedGradientTape,
    DistributedOptimizer,
    check_equivalence,
    distribute,
)

SGD = keras.optimizers.SGD
ADASUM = {"op": "adasum"}


def weights_of(*shapes):
    layer = layers.Layer()
    return [layer.add_weight(shape=shape, initializer="zeros") for shape in shapes]


def assert_moved_by(weights, gradients_by_rank):
    assert_identical_on_all_ranks(values(weights))
    for weight, gradients in zip(values(weights), gradients_by_rank, strict=True):
        np.testing.assert_allclose(-weight, adasum(gradients), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("wrapped", "mode"),
    [
        ("tape", tf.function),
        ("both", lambda function: function),
        ("optimizer", tf.function(jit_compile=True)),
    ],
    ids=["tape", "both", "optimizer"],
)
def test_dense_and_sparse_gradients_are_combined_once(wrapped, mode, rank, size):
    dense, rows = (related_values(seed, size, (2, 3), "float32") for seed in (0, 1))
    weights, optimizer = weights_of((2, 3), (size + 1, 3)), SGD(1.0)
    if wrapped != "tape":
        DistributedOptimizer(optimizer, predivide=4, **ADASUM)

    @mode
    def step():
        with tf.GradientTape() as tape:
            looked_up = tf.gather(weights[1], [rank, rank + 1])
            loss = tf.reduce_sum(weights[0] * dense[rank] + looked_up * rows[rank])
        tape = tape if wrapped == "optimizer" else DistributedGradientTape(tape, **ADASUM)
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))

    step()
    tables = [np.pad(each, [(peer, size - 1 - peer), (0, 0)]) for peer, each in enumerate(rows)]
    assert_moved_by(weights, [dense, tables])


def test_a_window_is_combined_as_a_whole_also_for_a_sharded_optimizer(rank, size):
    first, second = (related_values(seed, size, (7,), "float32") for seed in (0, 1))
    weights = weights_of((7,))
    optimizer = DistributedOptimizer(SGD(1.0, 0.9), accumulate=2, shard_optimizer=True, **ADASUM)
    for gradients in (first, second):
        optimizer.apply_gradients([(tf.constant(gradients[rank]), weights[0])])
    assert_moved_by(weights, [(np.array(first) + second) / 2])


def test_a_loss_scale_changes_nothing_and_an_overflow_makes_all_skip(rank, size):
    gradients, weights = related_values(0, size, (3,), "float32"), weights_of((3,))
    scaling = keras.mixed_precision.LossScaleOptimizer(SGD(1.0), initial_scale=1024.0)
    optimizer = DistributedOptimizer(scaling, **ADASUM)
    for own in (gradients[rank], gradients[rank] * (np.inf if rank == 0 else 1)):
        if hasattr(optimizer, "scale_loss"):  # Keras 3 unscales after the exchange.
            own = own * 1024
        optimizer.apply_gradients([(tf.constant(own), weights[0])])
        assert_moved_by(weights, [gradients])


def test_a_joined_rank_and_a_missing_gradient_count_as_zeros(rank, size):
    gradients, weights = related_values(0, size, (3,), "float32"), weights_of((3,), (3,))
    optimizer, own = DistributedOptimizer(SGD(1.0), **ADASUM), tf.constant(gradients[rank])
    optimizer.apply_gradients(zip([0 * own, own if rank else None], weights, strict=True))
    if rank:
        optimizer.apply_gradients(zip([own, 0 * own], weights, strict=True))
    join()
    assert_moved_by(weights, [[0 * gradients[0], *gradients[1:]]] * 2)


@pytest.mark.once
def test_plain_fit_takes_it_and_distribute_refuses_it(rank):
    (x, y), model = samples(4, rank), network(0)
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(x) - y) ** 2)
    by_rank = allgather_object(values(tape.gradient(loss, model.trainable_variables)))
    before = model.get_weights()
    compiled(model, DistributedOptimizer(SGD(1.0), **ADASUM)).fit(x, y, verbose=0)
    for old, new, *gradients in zip(before, model.get_weights(), *by_rank, strict=True):
        np.testing.assert_allclose(old - new, adasum(gradients), atol=1e-6)

    later = distribute(compiled(network(0)))
    DistributedOptimizer(later.optimizer, **ADASUM)
    for refused in (
        lambda: distribute(model),
        lambda: distribute(compiled(network(0)), **ADASUM),
        lambda: check_equivalence(model, x, y),
        lambda: later.fit(x, y, verbose=0),
    ):
        with pytest.raises(ValueError, match="op='adasum' cannot be used with distribute"):
            refused()


@pytest.mark.exhaustive
def test_an_idle_rank_does_not_count_in_a_layers_adasum(rank, size):
    class Counting(layers.Layer):
        def build(self, shape):
            self.steps = self.add_weight(shape=(size,), initializer="zeros", trainable=False)

        def call(self, x, training=False):
            if training:
                self.steps.assign_add(allreduce(tf.one_hot(rank, size), "adasum"))
            return x

    layer, (own, _) = Counting(), uneven_batches()
    distribute(compiled(network(0, layer))).fit(own, verbose=0, shuffle=False)
    assert layer.steps.numpy().tolist() == allgather_object(len(own))
