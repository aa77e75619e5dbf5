"""Allreduce and reducescatter.

`device_dense` and `device_sparse` are accepted and unused: Rankwise routes each tensor itself.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

import collectives

from ..._internals import may_be_differentiated
from ..._session import call_name
from ...common import job as jobs
from ...common.process_sets import ProcessSet, global_process_set
from ..compression import Compression
from .arguments import Average, Sum, chosen_op, native_compression, op_name, scale
from .calls import (
    as_invalid_argument,
    collective,
    fail_as_non_member,
    is_non_member,
    part_name,
    ready_group,
    with_gradient_times,
)
from .numbers import Sent


@collective
def allreduce(
    tensor: Any,
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
) -> Any:
    """Gives every rank the average of the ranks' tensors, or what `op` says.

    Args:
        tensor: of the same shape and dtype on all ranks. `tf.IndexedSlices` stay sparse, and can
            only be summed or averaged, with no scale factors.
        average: deprecated. True means `op=Average` and False `op=Sum`. Do not pass both.
        device_dense, device_sparse: unused, since Rankwise routes each tensor itself.
        compression: the form in which the tensor travels; see `Compression`.
        op: `Average` (the default), `Sum`, `Adasum`, `Min`, `Max` or `Product`. An integer average
            truncates.
        prescale_factor, postscale_factor: multiply the tensor before and after the reduction.
        name: in a Session, matches the ranks' calls. Elsewhere the ranks must agree on it.
        process_set: the ranks that take part; all by default.
        ignore_name_scope: whether, in a Session, calls match without regard to their name scope.

    Returns:
        The reduced tensor, with the shape and dtype of `tensor`.

    Example:
        mean_loss = hvd.allreduce(loss)
        all_samples = hvd.allreduce(samples, op=hvd.Sum)
    """
    options = chosen_op(op, average), compression, prescale_factor, postscale_factor, process_set
    with call_name(name, "allreduce", tensor, ignore_name_scope) as name:
        return _Allreduce(*options, name).of([tensor])[0]


@collective
def grouped_allreduce(
    tensors: Sequence[Any],
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    name: str | None = None,
) -> list[Any]:
    """Reduces several tensors, which travel together.

    The other arguments are as for `allreduce`.

    Args:
        tensors: a list, which may mix dtypes, and sparse with dense tensors.

    Returns:
        A list of the reduced tensors, in the same order.

    Example:
        loss, accuracy = hvd.grouped_allreduce([loss, accuracy])
    """
    options = chosen_op(op, average), compression, prescale_factor, postscale_factor, process_set
    values = list(tensors)
    if not values:
        return []
    with call_name(name, "grouped_allreduce", values[0], ignore_name_scope) as name:
        return _Allreduce(*options, name).of(values)


class _Allreduce:
    def __init__(
        self,
        op: int,
        compression: Any,
        prescale: float,
        postscale: float,
        process_set: ProcessSet,
        name: str | None,
    ) -> None:
        jobs.current()
        self._op, self._compression = op_name(op), native_compression(compression)
        self._prescale, self._postscale = scale(prescale), scale(postscale)
        self._process_set, self._group, self._name = process_set, ready_group(process_set), name

    def of(self, values: list[Any]) -> list[Any]:
        sent = list(map(Sent, values))
        return list(map(Sent.restored, sent, self._reduced([each.tensor for each in sent])))

    def _reduced(self, values: list[Any]) -> list[Any]:
        if is_non_member(self._group):
            return list(fail_as_non_member(values, self._process_set))
        dense = [value for value in values if not isinstance(value, tf.IndexedSlices)]
        if len(dense) == len(values):
            return self._compressed(dense)
        if self._op not in ("sum", "mean") or (self._prescale, self._postscale) != (1, 1):
            raise NotImplementedError(
                "tf.IndexedSlices can only be summed or averaged, with no scale factors. Make "
                "them dense with tf.convert_to_tensor."
            )
        reduced = iter(self._compressed(dense) if dense else ())
        return [
            self._sparse(value, index) if isinstance(value, tf.IndexedSlices) else next(reduced)
            for index, value in enumerate(values)
        ]

    def _sparse(self, slices: tf.IndexedSlices, index: int) -> tf.IndexedSlices:
        """Reduces slices. Their mean uses true division, so integers become floats."""
        ranks = self._process_set.size() or 1
        rows = with_gradient_times(1 / ranks, slices.values)
        shape = None if slices.dense_shape is None else tf.convert_to_tensor(slices.dense_shape)
        total = collectives.allreduce(
            tf.IndexedSlices(rows, tf.convert_to_tensor(slices.indices), shape),
            "sum",
            group=self._group,
            name=part_name(self._name, index),
        )
        values = total.values / ranks if self._op == "mean" else total.values
        return tf.IndexedSlices(values, total.indices, slices.dense_shape)

    def _compressed(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        if self._compression is None or isinstance(self._compression, str):
            return self._differentiable(tensors)
        sent, contexts = zip(*map(self._compression.compress, tensors), strict=True)
        return list(map(self._compression.decompress, self._differentiable(list(sent)), contexts))

    def _differentiable(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        """Horovod's gradient is the same reduction, which Rankwise's is only for sum and mean."""
        if self._op in ("sum", "mean") or not may_be_differentiated():
            return self._dense(tensors, self._name)

        def gradient(*upstream: Any) -> list[tf.Tensor]:
            dense = list(map(tf.convert_to_tensor, upstream))
            return self._dense(dense, part_name(self._name, "gradient"))

        def forward(*inputs: tf.Tensor) -> Any:
            return self._dense(list(inputs), self._name), gradient

        return list(tf.custom_gradient(forward)(*tensors))

    def _dense(self, tensors: list[tf.Tensor], name: str | None) -> list[tf.Tensor]:
        reduce: Callable[..., Any] = partial(collectives.allreduce, group=self._group, name=name)
        factors = {"prescale": self._prescale, "postscale": self._postscale}
        if isinstance(self._compression, str):
            reduce = partial(reduce, compression=self._compression)
        with as_invalid_argument(TypeError):
            if (self._prescale, self._postscale) == (1, 1) or all(
                tensor.dtype.is_floating for tensor in tensors
            ):
                if len(tensors) == 1:  # Rankwise has a shorter path for a bare tensor
                    return [reduce(tensors[0], self._op, **factors)]
                return list(reduce(tensors, self._op, **factors))
            # Rankwise scales only floats, so integers are scaled here. Reducing an empty tensor
            # with the factors still makes the ranks check that theirs are the same.
            agreed = reduce(tf.zeros([0]), self._op, **factors, name=part_name(name, "factors"))
            with tf.control_dependencies([agreed]):
                sent = [_times(self._prescale, tensor) for tensor in tensors]
            op, divisor = _as_sum(self._op, self._process_set)
            return [_times(self._postscale, total, divisor) for total in reduce(sent, op)]


@collective
def reducescatter(
    tensor: Any,
    device_dense: str = "",
    compression: Any = Compression.none,
    op: int = Average,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> tf.Tensor:
    """Reduces, and gives each rank a consecutive share of the rows. Low ranks take any extra.

    The other arguments are as for `allreduce`.

    Args:
        tensor: has at least one dimension, and the same shape and dtype on all ranks.
        op: `Average` or `Sum`.

    Returns:
        This rank's rows of the reduced tensor.

    Example:
        own_rows = hvd.reducescatter(tf.ones([8, 3]), op=hvd.Sum)  # [4, 3] on 2 ranks
    """
    jobs.current()
    reduction = op_name(op, (Average, Sum))
    native_compression(compression)
    group = ready_group(process_set)
    naming = call_name(name, "reducescatter", tensor, ignore_name_scope)
    own = Sent(tensor)
    tensor = tf.convert_to_tensor(own.tensor)
    if is_non_member(group):
        return own.restored(fail_as_non_member(tensor, process_set, keeps_rows=False))
    prescale, postscale = scale(prescale_factor), scale(postscale_factor)
    sent, context = compression.compress(with_gradient_times(process_set.size() or 1, tensor))
    divisor = 1
    if postscale != 1:
        reduction, divisor = _as_sum(reduction, process_set)
    with naming as name, as_invalid_argument(TypeError):
        rows = collectives.reducescatter(_times(prescale, sent), reduction, group=group, name=name)
    return own.restored(compression.decompress(_times(postscale, rows, divisor), context))


@collective
def grouped_reducescatter(
    tensors: Sequence[Any],
    device_dense: str = "",
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[tf.Tensor]:
    """`reducescatter` of each tensor.

    The other arguments are as for `allreduce`.

    Args:
        tensors: a list of tensors.
        op: `Average` or `Sum`.

    Returns:
        A list of this rank's rows of each, in the same order.

    Example:
        own_kernel, own_bias = hvd.grouped_reducescatter([kernel, bias])
    """
    options = device_dense, compression, op, None, process_set, False
    return [reducescatter(each, *options, prescale_factor, postscale_factor) for each in tensors]


def _as_sum(op: str, process_set: ProcessSet) -> tuple[str, int]:
    """Splits a mean into a sum and a divisor, so that scaled integers are truncated only once."""
    return ("sum", process_set.size() or 1) if op == "mean" else (op, 1)


def _times(factor: float, tensor: tf.Tensor, divisor: int = 1) -> tf.Tensor:
    """Scales a tensor and keeps its dtype, so integers are truncated toward zero."""
    if factor == 1 and divisor == 1:
        return tensor
    wide = tf.float32 if tensor.dtype.is_floating and tensor.dtype.size <= 4 else tf.float64
    return tf.cast(tf.cast(tensor, wide) * factor / divisor, tensor.dtype)
