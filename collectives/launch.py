"""Runs a plan as a TensorFlow op, eagerly or in the graph that is being traced."""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import replace
from functools import cache
from threading import get_ident
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import core
from tensorflow.python.eager.context import context as _context
from tensorflow.python.framework import op_def_library
from tensorflow.python.util import tf_stack

from devices.source_lines import script_line

from . import core as native
from . import order, threads, xla
from .groups import Group, Link, link_of, settle
from .plans import Plan
from .transport import call_native

# `native/tensorflow_op.cc` says how they differ.
OP, PLAIN_OP, FINISH_OP = "RankwiseCollective", "RankwisePlainCollective", "RankwiseFinish"

gradient_of: ContextVar[tf.Tensor | None] = ContextVar("gradient_of", default=None)
"""The number of the call whose gradient is being computed."""

call_native(native.library().rankwise_register_ops)


def ready_link(group: Group | None) -> Link:
    """The link that a call in `group` goes through."""
    link = link_of(group)
    if not link.is_settled:
        if tf.executing_eagerly():
            settle(link)
        else:
            link.has_traced = True
    return link


def launch(
    plan: Plan, values: Sequence[tf.Tensor], splits: tf.Tensor | None = None
) -> list[tf.Tensor]:
    """One result per value. With `splits`, the received splits follow."""
    if plan.changes_nothing:
        return list(values)
    if not plan.link.has_accelerator:
        return _launch(plan, values, splits)
    # TensorFlow copies in whatever lives elsewhere.
    device = plan.link.team.own.device
    with tf.device(_prepared(device.tf_name) if plan.is_on_device and device else "/device:CPU:0"):
        return _launch(plan, values, splits)


@cache
def _prepared(device_name: str) -> str:
    device_type = tf.DeviceSpec.from_string(device_name).device_type
    call_native(native.library().rankwise_register_device, device_type.encode())
    return device_name


def _launch(plan: Plan, values: Sequence[tf.Tensor], splits: tf.Tensor | None) -> list[tf.Tensor]:
    forward = gradient_of.get()
    is_eager = _context().executing_eagerly()
    if not is_eager:
        plan = replace(plan, source=_traced_line())
    elif get_ident() != threads.MAIN_THREAD:
        threads.name_eager_caller(plan.signature.name)
    if is_eager and splits is None and forward is None and pywrap_tfe.TFE_Py_TapeSetIsEmpty():
        return _execute(PLAIN_OP, plan.eager_tensor, values) or []
    if xla.is_compiling():
        return _compile(plan, values)

    numbers = [_on_host(np.int64(0)) if each is None else each for each in (splits, forward)]
    if is_eager:
        results, received, _ = _execute(OP, plan.eager_tensor, *numbers, values)
    else:
        *results, received, _ = _add_to_graph(plan, values, *numbers)
    if plan.is_on_device:
        results = _finished(plan, results)
    return results if splits is None else [*results, received]


def _traced_line() -> str:
    frames = list(tf_stack.extract_stack())  # which, unlike Python's, sees through AutoGraph
    return script_line((each.filename, each.lineno) for each in frames[::-1]) or "a tf.function"


def _on_host(value: object) -> tf.Tensor:
    """A constant that the kernel reads itself. On a device it would be copied back every step."""
    with tf.device("/device:CPU:0"):
        return tf.constant(value)


def _execute(op: str, *inputs: object) -> Any:
    """The call that TensorFlow's generated op wrappers make. It also records the op on any tape."""
    try:
        return pywrap_tfe.TFE_Py_FastPathExecute(_context(), op, None, *inputs)
    except core._NotOkStatusException as failure:
        raise core._status_to_exception(failure) from None


def _add_to_graph(
    plan: Plan, values: Sequence[tf.Tensor], splits: tf.Tensor, forward: tf.Tensor
) -> list[tf.Tensor]:
    with plan.link:
        _check_not_session(plan.signature.title)
    keeps_rows = plan.operation in ("allreduce", "broadcast")
    shapes = [x.shape if keeps_rows else tf.TensorShape([None]) + x.shape[1:] for x in values]
    with order.next_turn() as turn:
        op = _add_op(OP, plan, values, [*shapes, [None], []], splits=splits, gradient_of=forward)
        turn.append(op)
    return list(op.outputs)


def _finished(plan: Plan, results: list[tf.Tensor]) -> list[tf.Tensor]:
    """On a device the op only starts the transfer. This waits for it, outside the op's turn."""
    if tf.executing_eagerly():
        return list(_execute(FINISH_OP, plan.eager_tensor, results))
    return list(_add_op(FINISH_OP, plan, results, [each.shape for each in results]).outputs)


def _add_op(
    op_type: str, plan: Plan, values: Sequence[tf.Tensor], shapes: list[Any], **inputs: tf.Tensor
) -> tf.Operation:
    _, _, op, _ = op_def_library._apply_op_helper(
        op_type, name=plan.operation, plan=_on_host(plan.encoded), values=list(values), **inputs
    )
    for output, shape in zip(op.outputs, shapes, strict=True):
        output.set_shape(shape)
    tf.__internal__.record_gradient(op_type, op.inputs, ("T", op.get_attr("T")), list(op.outputs))
    return op


def _compile(plan: Plan, values: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    from .gradients import of_compiled_call  # which imports this module

    with plan.link:
        _check_not_session(plan.signature.title)
        xla.check(plan, values)
    if not values:
        return xla.custom_call(plan, values)

    def forward(*inputs: tf.Tensor) -> Any:
        results = xla.custom_call(plan, inputs)
        return results, of_compiled_call(plan, inputs, order.turns_so_far())

    return list(tf.custom_gradient(forward)(*values))


def _check_not_session(title: str) -> None:
    if not tf.compat.v1.executing_eagerly_outside_functions():
        raise RuntimeError(
            f"{title} was called in a TensorFlow 1 graph, whose ops run in no fixed order. "
            "Leave eager execution on, and use tf.function."
        )
