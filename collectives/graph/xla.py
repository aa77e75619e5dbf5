"""What XLA can compile on which device, and the custom call that it is given."""

from collections.abc import Sequence
from contextvars import ContextVar
from ctypes import byref, c_bool, c_void_p
from typing import Any

import tensorflow as tf

from devices import XlaDevice
from devices.internal import active_job

from ..abi import call_native
from ..planning.plans import NEVER, Plan
from ..runtime import core
from ..runtime.groups import ProcessGroup
from ..runtime.once import once
from ..transport import Transport
from . import order, tf_internals
from .contents import mark_of
from .xla_module import ELEMENT_TYPES, Phase, Value, module

HOST_PLATFORM = "Host"

_OPERATIONS = ("allreduce", "reducescatter", "broadcast", "allgather", "barrier")
_MODULE_VERSION = min(9, tf_internals.NEWEST_MODULE_VERSION)

backward_is_for_host: ContextVar[bool | None] = ContextVar("backward_is_for_host", default=None)
"""Set while the gradient of a compiled call is traced, to what `is_for_host` was for that call."""


def is_compiling() -> bool:
    """Whether ops are for XLA. That includes a backward graph, which TensorFlow builds later."""
    if tf.executing_eagerly():
        return False
    graph = tf.compat.v1.get_default_graph()
    return backward_is_for_host.get() is not None or tf_internals.is_in_xla_context(graph)


def is_for_host(pg: ProcessGroup) -> bool:
    """Whether XLA would compile for the CPU. The scope around the call decides, none inside it."""
    if not pg.has_accelerator:
        return True
    if (known := backward_is_for_host.get()) is not None:
        return known
    scopes: list[object] = []
    has_inner_scope = False
    graph = tf.compat.v1.get_default_graph()
    while graph.building_function:
        stack = tf_internals.device_scopes(graph)
        # TensorFlow marks the graph that calls the compiled function, and not the function's own.
        if tf_internals.is_in_xla_context(graph.outer_graph):
            has_inner_scope |= bool(stack)
        else:
            scopes += stack
        graph = graph.outer_graph
    # A scope inside a function hides the eager one around its call.
    scopes += [
        None if has_inner_scope else tf_internals.context().device_name,
        order.token().device,
    ]
    types = (
        tf.DeviceSpec.from_string(each).device_type for each in scopes if isinstance(each, str)
    )
    return bool(next(filter(None, types)) == "CPU")


def reachable_vendor(pg: ProcessGroup) -> Transport | None:
    """The group's vendor transport, unless it needs a device and XLA compiles for the CPU."""
    vendor = pg.vendor
    is_out_of_reach = vendor and vendor.on_device and is_compiling() and is_for_host(pg)
    return None if is_out_of_reach else vendor


def obstacle(pg: ProcessGroup, uses_vendor: bool) -> str | None:
    """Why a tensor that takes this route cannot be exchanged from compiled code, if it cannot."""
    vendor = pg.vendor if uses_vendor else None
    can_reach = vendor.xla_platform if vendor and vendor.on_device else _xla_device(pg)
    if not can_reach and not is_for_host(pg):
        transport = vendor.name if vendor else "mpi"
        return f"it goes through {transport}, which XLA cannot call on this device"
    try:
        _prepare(pg)
    except RuntimeError as error:
        return str(error)
    return None


def check(plan: Plan, values: Sequence[tf.Tensor]) -> None:
    """Raises if the call cannot be compiled. It then counts as skipped, as for bad arguments."""
    reason = obstacle(plan.pg, plan.uses_vendor)
    if plan.operation not in _OPERATIONS and plan.total_rows is None:
        reason = f"only {', '.join(_OPERATIONS[:-1])} and {_OPERATIONS[-1]} can"
    for label, value in zip(plan.labels, values, strict=True):
        if reason is None and not value.shape.is_fully_defined():
            reason = (
                f"{label} has shape {value.shape} while tracing, which tf.ensure_shape can fix, or "
                "drop_remainder=True if it is the size of the batch that varies"
            )
        if reason is None and value.dtype.name not in ELEMENT_TYPES:
            reason = f"{label} has dtype {value.dtype.name}"
    if reason is not None:
        plan.pg.steps.skip_call(is_tracing=True)
        raise RuntimeError(
            f"{plan.signature.title} cannot run inside jit_compile=True: {reason}. Call it outside "
            "the compiled function, or turn compilation off."
        )


def can_overlap(plan: Plan) -> bool:
    """Whether the allreduce may be a `START` and a `DONE`. The hierarchy does not work in place."""
    return plan.is_on_device and plan.pg.queues_waits and plan.hierarchy_from == NEVER


def custom_call(
    plan: Plan, tensors: Sequence[tf.Tensor], phase: Phase = Phase.WHOLE
) -> list[tf.Tensor]:
    """XLA keeps only the order of data, so the token itself passes through the call."""
    values = [_value(plan, tensor, phase) for tensor in tensors]
    passed = [] if phase is Phase.CONTRIBUTION else list(zip(tensors, values, strict=True))
    platform, is_typed = _prepare(plan.pg)
    token = _token(plan.pg)
    with tf.name_scope(mark_of(plan.pg)):
        last_token = token.read_value()
    *results, next_token = tf_internals.call_module(
        [*(tensor for tensor, _ in passed), last_token],
        version=_MODULE_VERSION,
        module=module(plan.encoded, values, phase, is_typed),
        Tout=[*(tensor.dtype for tensor, _ in passed), token.dtype],
        Sout=[*(value.result_shape for _, value in passed), token.shape],
        platforms=["CPU" if platform == HOST_PLATFORM else platform],
    )
    token.assign(next_token, read_value=False)
    return list(results)


def can_delay(pg: ProcessGroup, tensor: tf.Tensor) -> bool:
    """An XLA without the typed FFI fails at a barrier if the tensor's size depends on data."""
    return bool(tensor.shape.is_fully_defined() or _prepare(pg)[1])


def after_calls_so_far(pg: ProcessGroup, tensor: tf.Tensor) -> tf.Tensor:
    """`tensor`, such that XLA schedules its readers behind the custom calls traced until now."""
    token = tf.stop_gradient(_token(pg).read_value())
    with tensor.graph.gradient_override_map({"XlaOptimizationBarrier": "IdentityN"}):
        delayed, _ = tf_internals.optimization_barrier(tensor, token)
    return delayed


def _value(plan: Plan, tensor: tf.Tensor, phase: Phase) -> Value:
    shape = result_shape = tuple(tensor.shape)
    pg = plan.pg
    if plan.operation == "allgather":
        even_rows = pg.size * (shape[0] if shape else 1)
        result_shape = (even_rows if plan.total_rows is None else plan.total_rows, *shape[1:])
    elif plan.operation == "reducescatter" and shape:
        result_shape = (pg.own_rows(shape[0]), *shape[1:])
    constant = tf.get_static_value(tensor).tobytes() if phase is Phase.CONTRIBUTION else b""
    return Value(tensor.dtype.name, shape, result_shape, constant)


def _token(pg: ProcessGroup) -> Any:
    return order.host_token() if pg.has_accelerator and is_for_host(pg) else order.token()


def _xla_device(pg: ProcessGroup) -> XlaDevice | None:
    """Returns None while the script may use several devices, since only one has the token."""
    return active_job().backend.xla_device() if pg.team.own.device else None


def _prepare(pg: ProcessGroup) -> tuple[str, bool]:
    """The platform that is being compiled for, and whether its target uses the typed FFI."""
    if is_for_host(pg):
        return HOST_PLATFORM, _register(HOST_PLATFORM)
    if device := _xla_device(pg):
        core.library().rankwise_set_xla_copies(c_void_p(device.copy), c_void_p(device.synchronize))
    platform = device.platform if device else pg.vendor and pg.vendor.xla_platform
    assert platform, "`obstacle` has refused the call"
    return platform, _register(platform)


@once
def _register(platform: str) -> bool:
    is_typed = c_bool()
    call_native(core.library().rankwise_register_xla, platform.encode(), byref(is_typed))
    return is_typed.value
