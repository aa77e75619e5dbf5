"""Builds the ops that match by name, and never communicates. `matcher.py` runs them."""

import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from contextvars import ContextVar
from hashlib import blake2b
from typing import Any

import tensorflow as tf

from devices import ConfigurationError
from devices.internal import HOST_TRANSPORT

from ..graph import nodes, tf_internals, xla
from ..graph.nodes import HOST, device_of, placed
from ..planning.plans import Plan, Signature
from ..runtime.groups import ProcessGroup
from . import call_sites, matcher, runs

# `native/tensorflow/session_ops.h` describes these ops.
OP, JOIN_OP = runs.OP, "RankwiseJoin"

_parts_so_far: ContextVar[int] = ContextVar("parts_so_far", default=0)


def is_building() -> bool:
    """Whether the ops made now are for a Session, also by way of a tf.function."""
    return not tf.executing_eagerly() and not tf.compat.v1.executing_eagerly_outside_functions()


def begin_call() -> None:
    """A call whose tensors take several routes has an op for each, and they need several names."""
    _parts_so_far.set(0)


def placing_helper_ops(pg: ProcessGroup) -> AbstractContextManager[object]:
    """Encloses the ops that go with a collective, such as casts.

    Where the Session chooses the devices, TensorFlow's default may be another rank's.
    """
    is_unknown = pg.has_accelerator and pg.team.own.device is None
    return placed(HOST) if is_unknown and is_building() else nullcontext()


def run(plan: Plan, values: Sequence[tf.Tensor], splits: tf.Tensor | None) -> list[tf.Tensor]:
    """Adds the op to the graph. A barrier has one result, by which a Session can run it."""
    if plan.changes_nothing and plan.operation != "barrier":
        return list(values)
    _prepare(plan)
    node, match = _names(plan.signature)
    match["channel"] = plan.pg.channel.id
    site = call_sites.current()
    with placed(device_of(plan)):
        op = nodes.add_collective(OP, plan, values, splits, site=site, name=node, **match)
    *results, received, number = op.outputs
    if plan.operation == "barrier":
        return [number]
    return results if splits is None else [*results, received]


def join(pg: ProcessGroup) -> tf.Tensor:
    """Waits until all ranks of the group have run it, and gives the global rank that came last.

    Meanwhile this rank takes part in the others' allreduces, and their other collectives fail.
    """
    plan = Plan(pg, Signature("join", None), "barrier", (), pg.vendor is not None)
    _prepare(plan)

    def wait_with(filler: tf.Tensor) -> list[tf.Tensor]:
        """`filler` has 8-byte words, each followed by how often to repeat it."""
        memory = tf.zeros([0])
        if plan.is_on_device:
            memory = tf.bitcast(tf.repeat(filler[::2], filler[1::2]), tf.float32)
        with placed(device_of(plan)):
            op = nodes.add_collective(JOIN_OP, plan, [memory], filler, site=None, name="join")
        return list(op.outputs[-2:])

    with placed(HOST):
        wanted, outcome = wait_with(tf.zeros([0], tf.int64))
        if plan.is_on_device:  # only a graph can fill memory there, so the op asks for it
            _, outcome = tf.while_loop(
                lambda _, last: last < 0, lambda filler, _: wait_with(filler), [wanted, outcome]
            )
        return tf.cast(outcome, tf.int32)


def cond_after(op: tf.Operation, condition: tf.Tensor, *branches: Callable[[], tf.Tensor]) -> Any:
    """A `tf.cond` between later stages of the call that `op` has opened.

    Their names follow from that by which `op` matches, and not from what else the graph holds.
    """
    scope = f"stages_{blake2b(op.get_attr('match'), digest_size=8).hexdigest()}/"
    with ExitStack() as stack:
        # The newer kind would start the devices before the Session's config can choose them.
        if tf.compat.v1.control_flow_v2_enabled():
            tf.compat.v1.disable_control_flow_v2()
            stack.callback(tf.compat.v1.enable_control_flow_v2)
        return tf.cond(condition, *branches, name=scope)


def _prepare(plan: Plan) -> None:
    if xla.is_compiling():
        raise RuntimeError(
            f"{plan.signature.title} cannot be compiled by XLA in a TensorFlow 1 graph, where "
            "collectives match by name. Call it outside the compiled function."
        )
    pg = plan.pg
    requested = pg.team.settings.transport
    if pg.late_binding and requested not in ("auto", HOST_TRANSPORT):
        raise ConfigurationError(
            f"{pg.team.settings.source('transport')} asks for {requested}, but a Session's "
            f"devices are not known while its graph is built. {matcher.HOW_TO_USE_VENDOR}"
        )
    matcher.serve(pg)
    runs.follow()
    if plan.is_on_device:
        # A Session with a config of its own could take another card for the same device name.
        # Once TensorFlow has tied the name to this rank's card, it refuses to.
        tf_internals.context().ensure_initialized()


def _names(signature: Signature) -> tuple[str, dict[str, object]]:
    """The name of the op's node, and the attributes by which the ranks match it."""
    graph = tf.compat.v1.get_default_graph()
    # A gradient's name only describes it, since one op may be differentiated many times.
    name = signature.name if nodes.gradient_of.get() is None else None
    if name:
        node = re.sub(r"[^A-Za-z0-9_.-]", "_", name).lstrip("_-") or signature.function
        match = f"{graph.get_name_scope()}/{name}".removeprefix("/")
        _parts_so_far.set(part := _parts_so_far.get() + 1)
        match += f" (part {part})" if part > 1 else ""
    else:
        node = signature.function
        match = graph.unique_name(node, mark_as_used=False)
    match = call_sites.outer_scope() + match
    return node, {"match": match.encode(errors="backslashreplace"), "is_explicit": bool(name)}
