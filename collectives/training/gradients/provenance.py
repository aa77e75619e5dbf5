"""Tells an optimizer which of its gradients a tape has reduced already.

A tape marks the tensors that it returns. Scripts clip and scale those, which makes new tensors, so
it also marks each variable, as a reason to look closer: at the graph, where there is one, and
otherwise at whether the ranks' values are equal.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import Any

import tensorflow as tf

from ...graph.tf_internals import is_stateful
from ...tf1.training import matches_by_order
from ..combined.dependence import ancestors
from ..keras.internals import set_untracked, tf_variable
from .exchange import Exchange, max_and_agreement
from .lists import as_real
from .options import Options

_MARK = "_rankwise_origin"
_INTEGERS = {2: tf.int16, 4: tf.int32, 8: tf.int64}
_MODULUS = 16_777_213  # The largest prime below 2**24, up to which float32 holds every integer.


class Origin(Enum):
    OWN = auto()
    """The gradient is this rank's, and has yet to be reduced."""
    REDUCED = auto()
    LOCAL = auto()
    """A distributed tape has kept it on this rank, because its variable is local."""
    CHANGED = auto()
    """It was reduced, and then mixed with something that may differ between the ranks."""
    UNKNOWN = auto()


def mark(gradients: Sequence[Any], sources: Sequence[Any], origin: Origin) -> None:
    for gradient in gradients:
        if isinstance(values := _values_of(gradient), tf.Tensor):
            setattr(values, _MARK, origin)
    for source in map(tf_variable, sources):
        if isinstance(source, tf.Variable):
            if origin is not Origin.OWN:
                set_untracked(source, _MARK, (origin, _outermost_graph()))
            elif vars(source).get(_MARK, (None,))[0] is Origin.LOCAL:
                del vars(source)[_MARK]  # Values could not show that this mark is out of date.


def take_origins(gradients: Sequence[Any], variables: Sequence[Any]) -> list[Origin]:
    """The origin of each gradient. It clears the variables' marks."""
    marks = list(map(_take_mark, variables))
    origins = [
        None if gradient is None else _origin(_values_of(gradient), mark)
        for gradient, mark in zip(gradients, marks, strict=True)
    ]
    # A gradient may be None on some ranks only, so it goes the way of the others.
    are_settled = set(origins) <= {None, Origin.REDUCED, Origin.LOCAL}
    return [
        origin or (mark if are_settled or mark is Origin.LOCAL else Origin.OWN)
        for origin, mark in zip(origins, marks, strict=True)
    ]


def is_settled(variable: Any) -> bool:
    """Whether a distributed tape has reduced the variable's gradient, or has kept it local."""
    return _MARK in vars(tf_variable(variable))


def forget(variables: Sequence[Any]) -> None:
    for variable in variables:
        vars(tf_variable(variable)).pop(_MARK, None)


def _values_of(gradient: Any) -> Any:
    return gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient


def _outermost_graph() -> int | None:
    """The identity of the outermost graph that is being traced, or None in eager code."""
    if tf.executing_eagerly():
        return None
    graph = tf.compat.v1.get_default_graph()
    while graph.building_function and graph.outer_graph.building_function:
        graph = graph.outer_graph
    return id(graph)


def _take_mark(variable: Any) -> Origin:
    """A mark from another graph stays, since that graph runs again without being traced."""
    state = vars(tf_variable(variable))
    origin, graph = state.get(_MARK, (Origin.OWN, None))
    if graph == _outermost_graph() and matches_by_order():
        state.pop(_MARK, None)
    return Origin(origin)


def _origin(values: Any, mark: Origin) -> Origin:
    if own_mark := getattr(values, _MARK, None):
        return Origin(own_mark)
    if mark is not Origin.REDUCED:
        return mark
    if not tf.is_symbolic_tensor(values):
        return Origin.UNKNOWN
    sources = list(ancestors([values], lambda each: hasattr(each, _MARK)))
    found = {getattr(each, _MARK) for each in sources if hasattr(each, _MARK)}
    others = [each.op for each in sources if not hasattr(each, _MARK)]
    if Origin.REDUCED in found:
        is_same_everywhere = len(found) == 1 and not any(map(_may_differ, others))
        return Origin.REDUCED if is_same_everywhere or not matches_by_order() else Origin.CHANGED
    if found or any("gradients" in op.name for op in others):  # as `tf.gradients` names its ops
        return Origin.OWN
    if matches_by_order():
        return Origin.UNKNOWN
    # A Session cannot compare the values first. There, scripts accumulate gradients in variables.
    is_stored = any(map(is_stateful, others)) and not any(map(_may_differ, others))
    return Origin.REDUCED if is_stored else Origin.OWN


def _may_differ(op: tf.Operation) -> bool:
    """Whether an op brings in data or random numbers."""
    if op.type.startswith("Placeholder"):
        return bool(op.outputs[0].dtype != tf.resource)
    reads_variable = op.type in ("ReadVariableOp", "VarHandleOp", "VariableV2")
    return (is_stateful(op) and not reads_variable) or "Random" in op.type


def reduce_unless_equal(
    gradients: list[Any],
    variables: Sequence[Any],
    options: Options,
    op: str,
    consume: Callable[[list[Any]], object],
) -> object:
    """Calls `consume` with the gradients, after reducing them by `op` if the ranks' differ."""
    checksums = tf.stack([_checksum(gradient) for gradient in gradients])
    _, are_same = max_and_agreement(checksums, float(_MODULUS), options, "checksums")

    def unchanged() -> None:
        consume(gradients)

    def reduced() -> None:
        Exchange(gradients, variables, replace(options, op=op)).then(consume)

    return tf.cond(are_same, unchanged, reduced)


def _checksum(gradient: Any) -> tf.Tensor:
    """Sums the bits, each times its place. Integers add up alike in any order."""
    values = _values_of(gradient)
    values = as_real(values) if values.dtype.is_complex else values
    parts = [tf.bitcast(values, _INTEGERS[values.dtype.size])]
    parts += [gradient.indices] if isinstance(gradient, tf.IndexedSlices) else []
    bits = tf.concat([tf.cast(tf.reshape(each, [-1]), tf.int64) for each in parts], 0) % _MODULUS
    places = tf.range(tf.size(bits, tf.int64)) % (_MODULUS - 1) + 1
    return tf.cast(tf.reduce_sum(bits * places % _MODULUS) % _MODULUS, tf.float32)
