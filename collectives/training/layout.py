"""How the combined batch of one step is laid out over the ranks, and sums over that batch.

One convention holds throughout a step: a scalar stands for the mean of the ranks' scalars, each
weighted by its rank's `share`. That is true of a mean over a rank's own samples and of a value that
all ranks hold alike. Backpropagation starts from `share`, and the ranks' gradients are summed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from ..ops.arguments import to_tensor
from ..ops.movement import allgather_rows
from ..ops.reductions import Allreduce
from ..planning.plans import ADASUM
from ..runtime.groups import Group, process_group_of

_COPYING_OPS = ("Cast", "Identity", "ExpandDims", "Squeeze", "PlaceholderWithDefault")


def leaves_of(batch: Any) -> list[Any]:
    return [leaf for leaf in tf.nest.flatten(batch) if leaf is not None]


def counting_leaf(batch: Any) -> int:
    """The index of the leaf whose rows are the samples: the first target, or the first input."""
    has_targets = isinstance(batch, tuple) and bool(leaves_of(batch[1:2]))
    return len(leaves_of(batch[0])) if has_targets else 0


class Layout:
    """The sizes of all ranks' batches, and the collectives that respect them.

    Args:
        group: the ranks that take the step.
        batch: this rank's batch, or its stand-in.
        rows: for each rank, its number of samples and then the rows of each leaf, in float64. They
            are zero for an idle rank. None means that all ranks have batches of one static shape.
    """

    def __init__(self, group: Group | None, batch: Any, rows: tf.Tensor | None) -> None:
        self.group, self.pg = group, process_group_of(group)
        self._leaves, self._counting_leaf, self._rows = leaves_of(batch), counting_leaf(batch), rows
        self.batch = batch
        self.is_even = rows is None
        self.share: Any = 1 / self.pg.size
        """This rank's fraction of the samples."""
        self.is_active: Any = True
        """Whether this rank has samples."""
        self.script_calls = 0
        """How many collectives the script's own code has called in this step."""
        self.gathered_shapes: list[tf.TensorShape] = []
        """Those of the tensors whose rows were gathered, which decides if XLA can be used."""
        if rows is not None:
            self.share = rows[self.pg.rank, 0] / tf.reduce_sum(rows[:, 0])
            self.is_active = rows[self.pg.rank, 0] > 0

    # What the handshake has told every rank already

    def leaf_index(self, tensor: Any) -> int | None:
        """The leaf of the batch that `tensor` is, but for casts and axes of length 1."""
        while True:
            for index, leaf in enumerate(self._leaves):
                if leaf is tensor:
                    return index
            if not tf.is_symbolic_tensor(tensor) or tensor.op.type not in _COPYING_OPS:
                return None
            tensor = tensor.op.inputs[0]

    def total_rows(self, leaf: int | None = None) -> Any:
        """The rows of one leaf on all ranks together. By default, the number of samples."""
        index = self._counting_leaf if leaf is None else leaf
        if self._rows is not None:
            return tf.reduce_sum(self._rows[:, 1 + index])
        return float(self.pg.size * (self._leaves[index].shape[:1].num_elements() or 1))

    def fraction_of_rows(self, leaf: int) -> Any:
        if self._rows is None:
            return self.share
        return tf.math.divide_no_nan(self._rows[self.pg.rank, 1 + leaf], self.total_rows(leaf))

    def is_first_active(self) -> Any:
        """Whether this is the lowest rank that has samples."""
        if self._rows is None:
            return self.pg.rank == 0
        return self.is_active & (tf.reduce_sum(self._rows[: self.pg.rank, 0]) == 0)

    # Making an idle rank count for nothing. These select, since a stand-in may well give NaN.

    def if_active(self, value: tf.Tensor, otherwise: Any = 0) -> tf.Tensor:
        if self.is_even:
            return value
        return tf.where(self.is_active, value, tf.cast(otherwise, value.dtype))

    def counted(self, value: Any) -> Any:
        """A term of a sum over the ranks, which may be sparse or None."""
        if value is None or self.is_even:
            return value
        if isinstance(value, tf.IndexedSlices):  # A row of zeros would still be updated.
            values, indices = map(self.counted_rows, (value.values, value.indices))
            return tf.IndexedSlices(values, indices, value.dense_shape)
        return self.if_active(value)

    def counted_rows(self, rows: tf.Tensor) -> tf.Tensor:
        if self.is_even:
            return rows
        return rows[: tf.shape(rows)[0] * tf.cast(self.is_active, tf.int32)]

    def _received(self, result: Any) -> Any:
        """Keeps what an idle rank computes from a collective's result out of its gradient."""
        if isinstance(result, tf.Tensor) and result.dtype.is_floating and not self.is_even:
            return tf.where(self.is_active, result, tf.stop_gradient(result))
        return result

    # Collectives

    def as_mean(self, term: tf.Tensor, fraction: Any = 1.0) -> tf.Tensor:
        """The scalar that stands for the sum of each rank's `term` times its `fraction`."""
        if not (tf.is_tensor(fraction) or tf.is_tensor(self.share)):
            return term if fraction == self.share else term * (fraction / self.share)
        factor = tf.math.divide_no_nan(*(tf.cast(x, tf.float64) for x in (fraction, self.share)))
        return term * tf.cast(factor, term.dtype)

    def weighted(self, value: tf.Tensor) -> tf.Tensor:
        """This rank's term of the mean that `value` stands for."""
        return value * (self.share if self.is_even else tf.cast(self.share, value.dtype))

    def sum(self, terms: Any, name: str, op: str = "sum") -> Any:
        """A differentiable reduction of a nest over the ranks that have samples."""
        return self.counting(terms, op, lambda own: self.allreduce(own, op, name))

    def allreduce(self, values: Any, op: str, name: str) -> Any:
        """As `collectives.allreduce`, for values that count even on an idle rank."""
        return Allreduce(values, op, group=self.group, name=name).run()

    def joined(self, rows: tf.Tensor, name: str) -> tf.Tensor:
        """The rows of all ranks. Their other axes are padded with zeros to the longest."""
        is_static = self.is_even and rows.shape.is_fully_defined()
        if not is_static and (tf.executing_eagerly() or not rows.shape[1:].is_fully_defined()):
            missing = (self.combined_shapes([rows])[0] - tf.shape(rows))[1:]
            paddings = tf.pad(tf.maximum(missing, 0)[:, None], [[1, 0], [1, 0]])
            # A stand-in may be longer than every real batch.
            rows = tf.slice(
                tf.pad(rows, paddings),
                [0] * rows.shape.rank,
                tf.concat([[-1], tf.shape(rows)[1:] + missing], 0),
            )
        whole = self._gather(rows, lambda own: allgather_rows(own, None, self.group, name))
        if is_static:
            whole.set_shape([self.pg.size * rows.shape[0], *rows.shape[1:]])
        return whole

    def own_rows(self, whole: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
        """The `count` rows that this rank has brought to `whole`. An idle rank gets any."""
        counts = self.joined(tf.cast(count, tf.float32)[None], "rows")
        before = self.pg.rank
        if self._rows is not None:
            before = tf.math.count_nonzero(self._rows[: self.pg.rank, 0], dtype=tf.int32)
        start = tf.cast(tf.reduce_sum(counts[:before]), tf.int32)
        return tf.gather(whole, (start + tf.range(count)) % tf.shape(whole)[0])

    def combined_shapes(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """The shapes that the tensors would have in one process: all rows, at the longest."""
        own = [tf.shape(each) for each in tensors]
        lengths = [each.shape.rank for each in tensors]
        # Floats stay on an accelerator, and hold every length that one can.
        sent = self.if_active(tf.cast(tf.concat(own, 0), tf.float32))
        table = allgather_rows(
            tf.ensure_shape(sent[None], [1, sum(lengths)]), None, self.group, "shapes"
        )
        parts = tf.split(tf.cast(table, tf.int32), lengths, axis=1)
        return [
            tf.ensure_shape(
                tf.concat([tf.reduce_sum(each[:, :1], 0), tf.reduce_max(each[:, 1:], 0)], 0),
                [length],
            )
            for each, length in zip(parts, lengths, strict=True)
        ]

    def counting(self, values: Any, op: str, call: Callable[[Any], Any]) -> Any:
        """Makes the allreduce `call`, to which an idle rank brings what changes nothing."""

        def own(value: Any) -> Any:
            if op in ("sum", "mean", ADASUM) or value is None:
                return self.counted(value)
            neutral = {"product": 1, "min": value.dtype.max, "max": value.dtype.min}[op]
            return self.if_active(value, tf.constant(neutral, value.dtype))

        return tf.nest.map_structure(self._received, call(tf.nest.map_structure(own, values)))

    def _gather(self, rows: tf.Tensor, call: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
        self.gathered_shapes.append(rows.shape)
        return self._received(call(self.counted_rows(rows)))

    # The script's own collectives: see `Participation`.

    def reduce(self, values: Any, op: str, group: Group | None, call: Callable[[Any], Any]) -> Any:
        self.script_calls += 1
        if self._rows is None:
            return call(values)
        ranks_with_samples = tf.math.count_nonzero(self._rows[:, 0], dtype=tf.float64)

        def own(value: Any) -> Any:
            if value is None or isinstance(value, tf.IndexedSlices):
                return value
            value = to_tensor(value, "allreduce")
            if op == "mean" and value.dtype.is_floating and process_group_of(group) is self.pg:
                return value * tf.cast(self.pg.size / ranks_with_samples, value.dtype)
            return value

        return self.counting(tf.nest.map_structure(own, values), op, call)

    def gather(self, rows: tf.Tensor, call: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
        self.script_calls += 1
        return self._gather(rows[None] if rows.shape.rank == 0 else rows, call)
