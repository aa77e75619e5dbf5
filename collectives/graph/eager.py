"""Runs a plan eagerly: as an op, or in a call straight to the core where that is quicker."""

from collections.abc import Sequence
from ctypes import byref, c_char, c_size_t, c_void_p
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from ..planning.padding import Padding, padding_for
from ..planning.plans import Plan
from ..runtime import core
from . import callers, nodes, tf_internals, thread_ops
from .nodes import HOST, gradient_of, on_host
from .tf_internals import execute, is_no_tape_recording

# Dispatching an op takes most of a small call's time. Larger results come from the core's pool.
_LARGEST_DIRECT_BYTES = 128 << 10
# The core reads NumPy's arrays itself, which a Python with another object header would defeat.
_CORE_KNOWS_ARRAYS = object.__basicsize__ == 16

# A plan always has values of the same dtypes.
_prepared: WeakKeyDictionary[Plan, tuple[tf.Tensor, Padding | None]] = WeakKeyDictionary()


def run(plan: Plan, values: Sequence[tf.Tensor], splits: tf.Tensor | None) -> list[tf.Tensor]:
    if plan.changes_nothing:
        return list(values)
    callers.name_eager_caller(plan)
    if not plan.pg.has_accelerator:
        return _run_op(plan, values, splits, HOST)
    device = nodes.device_of(plan)
    with tf.device(device):
        return _run_op(plan, values, splits, device)


def allreduce_one(plan: Plan, tensor: Any) -> tf.Tensor:
    """As `run` for one tensor, but a small one on the CPU goes to the core without an op."""
    can_skip_op = (
        _CORE_KNOWS_ARRAYS
        and not (plan.pg.has_accelerator or plan.changes_nothing)
        and is_no_tape_recording()
        and gradient_of.get() is None
        and not tf_internals.is_async()
    )
    value = np.asarray(tf_internals.array_view_of(tensor)) if can_skip_op else None
    if value is None or value.nbytes > _LARGEST_DIRECT_BYTES:
        return run(plan, [tensor], None)[0]
    dtype = tf_internals.dtype_number_of(tensor)
    return tf_internals.EagerTensor(_allreduce_array(plan, value, dtype), tensor.device, dtype)


def allreduce_numbers(plan: Plan, own: NDArray[np.int64]) -> NDArray[np.int64]:
    """Reduces a contiguous array on the host. It leaves TensorFlow's eager runtime unstarted."""
    if not _CORE_KNOWS_ARRAYS:
        with tf_internals.eager_mode():
            return np.asarray(run(plan, [on_host(own)], None)[0])
    _follow_queued_ops()
    return _allreduce_array(plan, own, tf.int64.as_datatype_enum)


def _allreduce_array(plan: Plan, value: NDArray[Any], dtype: int) -> NDArray[Any]:
    callers.name_eager_caller(plan)
    encoded, result = plan.encoded, np.empty_like(value)
    if code := core.library().rankwise_allreduce_array(encoded, len(encoded), dtype, value, result):
        raise _failure(code)
    return result


def _follow_queued_ops() -> None:
    """A call that goes straight to the core must not overtake those of an asynchronous executor."""
    context = tf_internals.context()
    if context.is_async():
        context.executor.wait()


def broadcast_bytes(plan: Plan, buffer: NDArray[np.uint8]) -> None:
    """Fills `buffer` with the root's bytes. It must follow a call of `gather_bytes`."""
    memory = c_void_p(buffer.ctypes.data), c_size_t(buffer.size)
    if code := core.library().rankwise_broadcast_bytes(plan.encoded, len(plan.encoded), *memory):
        raise _failure(code)


def gather_bytes(plan: Plan, own: bytes) -> bytes:
    """Every rank's bytes, end to end. It leaves TensorFlow's eager runtime unstarted."""
    _follow_queued_ops()
    callers.name_eager_caller(plan)
    holder, address, size = c_void_p(), c_void_p(), c_size_t()
    try:
        code = core.library().rankwise_gather_bytes(
            *(plan.encoded, len(plan.encoded), own, c_size_t(len(own))),
            *map(byref, (holder, address, size)),
        )
        if code:
            raise _failure(code)
        return bytes((c_char * size.value).from_address(address.value or 0))
    finally:
        core.library().rankwise_free_bytes(holder)


def _run_op(
    plan: Plan, values: Sequence[tf.Tensor], splits: tf.Tensor | None, device: str
) -> list[tf.Tensor]:
    ops = thread_ops.names_on(device)
    if (prepared := _prepared.get(plan)) is None:
        prepared = _prepared[plan] = on_host(plan.array), padding_for(values)
    encoded, padding = prepared
    if padding is not None:
        return _run_padded(plan, encoded, padding, values, device)
    forward = gradient_of.get()
    if splits is None and forward is None and is_no_tape_recording():
        return execute(ops.plain, encoded, values) or []
    numbers = [_absent(plan) if each is None else each for each in (splits, forward)]
    results, received, _ = execute(ops.full, encoded, *numbers, values)
    if plan.is_on_device:  # where the op has only started the transfer
        results = execute(ops.finish, encoded, results)
    return list(results) if splits is None else [*results, received]


def _run_padded(
    plan: Plan, encoded: tf.Tensor, padding: Padding, values: Sequence[tf.Tensor], device: str
) -> list[tf.Tensor]:
    """A tape records the same ops as without padding, so its order of gradients is the peers'."""
    ops, forward = thread_ops.names_on(device), gradient_of.get()
    absent = _absent(plan)
    numbers = on_host(np.array([0 if forward is None else int(forward), *padding.places], np.int64))
    padded = padding.pad(values, partial(_empty, device))
    with tf_internals.stop_recording():
        started, *others = execute(ops.full, encoded, absent, numbers, padded)
        finished = execute(ops.finish, encoded, started) if plan.is_on_device else started
    started, results = padding.unpad(started), padding.unpad(finished)
    if not is_no_tape_recording():
        record, dtypes = tf_internals.record_gradient, ("T", [each.dtype for each in values])
        record(nodes.OP, [encoded, absent, absent, *values], dtypes, [*started, *others])
        if plan.is_on_device:
            record(nodes.FINISH_OP, [encoded, *started], dtypes, results)
    return results


def _absent(plan: Plan) -> tf.Tensor:
    """Stands for an input that is not given. A tape holds it, and so keeps the group open."""
    zero = on_host(np.int64(0))
    zero.rankwise_group = plan.pg.group
    return zero


@cache
def _empty(device: str, dtype: int) -> tf.Tensor:
    with tf.device(device):
        return tf.constant([], tf.as_dtype(dtype))


def _failure(code: int) -> Exception:
    text = core.library().rankwise_last_failure().decode(errors="replace")
    error: Exception = tf_internals.error_class_of(code)(None, None, text)
    return error
