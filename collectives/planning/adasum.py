"""Plans the calls of which one Adasum is made."""

from dataclasses import replace
from typing import NamedTuple

from ..runtime.groups import ProcessGroup
from ..transport import Transport
from .cache import cached_plans
from .plans import Plan
from .reductions import plan_part
from .routing import allreduce_route, moves_by_vendor


class Stages(NamedTuple):
    """The calls that may follow the opening. The reductions take float64."""

    alltoall: Plan
    sum: Plan
    max: Plan
    allgather: Plan


def wire_dtype_of(dtype: str, whole: Plan) -> str:
    """The dtype to which a tensor is rounded before it travels."""
    if dtype in ("float32", "float64"):
        return whole.compression or dtype
    return "float32" if whole.is_scaled else dtype  # A half might overflow between the scales.


@cached_plans(lambda plan: len(plan.labels))
def plan_opening(pg: ProcessGroup, whole: Plan, labels: tuple[str, ...]) -> Plan:
    """The allreduce on the host in which the ranks compare the call."""
    witnesses = tuple(f"an empty stack of {label}" for label in labels)
    return Plan(pg, whole.signature, "allreduce", witnesses, op=whole.op)


@cached_plans(lambda stages: len(stages.sum.signature.fields))
def plan_stages(pg: ProcessGroup, vendor: Transport | None, opening: Plan, dtype: str) -> Stages:
    """`dtype` is that in which the tensors travel."""
    signature = opening.signature._replace(fields=())
    stage = Plan(pg, signature, "allreduce", opened_by=opening.opened_by or opening.digest)

    def movement(operation: str) -> Plan:
        by_vendor = moves_by_vendor(vendor, operation, dtype)
        whole = replace(stage, operation=operation, labels=("the slices",), total_rows=pg.size)
        return replace(whole, uses_vendor=by_vendor)

    def reduction(op: str) -> Plan:
        route = allreduce_route(vendor, pg.transports.hierarchical, "float64", op)
        return plan_part(replace(stage, op=op), {0: route}, ("the sums",), is_widened=False).plan

    return Stages(movement("alltoall"), reduction("sum"), reduction("max"), movement("allgather"))
