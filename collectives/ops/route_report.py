"""Puts a route into words."""

from typing import Any

import tensorflow as tf

from ..graph.tf_internals import no_autograph
from ..planning.plans import ADASUM, ALLREDUCE_OPS
from ..planning.routing import (
    Route,
    allreduce_route,
    hierarchy_from_bytes,
    moves_by_vendor,
    stays_on_host,
)
from ..runtime.groups import Group, ProcessGroup, process_group_of
from ..transport import DTYPES
from .arguments import check_choice


@no_autograph
def route(dtype: Any, op: str = "sum", *, group: Group | None = None) -> str:
    """Says which way an allreduce goes, and whether it crosses host memory. It sends nothing.

    Args:
        dtype: the tensor's dtype, or its name.
        op, group: as for `allreduce`.

    Returns:
        One line, for people to read.

    Example:
        print(collectives.route("float32"))  # float32 sum: mpi (shared memory, ...)
    """
    pg = process_group_of(group)
    check_choice("op", op, ALLREDUCE_OPS)
    try:
        name = tf.as_dtype(dtype).name
    except TypeError:
        name = dtype
    if op == ADASUM:
        check_choice("dtype", name, [each for each in DTYPES if "float" in each])
        way = Route(moves_by_vendor(pg.vendor, "alltoall", name), name, op)
    else:
        check_choice("dtype", name, DTYPES)
        way = allreduce_route(pg.vendor, pg.transports.hierarchical, name, op)
    text = f"{name} {op}: {_transports(pg, way)}"
    if pg.size == 1:
        return text
    if (way.wire_dtype, way.wire_op) != (name, op):
        text += f" as a {way.wire_dtype} {way.wire_op}"
    text += f", {_memory(pg, way)}"
    if pg.vendor is not None and not way.uses_vendor:
        is_there = stays_on_host(pg.vendor, name)
        why = "TensorFlow keeps it there" if is_there else f"{pg.vendor.name} cannot do it"
        text += f", because {why}"
    return text


def _transports(pg: ProcessGroup, way: Route) -> str:
    flat: str = pg.transports.for_route(way.uses_vendor).describe()
    if not way.is_hierarchical:
        return flat
    within = flat if way.uses_vendor else pg.transports.host.describe_within_nodes()
    between = pg.transports.host.describe()
    hierarchical = f"hierarchical, {within} within nodes and {between} between"
    smallest = hierarchy_from_bytes(way, pg.team.settings.hierarchical)
    return f"{flat} below {smallest >> 10} KiB, else {hierarchical}" if smallest else hierarchical


def _memory(pg: ProcessGroup, way: Route) -> str:
    if pg.transports.for_route(way.uses_vendor).on_device and not way.is_hierarchical:
        return "stays on the device"
    return "staged through host memory" if pg.has_accelerator else "in host memory"
