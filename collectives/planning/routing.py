"""Which way a tensor travels. Pure functions, so that every rank decides alike."""

from typing import NamedTuple

from ..transport import Transport

_HALVES = ("float16", "bfloat16")

# From this size `auto` takes the hierarchy. A smaller call travels in its handshake.
HIERARCHY_FROM_BYTES = 16 << 10


class Route(NamedTuple):
    uses_vendor: bool
    wire_dtype: str
    """The dtype in which the transport is handed the tensor."""
    wire_op: str
    is_hierarchical: bool = False
    """Whether it may go through the hierarchy."""


def reduction_route(
    vendor: Transport | None, operation: str, dtype: str, op: str, compression: str | None = None
) -> Route:
    """Takes the vendor's library if it can do the reduction, perhaps as a scaled sum."""
    if vendor is not None and not stays_on_host(vendor, dtype):
        wire_dtype = dtype
        if _rounds_partial_results(dtype, op):
            wire_dtype = "float32"  # a library would round after every addition
        elif compression and dtype in ("float32", "float64"):
            wire_dtype = compression
        is_float_mean = op == "mean" and "float" in dtype
        for wire_op in (op, "sum") if is_float_mean else (op,):
            if vendor.supports(operation, wire_dtype, wire_op):
                return Route(True, wire_dtype, wire_op)
    return Route(False, dtype, op)


def allreduce_route(
    vendor: Transport | None,
    hierarchical: bool,
    dtype: str,
    op: str,
    compression: str | None = None,
) -> Route:
    """As `reduction_route`, but hierarchical if the group has a hierarchy that gets this right."""
    route = reduction_route(vendor, "allreduce", dtype, op, compression)
    if not hierarchical or (op == "mean" and "float" not in dtype):
        return route  # an integer mean cannot be put together from each node's
    if route.uses_vendor:
        return route._replace(is_hierarchical=True)
    return Route(False, "float32" if _rounds_partial_results(dtype, op) else dtype, op, True)


def hierarchy_from_bytes(route: Route, hierarchical: bool | None) -> int:
    """The size from which a call on this route is hierarchical. The setting None is `auto`.

    A vendor's transport in a hierarchy reaches no other node, so it has no flat allreduce.
    """
    return 0 if hierarchical or route.uses_vendor else HIERARCHY_FROM_BYTES


def _rounds_partial_results(dtype: str, op: str) -> bool:
    return dtype in _HALVES and op not in ("min", "max")


def moves_by_vendor(vendor: Transport | None, operation: str, dtype: str) -> bool:
    if vendor is None or stays_on_host(vendor, dtype):
        return False
    return vendor.supports(operation, dtype, None)


def stays_on_host(vendor: Transport, dtype: str) -> bool:
    """TensorFlow keeps int32 tensors in host memory, whichever device they belong to."""
    return vendor.on_device and dtype == "int32"
