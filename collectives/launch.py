"""Runs a plan as a TensorFlow op, eagerly or in the graph that is being traced."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context, core
from tensorflow.python.framework import op_def_library
from tensorflow.python.ops import control_flow_util

from . import core as native
from . import order
from .groups import Group, Link, link_of, settle
from .plans import Plan
from .transport import call_native

OP, SPLIT_OP = "RankwiseCollective", "RankwiseSplitCollective"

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
    with device_scope(plan):
        return _launch(plan, values, splits)


def device_scope(plan: Plan) -> AbstractContextManager[object]:
    """Where a plan's op must run. TensorFlow copies in whatever lives elsewhere."""
    link = plan.link
    if not link.has_accelerator:
        return nullcontext()
    device = link.team.own.device
    on_device = plan.uses_vendor and link.vendor is not None and link.vendor.on_device
    scope: AbstractContextManager[object] = tf.device(
        device.tf_name if on_device and device else "/device:CPU:0"
    )
    return scope


def _launch(plan: Plan, values: Sequence[tf.Tensor], splits: tf.Tensor | None) -> list[tf.Tensor]:
    if not tf.executing_eagerly():
        return _add_to_graph(plan, values, splits)
    # The call that TensorFlow's generated op wrappers make. It also records the op on any tape.
    execute = pywrap_tfe.TFE_Py_FastPathExecute
    try:
        if splits is None:
            return execute(context.context(), OP, None, plan.eager_tensor, values) or []
        results, received = execute(
            context.context(), SPLIT_OP, None, plan.eager_tensor, splits, values
        )
    except core._NotOkStatusException as failure:
        raise core._status_to_exception(failure) from None
    return [*results, received]


def _add_to_graph(
    plan: Plan, values: Sequence[tf.Tensor], splits: tf.Tensor | None
) -> list[tf.Tensor]:
    graph = tf.compat.v1.get_default_graph()
    with plan.link:
        _check_graph(graph, plan.signature.title)
    inputs = {"plan": tf.constant(plan.encoded), "values": list(values)}
    if splits is not None:
        inputs["splits"] = splits
    with order.next_turn() as turn:
        _, _, op, _ = op_def_library._apply_op_helper(
            OP if splits is None else SPLIT_OP, name=plan.signature.function, **inputs
        )
        turn.append(op)

    results = list(op.outputs)
    for value, result in zip(values, results, strict=False):
        keeps_rows = plan.operation in ("allreduce", "broadcast")
        result.set_shape(value.shape if keeps_rows else [None] + value.shape[1:])  # noqa: RUF005
    if splits is not None:
        results[-1].set_shape([None])
    record_gradient(op, results)
    return results


def record_gradient(op: Any, results: list[tf.Tensor]) -> None:
    """Shows the op to a tape that is open inside the traced function."""
    tf.__internal__.record_gradient(op.type, op.inputs, ("T", op.get_attr("T")), results)


def _check_graph(graph: tf.Graph, title: str) -> None:
    if not tf.compat.v1.executing_eagerly_outside_functions():
        raise RuntimeError(
            f"{title} was called in a TensorFlow 1 graph, whose ops run in no fixed order. "
            "Leave eager execution on, and use tf.function."
        )
    if control_flow_util.GraphOrParentsInXlaContext(graph):
        raise RuntimeError(
            f"{title} cannot run inside jit_compile=True. Call it outside the compiled function."
        )
