"""The collectives that compute."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from ..dispatch import (
    checking_arguments,
    contribute,
    dispatch,
    named_process_group,
    ready_process_group,
    start,
)
from ..graph import eager
from ..graph.tf_internals import EagerTensor, context, dtype_number_of, no_autograph
from ..graph.xla import is_compiling, reachable_vendor
from ..planning.nests import check_reducible
from ..planning.plans import ADASUM, ALLREDUCE_OPS, Plan
from ..planning.reductions import (
    Part,
    plan_allreduce,
    plan_reducescatter,
    plan_scaled_reducescatter,
)
from ..runtime.groups import CACHED_PLANS, Group
from ..transport import REDUCE_OPS
from . import adasum, scaling, sparse
from .arguments import (
    check_choice,
    check_name,
    checked_compression,
    checked_scale,
    flatten,
    to_tensor,
    unflatten,
)
from .participation import participation


@no_autograph
def allreduce(
    values: Any,
    op: str = "mean",
    *,
    compression: str | None = None,
    prescale: float = 1.0,
    postscale: float = 1.0,
    group: Group | None = None,
    name: str | None = None,
) -> Any:
    """Gives every rank `postscale * op(prescale * value)`, taken over the ranks' values.

    Args:
        values: a value or any nest of them, which travel together. None passes through, and
            `tf.IndexedSlices` stay sparse.
        op: `mean`, `sum`, `min`, `max`, `product` or `adasum`. An integer mean truncates toward
            zero. Adasum adds orthogonal tensors and averages parallel ones, and takes dense floats.
        compression: `float16` or `bfloat16`, the dtype in which wider floats travel.
        prescale, postscale: factors for floats, applied before and after.
        group: the ranks that take part; all by default.
        name: shown in errors. Ranks must agree on it.

    Returns:
        The same nest of tensors, each with its value's dtype and shape.

    Example:
        totals = collectives.allreduce({"loss": loss, "samples": 32}, "sum")
    """
    if step := participation.get():

        def run(own: Any) -> Any:
            return Allreduce(own, op, compression, prescale, postscale, group, name).run()

        return step.reduce(values, op, group, run)
    if type(values) is not EagerTensor or not context().executing_eagerly():
        return Allreduce(values, op, compression, prescale, postscale, group, name).run()

    # Checking the arguments anew would take a third of a small call's time.
    known: dict[object, Plan] = named_process_group(group).caches.setdefault(allreduce, {})
    key = dtype_number_of(values), op, compression, prescale, postscale, name
    try:
        plan = known.get(key)
    except TypeError:  # an argument is unhashable, and the checks below will name it
        plan = None
    if plan is not None:
        return eager.allreduce_one(plan, values)
    call = Allreduce(values, op, compression, prescale, postscale, group, name)
    if plan := call.reusable_plan():
        if len(known) >= CACHED_PLANS:
            known.clear()
        known[key] = plan
    return call.run()


class Allreduce:
    """One call of `allreduce`, checked and routed, which is then run, started or contributed to."""

    def __init__(
        self,
        values: Any,
        op: str,
        compression: str | None = None,
        prescale: float = 1.0,
        postscale: float = 1.0,
        group: Group | None = None,
        name: str | None = None,
    ) -> None:
        self._values = values
        with checking_arguments(group) as pg:
            check_choice("op", op, ALLREDUCE_OPS)
            check_name(name)
            compression = checked_compression(compression)
            prescale = checked_scale("prescale", prescale)
            postscale = checked_scale("postscale", postscale)
            self._nest, self._leaves = flatten(values, "allreduce")
            self._whole, self._parts, self._other_indices = plan_allreduce(
                pg, reachable_vendor(pg), self._nest, op, compression, prescale, postscale, name
            )

    def reusable_plan(self) -> Plan | None:
        """For an eager call of one tensor, the plan with which any call like it can be made."""
        if self._other_indices:
            return None
        [part] = self._parts
        return None if part.needs_scaling_ops else part.plan

    def run(self) -> Any:
        for part in self._parts:
            self._put(part.indices, _run(part, self._take(part.indices)))
        self._reduce_others()
        return unflatten(self._values, self._nest, self._leaves)

    def start(self) -> Callable[[], Any]:
        """Returns a function that gives the result. Until it is called, a device computes on."""
        started = [(part.indices, _start(part, self._take(part.indices))) for part in self._parts]
        self._reduce_others()

        def finish() -> Any:
            for indices, results in started:
                self._put(indices, results())
            return unflatten(self._values, self._nest, self._leaves)

        return finish

    def contribute(self) -> None:
        """Sends unscaled integer constants whose result only the other ranks need."""
        for part in self._parts:
            contribute(part.plan, self._take(part.indices))

    def _reduce_others(self) -> None:
        if indices := self._other_indices:
            reduce = adasum.allreduce if self._whole.op == ADASUM else sparse.allreduce
            labelled = {self._nest.label(index): self._leaves[index] for index in indices}
            self._put(indices, reduce(self._whole, labelled))

    def _take(self, indices: list[int]) -> list[Any]:
        return [self._leaves[index] for index in indices]

    def _put(self, indices: list[int], results: list[Any]) -> None:
        for index, result in zip(indices, results, strict=True):
            self._leaves[index] = result


@no_autograph
def reducescatter(
    value: Any, op: str = "mean", *, group: Group | None = None, name: str | None = None
) -> tf.Tensor:
    """Reduces like `allreduce`, and gives each rank its share of the result's rows.

    Args:
        value: a tensor with at least one dimension, of the same shape on all ranks.
        op, group, name: as for `allreduce`.

    Returns:
        This rank's consecutive rows. If they do not divide evenly, the low ranks get one more.

    Example:
        own_rows = collectives.reducescatter(tf.ones([8, 3]), "sum")  # [4, 3] on 2 ranks
    """
    return reducescatter_rows(value, op, None, group, name)


def reducescatter_rows(
    value: Any, op: str, own_rows: tf.Tensor | None, group: Group | None, name: str | None
) -> tf.Tensor:
    """As `reducescatter`, but each rank may say how many rows it keeps."""
    with checking_arguments(group) as pg:
        check_choice("op", op, REDUCE_OPS)
        check_name(name)
        tensor = to_tensor(value, "reducescatter")
        check_reducible(tensor.dtype, "reducescatter", "the value")
    part = plan_reducescatter(
        pg, reachable_vendor(pg), tensor.dtype.name, op, own_rows is not None, name
    )
    splits = None if own_rows is None else tf.reshape(own_rows, [1])
    result = _run(part, [tensor], splits)[0]

    rows = tensor.shape[0] if tensor.shape.rank else None
    if rows is not None and own_rows is None and not tf.executing_eagerly():
        result.set_shape([pg.own_rows(rows), *tensor.shape[1:]])
    return result


def start_reducescatter(
    tensor: tf.Tensor,
    op: str,
    *,
    compression: str | None,
    prescale: float,
    postscale: float,
    group: Group | None,
    name: str | None,
) -> Callable[[], tf.Tensor]:
    """As `Allreduce.start`, for one tensor of floats and arguments that have been checked."""
    pg = ready_process_group(group)
    part = plan_scaled_reducescatter(
        pg, reachable_vendor(pg), tensor.dtype.name, op, compression, prescale, postscale, name
    )
    if is_compiling():  # XLA overlaps only a call that works in place.
        [result] = _run(part, [tensor])
        return lambda: result
    finish = _start(part, [tensor])
    return lambda: finish()[0]


def _run(part: Part, values: list[tf.Tensor], splits: tf.Tensor | None = None) -> list[tf.Tensor]:
    results = dispatch(part.plan, scaling.to_wire(part, values), splits)
    return scaling.from_wire(part, results, values)


def _start(part: Part, values: list[tf.Tensor]) -> Callable[[], list[tf.Tensor]]:
    finish = start(part.plan, scaling.to_wire(part, values))
    return lambda: scaling.from_wire(part, finish(), values)
