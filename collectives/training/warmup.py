"""Ramps the learning rate up to one that suits the combined batch."""

from typing import Any

import numpy as np
import tensorflow as tf

from ..ops.objects import allgather_alike
from ..runtime.groups import Group, process_group_of
from .gradients.optimizer import options_of
from .keras.internals import learning_rate_variables, updating_optimizers


class LearningRateWarmup(tf.keras.callbacks.Callback):  # type: ignore[misc]
    """A callback that raises the learning rate, batch by batch, by a factor of the number of ranks.

    After the warm-up it leaves the rate alone, so other schedules can follow. The rate depends only
    on the epoch and batch, so a resumed run continues the ramp. If the number of batches is not
    known, the rate rises once per epoch.

    Args:
        learning_rate: the rate that suits one rank's batch, at which the ramp starts. With
            several optimizers it is that of the one with the highest rate.
        epochs: the length of the warm-up.
        group: the ranks that train together. By default, those of the model's optimizer.

    Example:
        model.fit(x, y, epochs=20, callbacks=[LearningRateWarmup(0.01, epochs=5)])
    """

    def __init__(
        self, learning_rate: float, epochs: int = 5, *, group: Group | None = None
    ) -> None:
        super().__init__()
        if not isinstance(learning_rate, float | int | np.floating) or not learning_rate > 0:
            raise ValueError(
                f"learning_rate={learning_rate!r} is not valid. Pass a positive number."
            )
        if not isinstance(epochs, int | np.integer) or epochs < 1:
            raise ValueError(f"epochs={epochs!r} is not valid. Pass a whole number, 1 or more.")
        self._base_rate, self._epochs, self._group = float(learning_rate), epochs, group
        self._epoch = 0
        self._steps: int | None = None
        self._proportions: list[float] = []

    def on_train_begin(self, logs: Any = None) -> None:
        optimizer = self.model.optimizer
        if len(learning_rate_variables(optimizer)) < len(updating_optimizers(optimizer)):
            raise ValueError(
                "LearningRateWarmup cannot change a rate that a schedule computes. Give the "
                "optimizer a number, or put the warm-up into the schedule."
            )
        options = options_of(optimizer)
        self._group = self._group or (options.group if options else None)
        steps = allgather_alike(self.params.get("steps"), group=self._group, name="warm-up")
        self._steps = max(steps) if all(steps) else None

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._set_rate(min(1, (batch + 1) / self._steps) if self._steps else 0)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._set_rate(1)

    def _set_rate(self, fraction_of_epoch: float) -> None:
        if self._epoch >= self._epochs:
            return
        progress = (self._epoch + fraction_of_epoch) / self._epochs
        factor = 1 + (process_group_of(self._group).size - 1) * progress
        rates = learning_rate_variables(self.model.optimizer)
        # The optimizers of a `MultiOptimizer` keep the proportions of their rates.
        if len(self._proportions) != len(rates):
            values = [float(rate.numpy()) for rate in rates]
            self._proportions = [value / max(values) if max(values) else 1.0 for value in values]
        for rate, proportion in zip(rates, self._proportions, strict=True):
            rate.assign(self._base_rate * factor * proportion)
