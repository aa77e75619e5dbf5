"""The callbacks, for `keras`."""

import keras

from horovod.keras.callbacks import BroadcastGlobalVariablesCallback, MetricAverageCallback

from ..tensorflow import _keras as shared

__all__ = [
    "BroadcastGlobalVariablesCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]


class LearningRateScheduleCallback(shared.LearningRateSchedule, keras.callbacks.Callback):
    """Sets the learning rate to `initial_lr * multiplier(epoch)`, within a range of epochs.

    The arguments are as for `byteps.tensorflow.keras.callbacks.LearningRateScheduleCallback`.

    Example:
        decay = bps.callbacks.LearningRateScheduleCallback(0.1, start_epoch=30, initial_lr=0.4)
    """


class LearningRateWarmupCallback(shared.LearningRateWarmup, keras.callbacks.Callback):
    """Raises the learning rate, batch by batch, from `initial_lr / size()` to `initial_lr`.

    The arguments are as for `byteps.tensorflow.keras.callbacks.LearningRateWarmupCallback`.

    Example:
        warmup = bps.callbacks.LearningRateWarmupCallback(3, initial_lr=0.01 * bps.size())
    """
