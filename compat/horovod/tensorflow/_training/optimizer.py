"""`DistributedOptimizer`, for optimizers of Keras and of TensorFlow 1."""

from typing import Any

import tensorflow as tf

from ...common.process_sets import ProcessSet, global_process_set
from .._ops.arguments import Average
from .._ops.calls import entry_point
from ..compression import Compression
from .keras_optimizer import distribute_optimizer
from .options import LocalVariables, checked_passes, gradient_options
from .v1_optimizer import V1Optimizer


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
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Makes an optimizer reduce its gradients over the ranks.

    Args:
        optimizer: one of Keras, or of `tf.compat.v1.train`.
        name, use_locking: those of the wrapper around a `tf.compat.v1.train` optimizer.
        device_dense, device_sparse, compression: as for `allreduce`.
        sparse_as_dense: whether `tf.IndexedSlices` are made dense before they travel.
        backward_passes_per_step: the number of steps whose gradients are summed for each update.
        op: `Average`, `Sum` or `Adasum`, which combines the gradients and not the updates.
        gradient_predivide_factor: divides the gradients before they travel, and multiplies the
            result. It needs `op=Average`.
        average_aggregated_gradients: whether the sum over the passes is divided by their number.
        num_groups, groups: have no effect, since Rankwise forms its own buckets of gradients.
        process_set: the ranks that take part. A rank outside the set keeps its own gradients.
        scale_local_gradients: whether local variables' gradients are divided by the set's size.

    Returns:
        The Keras optimizer itself, changed in place, or a wrapper around one of TensorFlow 1. Its
        `register_local_var(variable)` makes a variable local: each rank trains it for itself.

    Example:
        optimizer = hvd.DistributedOptimizer(tf.keras.optimizers.SGD(0.01 * hvd.size()))
        optimizer.apply_gradients(zip(gradients, model.trainable_variables))
    """
    local = LocalVariables()
    options = gradient_options(
        local,
        compression,
        sparse_as_dense,
        op,
        gradient_predivide_factor,
        num_groups,
        groups,
        process_set,
        scale_local_gradients,
    )
    accumulation = checked_passes(backward_passes_per_step), average_aggregated_gradients
    if isinstance(optimizer, tf.compat.v1.train.Optimizer):
        return V1Optimizer(optimizer, name, use_locking, local, options, *accumulation)
    return distribute_optimizer(optimizer, local, options, *accumulation)
