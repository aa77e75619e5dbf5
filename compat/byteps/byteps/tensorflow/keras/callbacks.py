"""The callbacks, for `tf.keras`."""

import tensorflow as tf

from horovod.tensorflow.keras.callbacks import (
    BroadcastGlobalVariablesCallback,
    MetricAverageCallback,
)

from .. import _keras as shared

__all__ = [
    "BroadcastGlobalVariablesCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]


class LearningRateScheduleCallback(shared.LearningRateSchedule, tf.keras.callbacks.Callback):
    """Sets the learning rate to `initial_lr * multiplier(epoch)`, within a range of epochs.

    The other arguments are as for
    `horovod.tensorflow.keras.callbacks.LearningRateScheduleCallback`.

    Args:
        multiplier: a function of the epoch, or a constant.
        initial_lr: the rate that is multiplied. By default, the optimizer's when training begins.

    Example:
        decay = bps.callbacks.LearningRateScheduleCallback(0.1, start_epoch=30, initial_lr=0.4)
    """


class LearningRateWarmupCallback(shared.LearningRateWarmup, tf.keras.callbacks.Callback):
    """Raises the learning rate, batch by batch, from `initial_lr / size()` to `initial_lr`.

    The other arguments are as for `horovod.tensorflow.keras.callbacks.LearningRateWarmupCallback`.

    Args:
        initial_lr: the rate at the end. By default, the optimizer's when training begins.

    Example:
        warmup = bps.callbacks.LearningRateWarmupCallback(3, initial_lr=0.01 * bps.size())
    """
