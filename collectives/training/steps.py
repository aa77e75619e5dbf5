"""A model's train or test step, as a rank with samples runs it and as one without does."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from .keras_versions import is_keras_3, keras_of
from .options import Options
from .step_scope import StepScope, current_step

Logs = dict[str, Any]


class Step:
    def __init__(self, model: Any, options: Options, is_training: bool, compiled: bool) -> None:
        self._model, self._options, self._is_training = model, options, is_training
        self._latest: StepScope | None = None

        def traced(function: Callable[..., Any]) -> Any:
            if model.run_eagerly:
                return function
            return tf.function(
                function, reduce_retracing=True, jit_compile=compiled, autograph=False
            )

        self._run = traced(self._scoped_step)
        self._idle = traced(self._replay)

    def build(self, batch: Any, weight: tf.Tensor | None) -> None:
        """Creates the variables that the step uses, without running it."""
        model = self._model
        if hasattr(self._run, "get_concrete_function") and not tf.config.functions_run_eagerly():
            self._run.get_concrete_function(batch, weight)
        elif not model.built and type(model).call is not keras_of(model).Model.call:
            model(batch[0] if isinstance(batch, tuple) else batch)

    def run(self, batch: Any, weight: tf.Tensor | None) -> Logs:
        logs: Logs = self._run(batch, weight)
        return logs

    def idle(self) -> None:
        """Skips the forward pass, contributes zeros, and applies the same update as the others."""
        if self._latest and self._latest.idle_actions:
            self._idle()

    def _scoped_step(self, batch: Any, weight: tf.Tensor | None) -> Any:
        step = self._model.train_step if self._is_training else self._model.test_step
        scope = StepScope(self._options.group, self._options.op == "mean", weight)
        token = current_step.set(scope)
        try:
            logs = step(batch)
        finally:
            current_step.reset(token)
        if self._is_training and not scope.updates and self._model.trainable_variables:
            raise ValueError(
                f"distribute cannot train {self._model.name!r}: its train_step never applies "
                "gradients through self.optimizer, so the ranks would train apart. Wrap each "
                "optimizer that it uses in DistributedOptimizer, and call broadcast_variables, "
                "instead of distribute."
            )
        if not is_keras_3(self._model):  # TensorBoard's step
            counter = "_train_counter" if self._is_training else "_test_counter"
            getattr(self._model, counter).assign_add(1)
        self._latest = scope
        return logs

    def _replay(self) -> None:
        assert self._latest is not None
        for action in self._latest.idle_actions:
            action()
