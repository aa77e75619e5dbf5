"""Adds a plan to a function with `jit_compile=True`, as differentiable custom calls."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from ..planning.plans import Plan
from . import xla
from .traced import with_source
from .xla_module import Phase

GradientMaker = Callable[[Plan, Sequence[tf.Tensor], Sequence[tf.Tensor]], Callable[..., Any]]

_make_gradient: GradientMaker


def register_gradient(make: GradientMaker) -> None:
    """As `tf.RegisterGradient` does for an op. `make` gets a call's plan, inputs and results."""
    global _make_gradient
    _make_gradient = make


def run(plan: Plan, values: Sequence[tf.Tensor], splits: tf.Tensor | None) -> list[tf.Tensor]:
    """Adds the call and returns its results. `splits` is unused: `xla.check` refuses its calls."""
    if plan.changes_nothing:
        return list(values)
    return _call(with_source(plan), values, Phase.WHOLE)


def start(plan: Plan, values: Sequence[tf.Tensor]) -> Callable[[], list[tf.Tensor]]:
    """Starts a plan that `xla.can_overlap` accepts. The returned function gives its results."""
    plan = with_source(plan)
    return partial(_finish, plan, _call(plan, values, Phase.START))


def contribute(plan: Plan, constants: Sequence[tf.Tensor]) -> None:
    """For a plan in host memory. The constants travel in the call, and never visit the device."""
    xla.check(plan, constants)
    xla.custom_call(with_source(plan), constants, Phase.CONTRIBUTION)


def _call(plan: Plan, values: Sequence[tf.Tensor], phase: Phase) -> list[tf.Tensor]:
    xla.check(plan, values)
    if not values:
        return xla.custom_call(plan, values)

    def forward(*inputs: tf.Tensor) -> Any:
        results = xla.custom_call(plan, inputs, phase)
        return results, _make_gradient(plan, inputs, results)

    return list(tf.custom_gradient(forward)(*values))


def _finish(plan: Plan, started: list[tf.Tensor]) -> list[tf.Tensor]:
    def forward(*inputs: tf.Tensor) -> Any:
        return xla.custom_call(plan, inputs, Phase.DONE), lambda *upstream: upstream

    return list(tf.custom_gradient(forward)(*started))
