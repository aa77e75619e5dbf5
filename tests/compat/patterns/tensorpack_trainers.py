"""tensorpack's `BytePSTrainer` and `HorovodTrainer`, against each other and against NumPy."""

import numpy as np
import tensorflow as tf
import tensorpack as tp

import devices

tf1 = tf.compat.v1
tf1.disable_eager_execution()
# tensorpack 0.11 needs both, with the real libraries too.
tf.global_variables = tf1.global_variables
tp.BytePSTrainer.BROADCAST_EVERY_EPOCH = True

RATE, STEPS, EPOCHS = 0.05, 3, 2


def batches(rank):
    rng = np.random.default_rng(rank)
    return [[rng.normal(size=shape) for shape in ((4, 3), (4, 1))] for _ in range(STEPS)]


def first_weights(rank):
    return np.random.default_rng(10 + rank).normal(size=(3, 1))


class Regression(tp.ModelDesc):
    def inputs(self):
        return [
            tf.TensorSpec([None, 3], tf.float64, "x"),
            tf.TensorSpec([None, 1], tf.float64, "y"),
        ]

    def build_graph(self, x, y):
        self.weights = tf1.get_variable("weights", initializer=first_weights(devices.rank()))
        return tf.reduce_mean((x @ self.weights - y) ** 2)

    def optimizer(self):
        return tf1.train.GradientDescentOptimizer(tf.constant(RATE, tf.float64))


def train(trainer_class, average):
    with tf.Graph().as_default():
        trainer, model, results = trainer_class(average=average), Regression(), []
        config = tp.TrainConfig(
            model=model,
            data=tp.FeedInput(tp.DataFromList(batches(trainer.hvd.rank()), shuffle=False)),
            callbacks=[
                tp.CallbackFactory(
                    after_train=lambda _: results.append(model.weights.eval())
                ).set_chief_only(False)
            ],
            extra_callbacks=[],
            monitors=[],
            max_epoch=EPOCHS,
        )
        tp.launch_train_with_config(config, trainer)
    return results[0]


def train_in_numpy(reduce):
    weights = first_weights(0)
    for step in list(zip(batches(0), batches(1), strict=True)) * EPOCHS:
        weights -= RATE * reduce([2 * x.T @ (x @ weights - y) / len(x) for x, y in step], axis=0)
    return weights


# `BytePSTrainer` comes first, so that it meets a job that nothing has initialised.
for average, reduce in ((True, np.mean), (False, np.sum)):
    with_byteps = train(tp.BytePSTrainer, average)
    np.testing.assert_array_equal(with_byteps, train(tp.HorovodTrainer, average))
    np.testing.assert_allclose(with_byteps, train_in_numpy(reduce), rtol=1e-12)
print("trained alike")
