"""The true adjoints of the collectives, for an objective that is the sum of all ranks' losses."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from ..graph import compiled, order, thread_ops, xla
from ..graph.nodes import FINISH_OP, OP, gradient_of
from ..planning.plans import Plan, RecordedPlan, decode
from ..runtime.groups import process_group_of
from ..tf1 import named_ops
from .movement import allgather_rows, alltoall, alltoall_evenly
from .reductions import Allreduce, reducescatter_rows

Gradients = list[tf.Tensor | None]

_FIRST_VALUE = 3  # among the op's inputs


def register() -> None:
    thread_ops.register_gradient(OP, _gradient)
    thread_ops.register_gradient(FINISH_OP, lambda op, *upstream: [None, *upstream])
    tf.RegisterGradient(named_ops.OP)(_gradient)
    compiled.register_gradient(_of_compiled_call)


def _gradient(op: Any, *upstream: Any) -> Gradients:
    encoded = tf.get_static_value(op.inputs[0])
    if encoded is None:  # TensorFlow traces one function for all ops of a type, whatever the plan
        raise NotImplementedError(
            "A collective cannot be differentiated in forward mode. Use tf.GradientTape in place "
            "of tf.autodiff.ForwardAccumulator."
        )
    plan = decode(encoded.tobytes())
    adjoint = _Adjoint(plan, f"gradient of {plan.title}", received_splits=op.outputs[-2])
    previous = gradient_of.set(op.outputs[-1])
    try:
        with named_ops.placing_helper_ops(process_group_of(plan.group)):
            adjoints = adjoint.of(op.inputs[_FIRST_VALUE:], op.outputs, upstream)
        return [None] * _FIRST_VALUE + adjoints
    finally:
        gradient_of.reset(previous)


def _of_compiled_call(
    plan: Plan, inputs: Sequence[tf.Tensor], results: Sequence[tf.Tensor]
) -> Callable[..., Gradients]:
    """Compiled calls have no number at run time, so their places tell their gradients apart."""
    is_for_host, place = xla.is_for_host(plan.pg), len(order.ordered_ops())

    def gradient(*upstream: Any) -> Gradients:
        recorded = decode(plan.encoded)
        adjoint = _Adjoint(recorded, f"gradient of {recorded.title} at place {place}")
        previous = xla.backward_is_for_host.set(is_for_host)
        try:
            return adjoint.of(inputs, results, upstream)
        finally:
            xla.backward_is_for_host.reset(previous)

    return gradient


class _Adjoint:
    def __init__(self, plan: RecordedPlan, name: str, received_splits: Any = None) -> None:
        self._plan, self._received_splits = plan, received_splits
        self._where: dict[str, Any] = {"group": plan.group, "name": name}

    def of(
        self, inputs: Sequence[tf.Tensor], results: Sequence[tf.Tensor], upstream: Sequence[Any]
    ) -> Gradients:
        # Every rank must send the same tensors back, whichever of the results it went on to use.
        dense = {
            i: tf.zeros_like(results[i])
            if upstream[i] is None
            else tf.convert_to_tensor(upstream[i])
            for i, x in enumerate(inputs)
            if x.dtype.is_floating or x.dtype.is_complex
        }
        plan = self._plan
        if plan.operation in ("allreduce", "broadcast"):
            dense = {i: tf.ensure_shape(each, inputs[i].shape) for i, each in dense.items()}
        elif xla.is_compiling():
            dense = {i: tf.ensure_shape(each, results[i].shape) for i, each in dense.items()}
        if plan.operation == "allreduce" and plan.op in ("sum", "mean"):
            scales = {"prescale": plan.postscale, "postscale": plan.prescale}
            adjoints = self._allreduce(dense, plan.op, compression=plan.compression, **scales)
        else:
            adjoint = getattr(self, f"_of_{plan.operation}")
            adjoints = {i: adjoint(inputs[i], each) for i, each in dense.items()}
        return [adjoints.get(i) for i in range(len(inputs))]

    def _allreduce(self, values: Any, op: str, **options: Any) -> Any:
        return Allreduce(values, op, **options, **self._where).run()

    def _of_allreduce(self, x: tf.Tensor, upstream: tf.Tensor) -> tf.Tensor:
        plan = self._plan
        total = self._allreduce(upstream, "sum", postscale=plan.prescale * plan.postscale)
        return total * self._slope(x * plan.prescale)

    def _of_reducescatter(self, x: tf.Tensor, upstream: tf.Tensor) -> tf.Tensor:
        rows = x.shape[0] if xla.is_compiling() else None
        return allgather_rows(upstream, rows, **self._where) * self._slope(x)

    def _of_allgather(self, x: tf.Tensor, upstream: tf.Tensor) -> tf.Tensor:
        shape = x.shape if xla.is_compiling() else tf.shape(x, tf.int64)
        # Compiled rows are divided evenly, and a scalar counts as one.
        rows = None if xla.is_compiling() else tf.reduce_prod(shape[:1])
        reduce = reducescatter_rows
        own = _by_parts(lambda part: reduce(part, "sum", rows, **self._where), upstream)
        return tf.reshape(own, shape)

    def _of_broadcast(self, x: tf.Tensor, upstream: tf.Tensor) -> tf.Tensor:
        total = _by_parts(lambda part: self._allreduce(part, "sum"), upstream)
        # Selected in the graph, so that the root and the others keep the same collectives in it.
        return tf.where(self._plan.group.rank == self._plan.root, total, tf.zeros_like(total))

    def _of_alltoall(self, x: tf.Tensor, upstream: tf.Tensor) -> tf.Tensor:
        if xla.is_compiling():
            return alltoall_evenly(upstream, **self._where)
        returned, _ = alltoall(upstream, self._received_splits, **self._where)
        return tf.reshape(returned, tf.shape(x, tf.int64))

    def _slope(self, x: tf.Tensor) -> tf.Tensor | float:
        """The derivative of the reduction over all ranks by this rank's `x`."""
        op = self._plan.op
        if op in ("sum", "mean"):
            return 1 / self._plan.group.size if op == "mean" else 1.0
        if op == "product":
            is_zero = tf.equal(x, 0)
            nonzero = tf.where(is_zero, tf.ones_like(x), x)
            others = self._allreduce(nonzero, "product") / nonzero
            zeros = tf.cast(is_zero, tf.float32)
            return tf.where(self._allreduce(zeros, "sum") > zeros, tf.zeros_like(x), others)
        # Ties share the gradient, as in tf.reduce_max.
        wins = tf.cast(tf.equal(x, self._allreduce(tf.stop_gradient(x), op)), tf.float32)
        return tf.cast(tf.math.divide_no_nan(wins, self._allreduce(wins, "sum")), x.dtype)


def _by_parts(reduce: Callable[[tf.Tensor], tf.Tensor], value: tf.Tensor) -> tf.Tensor:
    """Complex tensors can be moved but not reduced, so their gradients are summed by parts."""
    if value.dtype.is_complex:
        return tf.complex(reduce(tf.math.real(value)), reduce(tf.math.imag(value)))
    return reduce(value)
