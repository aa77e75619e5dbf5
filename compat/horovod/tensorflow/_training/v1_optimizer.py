"""Wraps an optimizer of `tf.compat.v1.train`."""

from typing import Any

import tensorflow as tf

from collectives import training

from ..._session import in_session_graph
from .._ops.calls import entry_point
from .options import LocalVariables

Pairs = list[tuple[Any, Any]]


class V1Optimizer(tf.compat.v1.train.Optimizer):  # type: ignore[misc]
    """Reduces in `compute_gradients`, so that a script can clip before it applies."""

    def __init__(
        self,
        optimizer: Any,
        name: str | None,
        use_locking: bool,
        local: LocalVariables,
        options: dict[str, Any],
        passes: int,
        averages: bool,
    ) -> None:
        if passes > 1 and tf.executing_eagerly():
            raise ValueError(
                f"backward_passes_per_step={passes} needs a TensorFlow 1 graph for "
                f"{type(optimizer).__name__}. Use a Keras optimizer instead."
            )
        super().__init__(use_locking, name or f"Distributed{type(optimizer).__name__}")
        self._optimizer, self._local, self._options = optimizer, local, options
        self._passes, self._accumulate_op = passes, "mean" if averages else "sum"
        self._is_due_by_op: dict[tf.Operation, tf.Tensor] = {}
        """For the op of each accumulated gradient, whether its own window is full."""

    def register_local_var(self, var: Any) -> None:
        """Keeps the gradient of `var` on this rank."""
        self._local.add(var)

    @entry_point
    def compute_gradients(self, *args: Any, **kwargs: Any) -> Pairs:
        pairs = self._optimizer.compute_gradients(*args, **kwargs)
        gradients, variables = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        reduce = self._reduce if self._passes == 1 else self._accumulate
        return list(zip(reduce(gradients, variables), variables, strict=True))

    @entry_point
    def apply_gradients(
        self, grads_and_vars: Any, global_step: Any = None, name: str | None = None
    ) -> Any:
        """With several passes per step, `global_step` counts the passes."""
        pairs = list(grads_and_vars)
        if self._passes == 1:
            if not in_session_graph():  # Keras 2 takes the gradients from a tape of its own.
                gradients, variables = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
                reduced = training.reduce_gradients(
                    gradients, variables, once=True, **self._options
                )
                pairs = list(zip(reduced, variables, strict=True))
            return self._optimizer.apply_gradients(pairs, global_step=global_step, name=name)
        is_due = self._is_due([gradient for gradient, _ in pairs if gradient is not None])
        update = tf.cond(is_due, lambda: tf.group(self._optimizer.apply_gradients(pairs)), tf.no_op)
        with tf.control_dependencies([update]):
            counted = [] if global_step is None else [global_step.assign_add(1)]
            return tf.group(update, *counted, name=name)

    def get_slot(self, *args: Any, **kwargs: Any) -> Any:
        return self._optimizer.get_slot(*args, **kwargs)

    def get_slot_names(self) -> Any:
        return self._optimizer.get_slot_names()

    def variables(self) -> Any:
        return self._optimizer.variables()

    def _reduce(self, gradients: list[Any], variables: list[Any]) -> list[Any]:
        return training.reduce_gradients(gradients, variables, **self._options)

    def _accumulate(self, gradients: list[Any], variables: list[Any]) -> list[Any]:
        """The window's reduced gradients on its last pass, and zeros on the others."""
        used = [v for g, v in zip(gradients, variables, strict=True) if g is not None]
        accumulator = training.GradientAccumulator(self._passes, self._accumulate_op)
        is_due = accumulator.add([g for g in gradients if g is not None], used)
        results = tf.cond(
            is_due,
            lambda: self._reduce(accumulator.take(), used),
            lambda: [tf.zeros(each.shape, each.dtype.base_dtype) for each in used],
        )
        accumulated = tf.nest.flatten(results)
        self._is_due_by_op |= {each.op: is_due for each in accumulated}
        fresh = iter(accumulated)
        return [None if gradient is None else next(fresh) for gradient in gradients]

    def _is_due(self, gradients: list[Any]) -> tf.Tensor:
        """Follows `gradients` back to the calls of `compute_gradients` that they come from.

        Each call has its own window, and a script may clip or combine their results.
        """
        parts = tf.nest.flatten(gradients, expand_composites=True)
        unvisited = [each.op for each in parts if tf.is_symbolic_tensor(each)]
        seen, flags = set(unvisited), {}
        while unvisited:
            op = unvisited.pop()
            if (flag := self._is_due_by_op.get(op)) is not None:
                flags[flag.name] = flag
                continue
            earlier = {each.op for each in op.inputs} - seen
            seen |= earlier
            unvisited += earlier
        # Gradients that pass through a variable or a feed leave no trace in the graph.
        known = {flag.name: flag for flag in self._is_due_by_op.values()}
        if not flags and len(known) != 1:
            raise ValueError(
                f"backward_passes_per_step={self._passes} accumulates in compute_gradients. Get "
                "the gradients from this optimizer's compute_gradients, or call minimize."
            )
        return tf.reduce_any([flag for _, flag in sorted((flags or known).items())])
