"""Makes a Keras optimizer reduce its gradients.

The optimizer is changed in place and keeps its class, so its state stays and a saved model holds
nothing of Rankwise. All of Keras's ways of applying gradients end in one method, which is
overridden to call a `Reducer`. Code that goes round that method is reduced in Keras's base class,
and code that goes round that too is stopped before it changes a variable.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar

import tensorflow as tf

from devices.internal import logger

from ...dispatch import ready_process_group
from ...graph import xla
from ...planning.plans import ADASUM
from ...planning.routing import reduction_route
from ...runtime.groups import Group
from ..batch_norm import enable_synchronized_layers, follow_group
from ..keras import patches
from ..keras.internals import (
    UpdateHandler,
    check_backend,
    held_optimizers,
    innermost,
    intercepted_update,
    is_optimizer,
    override_method,
    set_untracked,
    update_method,
    update_rules,
    variable_name,
)
from ..keras.versions import is_from_keras, keras_of
from ..step_scope import is_alone
from . import provenance, sharded
from .copies import Recipe
from .options import Compressor, Options
from .reducer import Reducer, is_updating

Optimizer = TypeVar("Optimizer")

_REDUCER = "_rankwise_reducer"


def DistributedOptimizer(
    optimizer: Optimizer,
    *,
    op: str = "mean",
    compression: str | Compressor | None = None,
    sparse_as_dense: bool = False,
    group: Group | None = None,
    accumulate: int = 1,
    accumulate_op: str = "mean",
    count_passes: bool = False,
    predivide: float = 1.0,
    is_local: Callable[[Any], bool] | None = None,
    local_scale: float = 1.0,
    shard_optimizer: bool = False,
    extend: Callable[[Any], object] | None = None,
) -> Optimizer:
    """Makes an optimizer reduce gradients over the ranks before it applies them.

    The ranks must start from the same weights: see `broadcast_variables`. Copies of the optimizer
    are distributed too, whether they are made from its config, by `copy` or by `pickle`.

    Args:
        optimizer: a Keras optimizer, which is changed in place.
        op: `mean`, `sum` or `adasum`.
        compression: `float16` or `bfloat16`, the dtype in which gradients travel, or an object with
            the methods `compress` and `decompress`.
        sparse_as_dense: whether embedding gradients travel as dense tensors.
        group: the ranks that train together; all by default.
        accumulate: the number of steps whose gradients are combined for each exchange and update.
        accumulate_op: `mean` or `sum`, how those steps are combined.
        count_passes: whether `iterations` counts every step, and not only the updates.
        predivide: divides the gradients before they travel, and multiplies the result.
        is_local: says whether a variable is each rank's own, so that its gradient is not reduced.
        local_scale: the factor for the gradients of such variables.
        shard_optimizer: whether each rank keeps and updates only its slice of the optimizer's
            state. To save that state, see `gather_optimizer_state`.
        extend: is called with the optimizer and with each copy, for a library to add its methods.

    Returns:
        The same optimizer.

    Example:
        optimizer = DistributedOptimizer(keras.optimizers.Adam())
        broadcast_variables(model.variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables))
    """
    options = Options(
        op=op,
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        group=group,
        accumulate=accumulate,
        accumulate_op=accumulate_op,
        count_passes=count_passes,
        predivide=predivide,
        is_local=is_local,
        local_scale=local_scale,
        shard_optimizer=shard_optimizer,
    )
    _check_optimizer(optimizer)
    if not (extend is None or callable(extend)):
        raise TypeError(f"extend={extend!r} is not valid. Pass a function that takes an optimizer.")
    Recipe(attach, options, extend).apply_to(optimizer)
    return optimizer


def gather_optimizer_state(optimizer: Any) -> None:
    """Lets any rank save or read the whole state of a sharded optimizer, until its next update.

    Every rank of the optimizer's group calls it, outside `tf.function`. `fit` does so by itself.
    For an optimizer that is not sharded it does nothing.

    Args:
        optimizer: a Keras optimizer.

    Example:
        gather_optimizer_state(optimizer)
        if devices.rank() == 0:
            checkpoint.save(prefix)
    """
    _check_optimizer(optimizer)
    if shards := sharded.shards_of(optimizer):
        if not tf.executing_eagerly():
            raise RuntimeError("Call gather_optimizer_state outside tf.function.")
        sharded.gather(shards.slots)


def attach(optimizer: Any, options: Options) -> None:
    """Gives `optimizer` a reducer with these options, in place of any earlier one."""
    _check_optimizer(optimizer)
    check_backend(optimizer)
    inner = innermost(optimizer)
    keras, earlier = keras_of(inner), vars(inner).get(_REDUCER)
    if earlier is None or earlier.options != options:
        sharded.set_sharding(inner, options)
        set_untracked(inner, _REDUCER, Reducer(options))
    patches.patch_optimizers(keras, _update_handler)
    override_method(
        inner, update_method(keras), partial(intercepted_update, keras, _update_handler)
    )
    for name in update_rules(inner):
        override_method(inner, name, _guarded)
    patches.patch_loss_scale_optimizer(keras, _update_handler)
    patches.patch_make_train_function(keras, _prepare_model)
    enable_synchronized_layers(keras)


def reducer_of(optimizer: Any) -> Reducer | None:
    """None for a plain optimizer. A wrapper around one distributed optimizer has that one's."""
    inner = innermost(optimizer)
    reducer: Reducer | None = vars(inner).get(_REDUCER)
    if reducer is None and not is_from_keras(type(inner)):
        held = [each for each in held_optimizers(inner) if inner not in held_optimizers(each)]
        return reducer_of(held[0]) if len(held) == 1 else None
    return reducer


def options_of(optimizer: Any) -> Options | None:
    """The options of a distributed optimizer, or None for a plain one."""
    reducer = reducer_of(optimizer)
    return None if reducer is None else reducer.options


def _check_optimizer(optimizer: Any) -> None:
    if not is_optimizer(optimizer):
        raise TypeError(
            f"{optimizer!r} is not a Keras optimizer. Pass an instance, such as "
            "keras.optimizers.Adam()."
        )


def _update_handler(optimizer: Any) -> UpdateHandler | None:
    """None if the optimizer is to act as a plain one, as it does once it has reduced gradients."""
    if is_alone.get() and sharded.shards_of(optimizer):
        raise RuntimeError(
            "A sharded optimizer cannot update alone, because the other ranks have most of its "
            "state. Train a copy of the model with an optimizer of its own."
        )
    if is_updating.get() or is_alone.get():
        return None
    reducer = reducer_of(optimizer)
    if reducer and reducer.options.shard_optimizer and _REDUCER not in vars(innermost(optimizer)):
        raise RuntimeError(
            f"{type(innermost(optimizer)).__name__} wraps an optimizer with shard_optimizer=True, "
            "whose slices it cannot update. Leave that option out."
        )
    return None if reducer is None else reducer.step


def _guarded(rule: Callable[..., Any]) -> Callable[..., Any]:
    """Makes an optimizer's rule for one variable refuse a gradient that has not been reduced."""

    @wraps(rule)
    def method(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        reducer = None if is_updating.get() or is_alone.get() else reducer_of(optimizer)
        if reducer and reducer.options.ranks > 1:
            variable = (*args, *kwargs.values())[1]
            if not (reducer.is_local(variable) or provenance.is_settled(variable)):
                raise RuntimeError(
                    f"The ranks would train apart: the distributed {type(optimizer).__name__} was "
                    f"made to update {variable_name(variable)} with a gradient that has not been "
                    "reduced. Another optimizer wraps it, or a library has replaced its methods. "
                    "Call DistributedOptimizer last, on the outermost optimizer, or take the "
                    "gradients from a DistributedGradientTape."
                )
        return rule(optimizer, *args, **kwargs)

    return method


def _prepare_model(model: Any) -> None:
    """Fits a model to the distributed optimizer that it may have been compiled with."""
    options = options_of(model.optimizer) if is_optimizer(model.optimizer) else None
    if options and not is_alone.get():
        follow_group(model, options.group)
        if options.ranks > 1:
            should_compile(model, options)


def should_compile(model: Any, options: Options) -> bool:
    """Whether to compile the model's step with XLA.

    If the model asks for that but its gradients cannot be exchanged from compiled code, this turns
    `model.jit_compile` off and warns.
    """
    if not model.jit_compile or model.run_eagerly:
        return False
    pg = ready_process_group(options.group)
    # Besides the gradients, a step reduces their kinds, with a maximum of int32.
    reductions = {("int32", "max", None)} | {
        (tf.as_dtype(variable.dtype).real_dtype.name, options.op, options.wire_dtype)
        for variable in (model.trainable_variables if model.built else ())
    }
    for dtype, op, compression in sorted(reductions, key=str):
        # Adasum opens on the host, as the maximum does, and then sums its dot products.
        reduction = ("float64", "sum", None) if op == ADASUM else (dtype, op, compression)
        route = reduction_route(pg.vendor, "allreduce", *reduction)
        if reason := xla.obstacle(pg, route.uses_vendor):
            model.jit_compile = False
            if pg.rank == 0:
                logger.warning(
                    "XLA compilation is turned off for %r, because the exchange of gradients "
                    "cannot be compiled: %s. To go without this notice, pass jit_compile=False.",
                    model.name,
                    reason,
                )
            return False
    return True
