"""`push_pull` and the broadcasts."""

from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import tensorflow as tf

import horovod.tensorflow as hvd
from horovod._session import in_session_graph, name_scope
from horovod.tensorflow._ops.arguments import chosen_op
from horovod.tensorflow._ops.calls import collective
from horovod.tensorflow._ops.numbers import Sent

from .. import common
from .compression import Compression

Average, Sum, Adasum = "Average", "Sum", "Adasum"

_HOROVOD_OPS = {Average: hvd.Average, Sum: hvd.Sum}


@collective
def push_pull(
    tensor: Any,
    scope: str = "",
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    op: str | None = None,
    enable_async: bool = False,
) -> tf.Tensor:
    """Gives every rank the average of the ranks' tensors, or their sum.

    Args:
        tensor: of the same shape and dtype on all ranks. `tf.IndexedSlices` are made dense.
        scope: a prefix of the call's name, on which the ranks must agree.
        average: deprecated. True means `op=Average` and False `op=Sum`. Do not pass both.
        device_dense, device_sparse: unused, since Rankwise routes each tensor itself.
        compression: the form in which the tensor travels; see `Compression`.
        op: `Average` (the default) or `Sum`.
        enable_async: must be False.

    Returns:
        The reduced tensor. An average of integers is a true division, and has the dtype float64.

    Example:
        mean_loss = bps.push_pull(loss)
        all_samples = bps.push_pull(samples, op=bps.Sum)
    """
    common.current()
    if enable_async:
        raise ValueError("enable_async=True is not valid: Rankwise trains only synchronously.")
    reduction = chosen_op(op, average) if op is None or average is not None else horovod_op(op)
    name = _call_name(scope, tensor)
    if isinstance(tensor, tf.IndexedSlices):
        tensor = tf.convert_to_tensor(tensor)
    if reduction == hvd.Average and (own := Sent(tensor).tensor).dtype.is_integer:
        tensor, compression = tf.cast(own, tf.float64), Compression.none
    return hvd.allreduce(tensor, op=reduction, compression=compression, name=name)


@collective
def broadcast(
    tensor: Any, root_rank: int, scope: str = "", name: str | None = None, is_variable: bool = True
) -> tf.Tensor:
    """Gives every rank the tensor of `root_rank`.

    Args:
        tensor: a tensor or a variable, of the same shape and dtype on all ranks. It is not changed.
        root_rank: the rank that sends.
        scope: as for `push_pull`.
        name: stands for the tensor's own in the call's name.
        is_variable: unused.

    Returns:
        The root's tensor.

    Example:
        epoch = bps.broadcast(last_epoch, root_rank=0)
    """
    common.current()
    return hvd.broadcast(tensor, root_rank, _call_name(scope, tensor, name))


@collective
def broadcast_variables(variables: Iterable[Any], root_rank: int, scope: str = "") -> Any:
    """Gives variables the values that they have on `root_rank`.

    Args:
        variables: the variables to overwrite. Each rank keeps its own Keras 3 seed state.
        root_rank: as for `broadcast`.
        scope: in a Session, a prefix of the call's name.

    Returns:
        In the graph of a Session, the op to run. Elsewhere the result is not needed.

    Example:
        bps.broadcast_variables(model.variables, root_rank=0)
    """
    common.current()
    with name_scope(scope) if scope and in_session_graph() else nullcontext():
        return hvd.broadcast_variables(variables, root_rank)


def horovod_op(op: object) -> int:
    if isinstance(op, str) and op in _HOROVOD_OPS:
        return _HOROVOD_OPS[op]
    native = ' Only Rankwise\'s own calls take op="adasum".' if op == Adasum else ""
    raise ValueError(f"op={op!r} is not valid. Use bps.Average or bps.Sum.{native}")


def _call_name(scope: str | None, tensor: Any, name: str | None = None) -> str | None:
    """Only a Session needs the tensor's name, since calls match by order elsewhere."""
    if not isinstance(scope, str | None):  # as in a script that has come from `hvd.allreduce`
        raise TypeError(
            f"scope={scope!r} is not text. To choose the reduction, pass op=bps.Average or "
            "op=bps.Sum."
        )
    if name is None and in_session_graph():
        name = getattr(tensor, "name", None)
    return f"{scope or ''}{name or ''}" or None
