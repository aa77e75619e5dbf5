"""Divides a reduction into parts: one run of the op for each route that its tensors take."""

from dataclasses import replace
from typing import Any, NamedTuple

from ..runtime.groups import ProcessGroup
from ..transport import Transport
from .cache import cached_plans
from .nests import Nest, Sparse, check_reducible
from .plans import ADASUM, NEVER, Plan, Signature
from .routing import Route, allreduce_route, hierarchy_from_bytes, reduction_route


class Part(NamedTuple):
    whole: Plan
    """The call as the script made it."""
    plan: Plan
    """The share of that call which the core is given."""
    indices: list[int]
    """The places of its tensors among the leaves of the call."""
    routes: list[Route]
    needs_scaling_ops: bool = False
    """Whether TensorFlow ops scale and convert the values, in place of the core."""


@cached_plans(lambda planned: len(planned[0].signature.fields))
def plan_allreduce(
    pg: ProcessGroup,
    vendor: Transport | None,
    nest: Nest,
    op: str,
    compression: str | None,
    prescale: float,
    postscale: float,
    name: str | None,
) -> tuple[Plan, list[Part], list[int]]:
    """The call as a whole, the parts that the core reduces, and the places of the other leaves.

    Those are sparse or belong to an Adasum, and take further collectives.

    `vendor` is the group's vendor transport, or None where the caller cannot reach that.
    """
    options = {"op": op, "compression": compression, "prescale": prescale, "postscale": postscale}
    signature = Signature("allreduce", name, (*options.items(), *nest.fields()))
    whole = Plan(pg, signature, "allreduce", (), False, op, compression, prescale, postscale)

    hierarchical = pg.transports.hierarchical
    batches: dict[tuple[object, ...], dict[int, Route]] = {}
    other_indices = []
    for index, kind in enumerate(nest.kinds):
        if kind is None:
            continue
        _check_leaf(kind, nest.label(index), whole)
        if isinstance(kind, Sparse) or op == ADASUM:
            other_indices.append(index)
        else:
            route = allreduce_route(vendor, hierarchical, kind.name, op, compression)
            if _prescales_identity(whole) and not route.uses_vendor and kind.size < 4:
                route = route._replace(wire_dtype="float32")  # as the core widens before it scales
            is_widened = not route.uses_vendor and route.wire_dtype != kind.name
            batch = route.uses_vendor, route.wire_op, route.is_hierarchical, is_widened
            batches.setdefault(batch, {})[index] = route

    parts = [
        plan_part(whole, routes, tuple(map(nest.label, routes)), bool(is_widened))
        for (*_, is_widened), routes in batches.items()
    ]
    if not parts and not other_indices:
        parts = [Part(whole, whole, [], [])]  # nothing to send, but a peer may think otherwise
    return whole, parts, other_indices


def plan_reducescatter(
    pg: ProcessGroup,
    vendor: Transport | None,
    dtype: str,
    op: str,
    is_uneven: bool,
    name: str | None,
) -> Part:
    fields = (("op", op), ("the value", dtype), ("uneven", is_uneven))
    whole = Plan(pg, Signature("reducescatter", name, fields), "reducescatter", op=op)
    route = reduction_route(vendor, "reducescatter", dtype, op)
    return plan_part(whole, {0: route}, ("the value",), is_widened=False)


def plan_scaled_reducescatter(
    pg: ProcessGroup,
    vendor: Transport | None,
    dtype: str,
    op: str,
    compression: str | None,
    prescale: float,
    postscale: float,
    name: str | None,
) -> Part:
    """The core's reducescatter neither scales nor compresses, so TensorFlow's ops do."""
    options = {"op": op, "compression": compression, "prescale": prescale, "postscale": postscale}
    signature = Signature("reducescatter", name, (*options.items(), ("the value", dtype)))
    whole = Plan(pg, signature, "reducescatter", (), False, op, compression, prescale, postscale)
    route = reduction_route(vendor, "reducescatter", dtype, op, compression)
    if compression and not route.uses_vendor and dtype in ("float32", "float64"):
        route = route._replace(wire_dtype=compression)
    return plan_part(whole, {0: route}, ("the value",), is_widened=True)


def _check_leaf(kind: Any, label: str, whole: Plan) -> None:
    dtype = kind.values if isinstance(kind, Sparse) else kind
    check_reducible(dtype, "allreduce", label)
    if isinstance(kind, Sparse) and whole.op not in ("sum", "mean"):
        raise ValueError(
            f"op={whole.op!r} cannot keep {label} sparse. Use 'sum' or 'mean', or make it dense "
            "with tf.convert_to_tensor."
        )
    if whole.op == ADASUM and not dtype.is_floating:
        raise TypeError(
            f"op={ADASUM!r} cannot combine {label}, which has dtype {dtype.name}. Cast it to a "
            "float, or reduce it in a call of its own."
        )
    if whole.is_scaled and not dtype.is_floating:
        raise ValueError(
            f"prescale={whole.prescale} and postscale={whole.postscale} cannot apply to {label}, "
            f"which has dtype {dtype.name}. Cast it to a float, or reduce it in a call of its own."
        )


def _prescales_identity(whole: Plan) -> bool:
    """The core prescales every rank's term, which would change the identity of a joined rank."""
    return whole.prescale != 1 and whole.op not in ("sum", "mean")


def plan_part(
    whole: Plan, routes: dict[int, Route], labels: tuple[str, ...], is_widened: bool
) -> Part:
    """The `routes` differ only in their wire dtypes."""
    route = next(iter(routes.values()))
    is_converted = route.uses_vendor or is_widened
    # A hierarchical allreduce cannot scale.
    cannot_scale = (route.is_hierarchical and whole.is_scaled) or _prescales_identity(whole)
    needs_scaling_ops = is_converted or cannot_scale
    smallest = hierarchy_from_bytes(route, whole.pg.team.settings.hierarchical)
    plan = replace(
        whole,
        labels=labels,
        uses_vendor=route.uses_vendor,
        op=route.wire_op,
        compression=None if is_converted else whole.compression,
        prescale=1.0 if needs_scaling_ops else whole.prescale,
        postscale=1.0 if needs_scaling_ops else whole.postscale,
        hierarchy_from=smallest if route.is_hierarchical else NEVER,
    )
    return Part(whole, plan, list(routes), list(routes.values()), needs_scaling_ops)
