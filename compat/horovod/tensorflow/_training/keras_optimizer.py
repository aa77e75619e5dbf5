"""Gives a Keras optimizer Rankwise's reduction, with Horovod's conventions and methods."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache, partial, wraps
from typing import Any

import tensorflow as tf

from collectives import training

from ..._internals import PAIR_COMPUTING_METHODS
from .._ops.calls import entry_point
from .options import LocalVariables

_MODULE = "horovod._keras"
"""Where Horovod's optimizers say that they come from. Libraries know them by it."""

_is_reduced_later: ContextVar[bool] = ContextVar("is_reduced_later", default=False)


def distribute_optimizer(
    optimizer: Any, local: LocalVariables, options: dict[str, Any], passes: int, averages: bool
) -> Any:
    """Changes `optimizer` in place. Its class and state stay, and saved models hold nothing new."""
    extend = partial(_Methods, local, options, passes)
    if passes > 1:
        accumulate_op = "mean" if averages else "sum"
        options = {**options, "accumulate": passes, "accumulate_op": accumulate_op}
    try:
        return training.DistributedOptimizer(optimizer, count_passes=True, extend=extend, **options)
    except TypeError as error:
        raise ValueError(str(error)) from None


class _Methods:
    """Gives one optimizer the methods of Horovod's, and the private ones that libraries replace.

    Keras 2's methods that compute gradients return reduced ones, since scripts clip those before
    applying them, and the optimizer then does not reduce them again.
    """

    def __init__(
        self, local: LocalVariables, options: dict[str, Any], passes: int, optimizer: Any
    ) -> None:
        self._options, self._passes, self._optimizer = options, passes, optimizer
        cls: Any = type(optimizer)
        overrides: dict[str, Callable[..., Any]] = {
            "get_gradients": self._get_gradients,
            **dict.fromkeys(PAIR_COMPUTING_METHODS, self._compute_gradients),
            "minimize": self._minimize,
        }
        methods = {
            name: entry_point(_overriding(optimizer, name, override))
            for name, override in overrides.items()
            if hasattr(cls, name)
        }
        # A script's own method is left alone, because it may need AutoGraph.
        if not methods and optimizer.apply_gradients.__module__.startswith("keras."):
            methods["apply_gradients"] = _overriding(
                optimizer, "apply_gradients", self._apply_gradients
            )
        vars(optimizer).update(  # Keras's `__setattr__` would track them.
            methods,
            register_local_var=entry_point(local.add),
            _allreduce=entry_point(self._allreduce),
            _allreduce_grads=entry_point(self._allreduce_grads),
            __module__=_MODULE,
        )
        _show_module(cls)
        self._first_route = self._route()

    def _route(self) -> list[Any]:
        """The methods between computed gradients and the update that a library may replace."""
        return [vars(self._optimizer).get(name) for name in ("_allreduce_grads", "apply_gradients")]

    def _allreduce(self, grads: Sequence[Any], vars: Sequence[Any]) -> list[Any]:
        if self._passes > 1 or _is_reduced_later.get():
            return list(grads)
        return list(self._optimizer._allreduce_grads(grads, vars))  # noqa: SLF001

    def _allreduce_grads(
        self,
        grads: Sequence[Any],
        vars: Sequence[Any] | None = None,
        use_generic_names: bool = False,
    ) -> list[Any]:
        if vars is None:  # Each gradient then stands in for its variable.
            vars = [tf.zeros([]) if each is None else each for each in grads]
        return training.reduce_gradients(list(grads), list(vars), **self._options)

    def _reduced(self, pairs: Any) -> list[tuple[Any, Any]]:
        pairs = list(pairs)
        gradients, variables = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        reduced = self._optimizer._allreduce(gradients, variables)  # noqa: SLF001
        return list(zip(reduced, variables, strict=True))

    def _get_gradients(self, plain: Any, loss: Any, params: Any) -> list[Any]:
        pairs = zip(_deferring(plain, loss, params), params, strict=True)
        return [gradient for gradient, _ in self._reduced(pairs)]

    def _compute_gradients(self, plain: Any, /, *args: Any, **kwargs: Any) -> list[tuple[Any, Any]]:
        return self._reduced(_deferring(plain, *args, **kwargs))

    def _minimize(self, plain: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Leaves the reduction to the update, which also takes gradients that some ranks lack."""
        if self._route() != self._first_route:
            return plain(*args, **kwargs)
        return _deferring(plain, *args, **kwargs)

    def _apply_gradients(self, plain: Any, grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
        """Keras 3 computes no gradients, so a library's `_allreduce` sees them here."""
        return plain(_deferring(self._reduced, grads_and_vars), *args, **kwargs)


def _deferring(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls `function`, in which `_allreduce` does nothing, that of an inner optimizer included."""
    token = _is_reduced_later.set(True)
    try:
        return function(*args, **kwargs)
    finally:
        _is_reduced_later.reset(token)


def _overriding(optimizer: Any, name: str, override: Callable[..., Any]) -> Any:
    plain = getattr(type(optimizer), name).__get__(optimizer)

    @wraps(plain)
    def method(*args: Any, **kwargs: Any) -> Any:
        return override(plain, *args, **kwargs)

    return tf.autograph.experimental.do_not_convert(method)


@cache
def _show_module(cls: Any) -> None:
    """Puts Horovod's module into the `str` of our optimizers, which only their class can do."""
    plain = cls.__str__

    def text(optimizer: Any) -> str:
        if optimizer.__module__ != _MODULE:
            return str(plain(optimizer))
        return f"<{_MODULE}.{type(optimizer).__name__} object at {id(optimizer):#x}>"

    cls.__str__ = text
