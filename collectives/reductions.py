"""The collectives that compute."""

from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.framework.ops import EagerTensor

from . import emulation, gradients, sparse
from .arguments import (
    Layout,
    Sparse,
    check_choice,
    check_name,
    check_reducible,
    checked_compression,
    checked_scale,
    flatten,
    to_tensor,
    unflatten,
)
from .groups import Group, Link, link_of
from .launch import launch, ready_link
from .plans import Plan, Signature
from .routing import STAGES_FROM_BYTES, Route, allreduce_route, reduction_route, stays_on_host
from .tracing import unconverted
from .transport import DTYPES, REDUCE_OPS, Transport

gradients.register()

_CACHED_PLANS = 1024
# The plans of one-tensor calls, by their arguments. Checking those anew would take a third of a
# small call's time.
_shortcuts: dict[tuple[object, ...], Plan] = {}


class _Step(NamedTuple):
    """The leaves of a call that go through one run of the op."""

    plan: Plan
    indices: list[int]
    routes: list[Route]
    is_emulated: bool = False
    """Whether TensorFlow ops scale and convert the values, in place of the core."""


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
            return launch(known, [values])[0]

    link = ready_link(group)
    with link:
        check_choice("op", op, REDUCE_OPS)
        check_name(name)
        compression = checked_compression(compression)
        prescale = checked_scale("prescale", prescale)
        postscale = checked_scale("postscale", postscale)
        layout, leaves = flatten(values, "allreduce")
        whole, steps, sparse_indices = _plan_allreduce(
            link, link.vendor, layout, op, compression, prescale, postscale, name
        )
    if shortcut and link.is_settled and not steps[0].is_emulated:
        if len(_shortcuts) >= _CACHED_PLANS:
            _shortcuts.clear()
        _shortcuts[shortcut] = steps[0].plan
    for step in steps:
        results = _reduce(step, [leaves[index] for index in step.indices], whole)
        for index, result in zip(step.indices, results, strict=True):
            leaves[index] = result
    if sparse_indices:
        labelled = {layout.label(index): leaves[index] for index in sparse_indices}
        for index, result in zip(sparse_indices, sparse.allreduce(whole, labelled), strict=True):
            leaves[index] = result
    return unflatten(values, layout, leaves)


@lru_cache(maxsize=_CACHED_PLANS)
def _plan_allreduce(
    link: Link,
    vendor: Transport | None,
    layout: Layout,
    op: str,
    compression: str | None,
    prescale: float,
    postscale: float,
    name: str | None,
) -> tuple[Plan, list[_Step], list[int]]:
    """The call as a whole, the steps that carry its dense leaves, and its sparse leaves."""
    options = {"op": op, "compression": compression, "prescale": prescale, "postscale": postscale}
    signature = Signature("allreduce", name, (*options.items(), *layout.fields()))
    whole = Plan(link, signature, "allreduce", (), False, op, compression, prescale, postscale)

    hierarchical = link.transports.hierarchical
    batches: dict[tuple[object, ...], dict[int, Route]] = {}
    sparse_indices = []
    for index, kind in enumerate(layout.kinds):
        if kind is None:
            continue
        _check_leaf(kind, layout.label(index), whole)
        if isinstance(kind, Sparse):
            sparse_indices.append(index)
        else:
            way = allreduce_route(vendor, hierarchical, kind.name, op, compression)
            is_widened = not way.uses_vendor and way.wire_dtype != kind.name
            batch = way.uses_vendor, way.wire_op, way.in_stages, is_widened
            batches.setdefault(batch, {})[index] = way

    steps = [
        _step(whole, routes, tuple(map(layout.label, routes)), bool(is_widened))
        for (*_, is_widened), routes in batches.items()
    ]
    if not steps and not sparse_indices:
        steps = [_Step(whole, [], [])]  # nothing to send, but a peer may think otherwise
    return whole, steps, sparse_indices


def _check_leaf(kind: Any, label: str, whole: Plan) -> None:
    dtype = kind.values if isinstance(kind, Sparse) else kind
    check_reducible(dtype, "allreduce", label)
    if isinstance(kind, Sparse) and whole.op not in ("sum", "mean"):
        raise ValueError(
            f"op={whole.op!r} cannot keep {label} sparse. Use 'sum' or 'mean', or make it dense "
            "with tf.convert_to_tensor."
        )
    if not dtype.is_floating and (whole.prescale, whole.postscale) != (1, 1):
        raise ValueError(
            f"prescale={whole.prescale} and postscale={whole.postscale} cannot apply to {label}, "
            f"which has dtype {dtype.name}. Cast it to a float, or reduce it in a call of its own."
        )


def _step(
    whole: Plan, routes: dict[int, Route], labels: tuple[str, ...], is_widened: bool = False
) -> _Step:
    way = next(iter(routes.values()))
    plan = replace(whole, labels=labels, uses_vendor=way.uses_vendor, op=way.wire_op)
    if way.in_stages:
        plan = replace(plan, hierarchy_from=_stages_from_bytes(whole.link))
    if way.uses_vendor or is_widened:
        plan = replace(plan, compression=None)
    is_scaled = (whole.prescale, whole.postscale) != (1, 1)
    if is_emulated := way.uses_vendor or is_widened or (way.in_stages and is_scaled):
        plan = replace(plan, prescale=1.0, postscale=1.0)
    return _Step(plan, list(routes), list(routes.values()), is_emulated)


def _stages_from_bytes(link: Link) -> int:
    return 0 if link.team.settings.hierarchical else STAGES_FROM_BYTES


def _reduce(
    step: _Step, values: list[tf.Tensor], whole: Plan, splits: tf.Tensor | None = None
) -> list[tf.Tensor]:
    if not step.is_emulated:
        return launch(step.plan, values, splits)
    ranks = whole.link.size
    sent = [
        emulation.to_wire(value, way, whole.op, ranks, whole.prescale)
        for value, way in zip(values, step.routes, strict=True)
    ]
    results = launch(step.plan, sent, splits)
    return [
        emulation.from_wire(result, value.dtype, way, whole.op, ranks, whole.postscale)
        for result, value, way in zip(results, values, step.routes, strict=False)
    ]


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
    dtype = tensor.dtype.name
    fields = (("op", op), ("the value", dtype), ("uneven", own_rows is not None))
    whole = Plan(link, Signature("reducescatter", name, fields), "reducescatter", op=op)
    step = _step(
        whole, {0: reduction_route(link.vendor, "reducescatter", dtype, op)}, ("the value",)
    )
    splits = None if own_rows is None else tf.reshape(own_rows, [1])
    result = _reduce(step, [tensor], whole, splits)[0]

    rows = tensor.shape[0] if tensor.shape.rank else None
    if rows is not None and own_rows is None and not tf.executing_eagerly():
        kept = rows // link.size + (link.rank < rows % link.size)
        result.set_shape([kept, *tensor.shape[1:]])
    return result


@unconverted
def route(dtype: Any, op: str = "sum", *, group: Group | None = None) -> str:
    """One line on which way such an allreduce goes, and whether it crosses host memory."""
    link = link_of(group)
    check_choice("op", op, REDUCE_OPS)
    try:
        name = tf.as_dtype(dtype).name
    except TypeError:
        name = dtype
    check_choice("dtype", name, DTYPES)

    way = allreduce_route(link.vendor, link.transports.hierarchical, name, op)
    carrier = link.transports.carrier(way.uses_vendor)
    text = f"{name} {op}: {carrier.describe()}"
    if link.size == 1:
        return text
    if way.in_stages and (stages := link.transports.stages):
        within = stages.node.carrier(way.uses_vendor).describe()
        staged = (
            f"hierarchical, {within} within nodes and {link.transports.host.describe()} between"
        )
        if smallest := _stages_from_bytes(link):
            staged = f"{carrier.describe()} below {smallest >> 10} KiB, else {staged}"
        text = f"{name} {op}: {staged}"
    if (way.wire_dtype, way.wire_op) != (name, op):
        text += f" as a {way.wire_dtype} {way.wire_op}"
    if carrier.on_device and not way.in_stages:
        text += ", stays on the device"
    else:
        text += ", staged through host memory" if link.has_accelerator else ", in host memory"
    if link.vendor is not None and not way.uses_vendor:
        is_there = stays_on_host(link.vendor, name)
        why = "TensorFlow keeps it there" if is_there else f"{link.vendor.name} cannot do it"
        text += f", because {why}"
    return text
