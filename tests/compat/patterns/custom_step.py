"""A traced training step that broadcasts after its first batch, checked against NumPy."""

import horovod.tensorflow as hvd
import numpy as np
import tensorflow as tf

hvd.init()
RATE, MOMENTUM, STEPS = 0.1, 0.5, 4


def start_of(rank):
    return np.random.default_rng(rank).normal(size=[3, 1]).astype("float32")


def batch_of(rank, step):
    table = np.random.default_rng([rank, step]).normal(size=[4, 4]).astype("float32")
    return table[:, :3], table[:, 3:]


def expected():
    weights, velocity = [start_of(rank) for rank in range(hvd.size())], 0
    for step in range(STEPS):
        batches = [batch_of(rank, step) for rank in range(hvd.size())]
        slopes = [x.T @ (x @ w - y) / 2 for w, (x, y) in zip(weights, batches, strict=True)]
        velocity = MOMENTUM * velocity - RATE * np.mean(slopes, 0)
        weights = [weights[0] + velocity] * hvd.size()
    return weights[0]


def train(as_flag, jit_compile):
    model = tf.keras.Sequential([tf.keras.Input([3]), tf.keras.layers.Dense(1, use_bias=False)])
    model.set_weights([start_of(hvd.rank())])
    optimizer = tf.keras.optimizers.SGD(RATE, MOMENTUM)

    @tf.function(jit_compile=jit_compile)
    def training_step(x, y, first_batch):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x, training=True) - y))
        tape = hvd.DistributedGradientTape(tape)
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
        if first_batch:
            hvd.broadcast_variables(model.variables, root_rank=0)
            hvd.broadcast_variables(optimizer.variables, root_rank=0)
        return loss

    for step in range(STEPS):
        training_step(*batch_of(hvd.rank(), step), as_flag(step == 0))
    np.testing.assert_allclose(model.get_weights()[0], expected(), atol=1e-5)
    state = [each.numpy().tobytes() for each in (*model.variables, *optimizer.variables)]
    assert hvd.allgather_object(state) == [state] * hvd.size()


train(bool, jit_compile=False)
train(tf.constant, jit_compile=False)
train(bool, jit_compile=True)
print("trained alike")
