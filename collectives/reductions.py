"""The collectives that compute."""

from typing import Any

import tensorflow as tf
from tensorflow.python.framework.ops import EagerTensor

from . import direct, gradients, sparse
from .arguments import (
    check_choice,
    check_name,
    check_reducible,
    checked_compression,
    checked_scale,
    flatten,
    to_tensor,
    unflatten,
)
from .groups import Group
from .launch import launch, ready_link
from .plans import Plan
from .reduction_steps import CACHED_PLANS, plan_allreduce, plan_reducescatter
from .tracing import unconverted
from .transport import REDUCE_OPS

gradients.register()

# The plans of one-tensor calls, by their arguments. Checking those anew would take a third of a
# small call's time.
_shortcuts: dict[tuple[object, ...], Plan] = {}


@unconverted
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
        op: `mean`, `sum`, `min`, `max` or `product`. An integer mean truncates toward zero.
        compression: `float16` or `bfloat16`, the dtype in which wider floats travel.
        prescale, postscale: factors for floats, applied before and after.
        group: the ranks that take part; all by default.
        name: shown in errors. Ranks must agree on it.
    """
    shortcut = None
    if type(values) is EagerTensor:
        shortcut = group, values._datatype_enum(), op, compression, prescale, postscale, name
        try:
            known = _shortcuts.get(shortcut)
        except TypeError:  # an unhashable argument, which the checks below will name
            known = None
        if known is not None and known.link.is_open:
            result = direct.try_allreduce(known, values)
            return launch(known, [values])[0] if result is None else result

    link = ready_link(group)
    with link:
        check_choice("op", op, REDUCE_OPS)
        check_name(name)
        compression = checked_compression(compression)
        prescale = checked_scale("prescale", prescale)
        postscale = checked_scale("postscale", postscale)
        layout, leaves = flatten(values, "allreduce")
        whole, steps, sparse_indices = plan_allreduce(
            link, link.vendor, layout, op, compression, prescale, postscale, name
        )
    if shortcut and link.is_settled and not steps[0].is_emulated:
        if len(_shortcuts) >= CACHED_PLANS:
            _shortcuts.clear()
        _shortcuts[shortcut] = steps[0].plan
    for step in steps:
        results = step.run([leaves[index] for index in step.indices])
        for index, result in zip(step.indices, results, strict=True):
            leaves[index] = result
    if sparse_indices:
        labelled = {layout.label(index): leaves[index] for index in sparse_indices}
        for index, result in zip(sparse_indices, sparse.allreduce(whole, labelled), strict=True):
            leaves[index] = result
    return unflatten(values, layout, leaves)


@unconverted
def reducescatter(
    value: Any, op: str = "mean", *, group: Group | None = None, name: str | None = None
) -> tf.Tensor:
    """Reduces like `allreduce`, and gives each rank its run of rows. Low ranks take any extra."""
    return reducescatter_rows(value, op, None, group, name)


def reducescatter_rows(
    value: Any, op: str, own_rows: tf.Tensor | None, group: Group | None, name: str | None
) -> tf.Tensor:
    """As `reducescatter`, but each rank may say how many rows it keeps."""
    link = ready_link(group)
    with link:
        check_choice("op", op, REDUCE_OPS)
        check_name(name)
        tensor = to_tensor(value, "reducescatter")
        check_reducible(tensor.dtype, "reducescatter", "the value")
    step = plan_reducescatter(link, tensor.dtype.name, op, own_rows is not None, name)
    splits = None if own_rows is None else tf.reshape(own_rows, [1])
    result = step.run([tensor], splits)[0]

    rows = tensor.shape[0] if tensor.shape.rank else None
    if rows is not None and own_rows is None and not tf.executing_eagerly():
        kept = rows // link.size + (link.rank < rows % link.size)
        result.set_shape([kept, *tensor.shape[1:]])
    return result
