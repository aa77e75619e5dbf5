"""The optimizers of TensorFlow Addons that wrap another.

The real Horovod cannot wrap them, and trains apart inside them. So it takes the gradients from its
tape, and the layer's optimizer must reach the same weights from either place.
"""

import sys

import horovod
import horovod.tensorflow as hvd
import numpy as np
import tensorflow as tf
import tensorflow_addons as tfa
from observing import observe, write

keras = tf.keras
hvd.init()
X = np.random.RandomState(hvd.rank()).randn(8, 2).astype("float32")
IS_LAYER = hasattr(horovod, "_installation")


class Taped(keras.Sequential):
    def train_step(self, data):
        with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
            loss = self.compute_loss(*data, self(data[0]))
        gradients = tape.gradient(loss, self.trainable_variables)
        self.optimizer.apply_gradients(zip(gradients, self.trainable_variables, strict=True))
        return {}


def trained(wrapper, place):
    optimizer = keras.optimizers.legacy.Adam(0.1)
    wrappers = [hvd.DistributedOptimizer, wrapper] if IS_LAYER else [wrapper]
    for wrap in wrappers if place == "inside" else reversed(wrappers):
        optimizer = wrap(optimizer)
    layers = [keras.Input([2]), keras.layers.Dense(1, kernel_initializer="ones")]
    model = keras.Sequential(layers) if IS_LAYER else Taped(layers)
    model.compile(optimizer, "mse")
    model.fit(X, X[:, :1] - hvd.rank(), 2, epochs=2, shuffle=False, verbose=0)
    return model.get_weights()


for wrapper in (tfa.optimizers.MovingAverage, tfa.optimizers.SWA, tfa.optimizers.Lookahead):
    for place in ("inside", "outside"):
        observe(f"{place} {wrapper.__name__}", lambda w=wrapper, p=place: trained(w, p))

write(sys.argv[1])
