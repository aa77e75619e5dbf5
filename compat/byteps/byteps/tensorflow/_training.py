"""The optimizer and the tape."""

from typing import Any

import tensorflow as tf

import horovod.tensorflow as hvd
from horovod.tensorflow._ops.calls import entry_point

from .. import common
from .compression import Compression
from .ops import Average, horovod_op


@entry_point
def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: str = Average,
) -> Any:
    """Makes an optimizer reduce its gradients over the ranks.

    Args:
        optimizer: one of Keras, or of `tf.compat.v1.train`.
        name, use_locking: those of the wrapper around a `tf.compat.v1.train` optimizer.
        device_dense, device_sparse, compression, op: as for `push_pull`.
        sparse_as_dense: whether `tf.IndexedSlices` are made dense before they travel.
        backward_passes_per_step: must be 1, as in BytePS.

    Returns:
        The Keras optimizer itself, changed in place, or a wrapper around one of TensorFlow 1.

    Example:
        optimizer = bps.DistributedOptimizer(tf.keras.optimizers.SGD(0.01 * bps.size()))
    """
    common.current()
    if backward_passes_per_step != 1:
        raise ValueError(
            f"backward_passes_per_step={backward_passes_per_step!r} is not valid, as in BytePS. To "
            "accumulate gradients, use collectives.training.DistributedOptimizer(accumulate=)."
        )
    return hvd.DistributedOptimizer(
        optimizer,
        name,
        use_locking,
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        op=horovod_op(op),
    )


@entry_point
def DistributedGradientTape(
    gradtape: tf.GradientTape,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    op: str = Average,
) -> Any:
    """Wraps a tape, so that its `gradient` is reduced over the ranks.

    The other arguments are as for `DistributedOptimizer`.

    Args:
        gradtape: the `tf.GradientTape` that records the computation.

    Returns:
        The wrapper.

    Example:
        gradients = bps.DistributedGradientTape(tape).gradient(loss, model.trainable_variables)
    """
    common.current()
    return hvd.DistributedGradientTape(
        gradtape, compression=compression, sparse_as_dense=sparse_as_dense, op=horovod_op(op)
    )
