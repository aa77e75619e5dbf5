"""Makes a Keras optimizer reduce its gradients.

The optimizer is changed in place and keeps its class, so its state stays and a saved model holds
nothing of ours. Every way of driving it ends in one method, which is where the reduction goes.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache, partial, wraps
from itertools import compress
from typing import Any, TypeVar

from ..groups import Group
from ..tracing import unconverted
from . import reduced_once
from .accumulation import Accumulator
from .batch_norm import honour_synchronized
from .exchange import Exchange, Kind, as_kind, kind_of, scaled
from .keras_versions import (
    build,
    innermost,
    is_keras_3,
    is_optimizer,
    keras_of,
    set_untracked,
    tf_variable,
)
from .options import Options
from .step_scope import current_step, is_alone

Optimizer = TypeVar("Optimizer")
Update = Callable[[list[Any]], object]

_REDUCER = "_rankwise_reducer"
_is_updating: ContextVar[bool] = ContextVar("is_updating", default=False)


def DistributedOptimizer(
    optimizer: Optimizer,
    *,
    op: str = "mean",
    compression: str | None = None,
    sparse_as_dense: bool = False,
    group: Group | None = None,
    accumulate: int = 1,
) -> Optimizer:
    """Makes `optimizer` reduce gradients over the ranks before it applies them, and returns it.

    The ranks must start from the same weights: see `broadcast_variables`.

    Args:
        op: `mean` or `sum`.
        compression: `float16` or `bfloat16`, the dtype in which gradients travel.
        sparse_as_dense: whether embedding gradients travel as dense tensors.
        group: the ranks that train together; all by default.
        accumulate: the number of steps that are averaged for each exchange and update.
    """
    attach(optimizer, Options(op, compression, sparse_as_dense, group, accumulate))
    return optimizer


def attach(optimizer: Any, options: Options) -> None:
    if not is_optimizer(optimizer):
        raise TypeError(
            f"{optimizer!r} is not a Keras optimizer. Pass an instance, such as "
            "keras.optimizers.Adam()."
        )
    inner = innermost(optimizer)
    if options_of(inner) == options:
        return
    method = "apply" if is_keras_3(inner) else "apply_gradients"
    set_untracked(inner, _REDUCER, _Reducer(options))
    set_untracked(inner, method, _reducing(getattr(type(inner), method)).__get__(inner))
    _reduce_before_loss_scaling(keras_of(inner))
    honour_synchronized(keras_of(inner))


def options_of(optimizer: Any) -> Options | None:
    reducer = vars(innermost(optimizer)).get(_REDUCER)
    return None if reducer is None else reducer.options


@cache
def _reduce_before_loss_scaling(keras: Any) -> None:
    """A loss-scale optimizer skips its inner one on overflow, so it must see reduced gradients.

    `compile` adds one unasked, which is why the class is changed and not an instance. It behaves
    as before around any optimizer but ours.
    """
    base = keras.mixed_precision.LossScaleOptimizer
    if hasattr(keras, "ops"):
        base.apply = _reducing(base.apply)
    else:  # Keras 2 has one subclass for its legacy optimizers, and one for the others
        for cls in base.__subclasses__():
            cls.apply_gradients = _reducing(cls.apply_gradients)


def _reducing(original: Callable[..., Any]) -> Any:
    """The optimizer method `original`, behind a reduction."""

    def reducer_of(optimizer: Any) -> "_Reducer | None":
        is_active = not _is_updating.get() and not is_alone.get()
        return vars(innermost(optimizer)).get(_REDUCER) if is_active else None

    def apply(self: Any, grads: Any, trainable_variables: Any = None) -> Any:
        reducer = reducer_of(self)
        if reducer is None or not len(grads) or (trainable_variables is None and not self.built):
            return original(self, grads, trainable_variables)
        is_implied = trainable_variables is None
        variables = list(self._trainable_variables if is_implied else trainable_variables)
        return reducer.step(self, list(grads), variables, lambda g: original(self, g, variables))

    def apply_gradients(self: Any, grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
        pairs = list(grads_and_vars)
        reducer = reducer_of(self)
        if reducer is None or not pairs:
            return original(self, pairs, *args, **kwargs)
        gradients, variables = map(list, zip(*pairs, strict=True))

        def update(reduced: list[Any]) -> None:
            original(self, list(zip(reduced, variables, strict=True)), *args, **kwargs)

        reducer.step(self, gradients, variables, update)
        return self.iterations

    chosen: Any = apply if original.__name__ == "apply" else apply_gradients
    return unconverted(wraps(original)(chosen))


class _Reducer:
    def __init__(self, options: Options) -> None:
        self.options = options
        self._accumulators: dict[tuple[int, ...], Accumulator] = {}

    def step(
        self, optimizer: Any, gradients: list[Any], variables: list[Any], update: Update
    ) -> None:
        if len(gradients) != len(variables):
            raise ValueError(
                f"{len(gradients)} gradients were passed for {len(variables)} variables. Pass one "
                "for each, with None where there is none."
            )
        build(optimizer, variables)  # the update may be traced inside a branch, where it cannot
        if scope := current_step.get():
            kinds = [kind_of(gradient) for gradient in gradients]
            scope.idle_actions.append(partial(self._idle, kinds, variables, update))
            scope.updates += 1
            if self.options.op == "mean":
                gradients = [scaled(gradient, scope.weight) for gradient in gradients]
        self._accumulate(gradients, variables, update, reduced_once.take_marks(variables))

    def _idle(self, kinds: list[Kind], variables: list[Any], update: Update) -> None:
        zeros = [as_kind(None, each, kind) for each, kind in zip(variables, kinds, strict=True)]
        self._accumulate(zeros, variables, update, [False] * len(variables))

    def _accumulate(
        self, gradients: list[Any], variables: list[Any], update: Update, marks: list[bool]
    ) -> None:
        def flush(means: list[Any]) -> None:
            self._reduce(means, variables, partial(_run_update, update), marks)

        if self.options.accumulate == 1:
            flush(gradients)
            return
        key = tuple(id(tf_variable(variable)) for variable in variables)
        if key not in self._accumulators:
            self._accumulators[key] = Accumulator(self.options.accumulate)
        self._accumulators[key].add(gradients, variables, flush)

    def _reduce(
        self, gradients: list[Any], variables: list[Any], update: Update, marks: list[bool]
    ) -> None:
        """`marks` says which gradients a tape has reduced already."""
        if self.options.ranks == 1:
            update(gradients)
        elif not any(marks):
            Exchange(gradients, variables, self.options).then(update)
        elif all(marks):
            reduced_once.pass_on(gradients, variables, self.options, update)
        else:
            local = [not mark for mark in marks]
            rest = Exchange(_pick(gradients, local), _pick(variables, local), self.options)

            def merge(reduced: list[Any]) -> None:
                fresh = iter(reduced)
                merged = [
                    g if mark else next(fresh) for g, mark in zip(gradients, marks, strict=True)
                ]
                reduced_once.pass_on(merged, variables, self.options, update)

            rest.then(merge)


def _pick(things: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
    return list(compress(things, wanted))


def _run_update(update: Update, gradients: list[Any]) -> None:
    token = _is_updating.set(True)
    try:
        update(gradients)
    finally:
        _is_updating.reset(token)
