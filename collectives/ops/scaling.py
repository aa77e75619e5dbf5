"""Scaling, compression and means for libraries that lack them, as TensorFlow ops.

The host collectives do all this inside their own pass over the data. A vendor's tensors may be on
a device, where only TensorFlow can compute.
"""

from functools import partial

import tensorflow as tf

from ..planning.plans import Plan
from ..planning.reductions import Part
from ..planning.routing import Route
from ..tf1.named_ops import placing_helper_ops


def to_wire(part: Part, values: list[tf.Tensor]) -> list[tf.Tensor]:
    if not part.needs_scaling_ops:
        return values
    with placing_helper_ops(part.plan.pg):
        return list(map(partial(_to_wire, part.whole), values, part.routes))


def from_wire(part: Part, results: list[tf.Tensor], values: list[tf.Tensor]) -> list[tf.Tensor]:
    """`values` are those that `to_wire` was given. The results get their dtypes back."""
    if not part.needs_scaling_ops:
        return results
    dtypes = (each.dtype for each in values)
    with placing_helper_ops(part.plan.pg):
        return list(map(partial(_from_wire, part.whole), results, dtypes, part.routes))


def _to_wire(whole: Plan, value: tf.Tensor, route: Route) -> tf.Tensor:
    if not value.dtype.is_floating:
        return value
    factor = whole.prescale * _shrink(route, whole.op, whole.pg.size)
    if factor != 1:
        value = widened(value) * factor
    return tf.cast(value, route.wire_dtype)


def _from_wire(whole: Plan, value: tf.Tensor, dtype: tf.DType, route: Route) -> tf.Tensor:
    if not dtype.is_floating:
        return value
    op, ranks, postscale = whole.op, whole.pg.size, whole.postscale
    divisor = ranks * _shrink(route, op, ranks) if route.wire_op != op else 1
    if (divisor, postscale) != (1, 1):
        value = tf.cast(value, tf.float64 if dtype == tf.float64 else tf.float32)
        value = value if divisor == 1 else value / divisor
        value = value if postscale == 1 else value * postscale
    return tf.cast(value, dtype)


def _shrink(route: Route, op: str, ranks: int) -> float:
    """Keeps the sum behind a mean from overflowing. A power of two, so that it rounds nothing."""
    return 0.5 ** (ranks - 1).bit_length() if route.wire_op != op else 1.0


def widened(value: tf.Tensor) -> tf.Tensor:
    return tf.cast(value, tf.float32) if value.dtype.size < 4 else value
