"""What the modules for `keras` and for `tf.keras` have in common."""

from collections.abc import Callable
from typing import Any

from horovod._session import evaluated, read
from horovod.tensorflow._keras import callbacks
from horovod.tensorflow._ops.calls import entry_point

from . import _training, ops
from .compression import Compression


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
) -> Any:
    """Makes a Keras optimizer average its gradients over the ranks.

    The arguments are as for `byteps.tensorflow.DistributedOptimizer`, but fewer.

    Returns:
        The same optimizer, changed in place.

    Example:
        model.compile(bps.DistributedOptimizer(keras.optimizers.Adam()), "mse")
    """
    return _training.DistributedOptimizer(
        optimizer, name, compression=compression, sparse_as_dense=sparse_as_dense
    )


@entry_point
def push_pull(value: Any, name: str | None = None, average: bool = True) -> Any:
    """Gives every rank the average of the ranks' values, or their sum.

    Args:
        value: a number, an array or a tensor, of the same shape and dtype on all ranks.
        name: the ranks must agree on it.
        average: False sums.

    Returns:
        The reduced value, as a tensor or, in the graph of a Session, as an array.

    Example:
        mean_loss = bps.push_pull(model.evaluate(x, y))
    """
    op = ops.Average if average or average is None else ops.Sum
    return evaluated(ops.push_pull(value, name or "", op=op))


class _OptionalRate(callbacks.LearningRateSchedule):
    """Without an `initial_lr`, it takes the optimizer's rate when training first begins."""

    _lacks_rate: bool

    def on_train_begin(self, logs: callbacks.Logs = None) -> None:
        super().on_train_begin(logs)
        if self._lacks_rate:
            self.initial_lr, self._lacks_rate = read(self._rate), False


class LearningRateSchedule(_OptionalRate):
    """The behaviour of the public `LearningRateScheduleCallback`, which lists the arguments."""

    def __init__(
        self,
        multiplier: Callable[[float], float] | float,
        start_epoch: int = 0,
        end_epoch: float | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        initial_lr: float | None = None,
    ) -> None:
        super().__init__(
            initial_lr or 0.0,
            # A number is a constant factor, where Horovod would apply it again in each epoch.
            multiplier if callable(multiplier) else lambda epoch: multiplier,
            start_epoch,
            end_epoch,
            staircase or not callable(multiplier),
            momentum_correction,
            steps_per_epoch,
        )
        self._lacks_rate = initial_lr is None


class LearningRateWarmup(_OptionalRate, callbacks.LearningRateWarmup):
    """The behaviour of the public `LearningRateWarmupCallback`, which lists the arguments."""

    def __init__(
        self,
        warmup_epochs: float = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
        initial_lr: float | None = None,
    ) -> None:
        super().__init__(
            initial_lr or 0.0, warmup_epochs, momentum_correction, steps_per_epoch, verbose
        )
        self._lacks_rate = initial_lr is None
