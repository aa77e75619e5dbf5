"""Reduces a list of gradients, each of which may be dense, sparse or None on each rank."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from hashlib import blake2b
from itertools import chain
from typing import Any

import numpy as np
import tensorflow as tf

from ...graph.nodes import HOST, device_for_host_op
from ...graph.xla import is_compiling, reachable_vendor
from ...ops.reductions import Allreduce
from ...planning.plans import ADASUM
from ...runtime.groups import process_group_of
from ...tf1.training import bucket_name, matches_by_order
from ..keras.internals import is_overwritten_by_gradient, tf_variable
from ..step_scope import current_step
from .buckets import buckets_of
from .lists import GradientKind, Subset, as_complex, as_kind, as_real, kind_of, mapped
from .lookups import has_distinct_rows, merged
from .options import Options
from .overlap import CompiledBackwardPass, fill_in_order

_LARGEST_WORD = 2**31 - 1

Started = tuple[list[int], Callable[[], list[Any]]]
"""The indices of some gradients, and the function that waits for their results."""


def max_and_agreement(
    own: tf.Tensor, top: float, options: Options, name: str
) -> tuple[tf.Tensor, tf.Tensor]:
    """The elementwise maximum over the ranks, and whether all ranks passed the same numbers.

    The numbers must lie between 0 and `top`. Nothing negative is sent, so the zeros that a rank
    contributes after `join` change neither answer.
    """
    largest, gaps = tf.unstack(
        Allreduce(tf.stack([own, top - own]), "max", group=options.group, name=name).run()
    )
    return largest, tf.reduce_all(tf.equal(largest, top - gaps))


class Exchange:
    """One reduction of `gradients` over the ranks. Call either `then` or `result`, once."""

    def __init__(
        self,
        gradients: Sequence[Any],
        variables: Sequence[Any],
        options: Options,
        buckets: list[list[int]] | None = None,
    ) -> None:
        self._gradients, self._variables, self._options = gradients, variables, options
        self._buckets = buckets or buckets_of(variables, options.group)
        self._kinds = [kind_of(gradient) for gradient in gradients]
        self._row_keys = list(map(_take_row_keys, variables))
        # A traced step of `distribute` has compared its kinds once, and is compiled only if the
        # ranks' sparse gradients have one size.
        scope = None if tf.executing_eagerly() else current_step.get()
        self._are_kinds_agreed = scope is not None
        if options.sparse_as_dense or options.op == ADASUM or (is_compiling() and scope is None):
            self._kinds = [GradientKind.DENSE if kind else kind for kind in self._kinds]
        if scope:
            self._kinds = [GradientKind(each) for each in scope.agreed_kinds(self._kinds)]
            sparse = Subset(kind is GradientKind.SPARSE for kind in self._kinds).of(gradients)
            scope.layout.gathered_shapes += [
                each.values.shape for each in sparse if each is not None
            ]
        if not (tf.executing_eagerly() or is_compiling()) and matches_by_order():
            fill_in_order(gradients, self._buckets)

    def then(self, consume: Callable[[list[Any]], object]) -> object:
        """Calls `consume` with the reduced gradients, even if their kinds differ between ranks."""
        ranks_agree = self._compare_kinds(needs_answer=not set(self._kinds) <= {GradientKind.DENSE})
        if ranks_agree is None:
            return consume(self._reduce_all())
        # The leading buckets that are wholly dense are sent alike in both cases. They stay outside
        # the `tf.cond`, where they can overlap backpropagation.
        dense_buckets = next(
            number
            for number, bucket in enumerate(self._buckets)
            if any(self._kinds[index] is not GradientKind.DENSE for index in bucket)
        )
        head = self._reduce(self._kinds, range(dense_buckets))

        def finish(kinds: list[GradientKind]) -> None:
            consume(_in_order(head | self._reduce(kinds, range(dense_buckets, len(self._buckets)))))

        all_dense = [GradientKind.DENSE] * len(self._kinds)
        return tf.cond(ranks_agree, lambda: finish(self._kinds), lambda: finish(all_dense))

    def result(self) -> list[Any]:
        """The reduced gradients. In a graph, each must be of one kind on all ranks."""
        checks = []
        # Under XLA, ranks that differ fail at the first bucket.
        ranks_agree = self._compare_kinds(needs_answer=not is_compiling())
        if ranks_agree is not None:
            advice = (
                "A gradient is None or sparse on only some ranks, which DistributedGradientTape "
                "cannot return inside tf.function. Use DistributedOptimizer instead, or pass "
                "unconnected_gradients='zero' and sparse_as_dense=True."
            )
            with tf.device(device_for_host_op(process_group_of(self._options.group))):
                checks.append(tf.Assert(ranks_agree, [advice]))
        with tf.control_dependencies(checks):
            return list(map(_indexed_like, self._reduce_all(), self._gradients))

    def _compare_kinds(self, needs_answer: bool) -> tf.Tensor | None:
        """Compares the kinds of the gradients across the ranks.

        A graph is traced before the other ranks' kinds are known, so there it returns a tensor that
        says whether all agree. An eager call adopts the largest kinds and returns None. Without
        `needs_answer`, this rank only contributes its own kinds.

        Their hash travels, which fits into the call's handshake. It is of int32, which stays on the
        host, so that no device waits for the answer.
        """
        # In a Session, ranks that differ get the usual mismatch error.
        if self._are_kinds_agreed or not matches_by_order():
            return None
        kinds, name = np.array(self._kinds, np.int32), f"kinds of {len(self._kinds)} gradients"
        words = np.frombuffer(blake2b(kinds.tobytes(), digest_size=8).digest(), np.int32)
        own = np.array([np.all(kinds == GradientKind.DENSE), *words & _LARGEST_WORD], np.int32)
        with nullcontext() if is_compiling() else tf.device(HOST):
            if not needs_answer:
                sent = tf.constant(np.stack([own, _LARGEST_WORD - own]))
                Allreduce(sent, "max", group=self._options.group, name=name).contribute()
                return None
            found, agree = max_and_agreement(tf.constant(own), _LARGEST_WORD, self._options, name)
            if not tf.executing_eagerly():
                return agree
            if agree:
                return None
            # A rank whose gradients are all dense has not waited for the answer, and has gone on.
            if found.numpy()[0]:
                self._kinds = [GradientKind.DENSE] * len(kinds)
                return None
            largest = Allreduce(
                tf.constant(kinds), "max", group=self._options.group, name=name
            ).run()
        self._kinds = [GradientKind(kind) for kind in largest.numpy()]
        return None

    def _reduce_all(self) -> list[Any]:
        return _in_order(self._reduce(self._kinds, range(len(self._buckets))))

    def _reduce(self, kinds: list[GradientKind], numbers: range) -> dict[int, Any]:
        """Reduces the buckets with these numbers. It starts all of them before it waits for any."""
        pg = process_group_of(self._options.group)
        is_overlapped = is_compiling() and reachable_vendor(pg) and pg.queues_waits
        backward_pass = CompiledBackwardPass(pg) if is_overlapped else None
        started: list[Started] = []
        for number in numbers:
            bucket = {
                index: as_kind(self._gradients[index], self._variables[index], kinds[index])
                for index in self._buckets[number]
            }
            title = f"gradients, bucket {number + 1} of {len(self._buckets)}"
            with bucket_name(title, self._variables[self._buckets[number][0]]) as name:
                started += self._start_bucket(number, bucket, name)
            if backward_pass:
                later = chain.from_iterable(self._buckets[number + 1 :])
                backward_pass.resume_after_start(self._gradients[index] for index in later)

        reduced: dict[int, Any] = {}
        for indices, finish in started:
            reduced.update(zip(indices, finish(), strict=True))
        return reduced

    def _start_bucket(self, number: int, bucket: dict[int, Any], name: str | None) -> list[Started]:
        maxima = {
            index: bucket.pop(index)
            for index in list(bucket)
            if is_overwritten_by_gradient(self._variables[index])
        }
        started = [(list(bucket), self._start_merging(bucket, name))]
        if maxima:
            call = Allreduce(list(maxima.values()), "max", group=self._options.group, name=name)
            started.append((list(maxima), call.start()))
        return started

    def _start_merging(self, bucket: dict[int, Any], name: str | None) -> Callable[[], list[Any]]:
        """As `_start_real`. Rows' keys travel as the indices of further, empty sparse gradients."""
        sparse = [index for index, each in bucket.items() if kind_of(each) is GradientKind.SPARSE]
        keys = {index: each for index in sparse if (each := self._row_keys[index]) is not None}
        carriers = [tf.IndexedSlices(tf.zeros([tf.size(each), 0]), each) for each in keys.values()]
        # A custom loop's batch is not known, so there only the graph of the indices can tell.
        is_custom = current_step.get() is None and matches_by_order()
        distinct = [i for i in sparse if is_custom and has_distinct_rows(self._gradients[i])]
        finish = self._start_real([*bucket.values(), *carriers], name)

        def with_rows_merged() -> list[Any]:
            results = iter(finish())
            reduced = dict(zip(bucket, results, strict=False))
            reduced |= {index: merged(reduced[index], next(results).indices) for index in keys}
            reduced |= {index: merged(reduced[index]) for index in distinct}
            return list(reduced.values())

        return with_rows_merged

    def _start_real(self, gradients: list[Any], name: str | None) -> Callable[[], list[Any]]:
        """As `_start`. A complex gradient travels as its real and imaginary parts."""
        complex_ones = Subset(each is not None and each.dtype.is_complex for each in gradients)
        parts = [mapped(each, as_real) for each in complex_ones.of(gradients)]
        finish = self._start(complex_ones.replaced(gradients, parts), name)

        def as_before() -> list[Any]:
            results = finish()
            whole = [mapped(each, as_complex) for each in complex_ones.of(results)]
            return complex_ones.replaced(results, whole)

        return as_before

    def _start(self, gradients: list[Any], name: str | None) -> Callable[[], list[Any]]:
        """Starts one bucket's allreduce, and returns the function that waits for its results."""
        options = self._options
        call = partial(
            Allreduce,
            op=options.op,
            compression=options.wire_dtype,
            prescale=1 / options.predivide,
            postscale=options.predivide,
            group=options.group,
            name=name,
        )
        compressor = options.compressor
        if compressor is None:
            return call(gradients).start()
        dense = Subset(kind_of(gradient) is GradientKind.DENSE for gradient in gradients)
        packed = [compressor.compress(gradient) for gradient in dense.of(gradients)]
        contexts = [context for _, context in packed]
        finish = call(dense.replaced(gradients, [sent for sent, _ in packed])).start()

        def decompress() -> list[Any]:
            results = finish()
            unpacked = list(map(compressor.decompress, dense.of(results), contexts))
            return dense.replaced(results, unpacked)

        return decompress


def _take_row_keys(variable: Any) -> tf.Tensor | None:
    scope = current_step.get()
    return scope.row_keys.pop(id(tf_variable(variable)), None) if scope else None


def _indexed_like(reduced: Any, own: Any) -> Any:
    """Indices travel as int64, and a script expects them back in the dtype that they had."""
    if kind_of(reduced) is not GradientKind.SPARSE or kind_of(own) is not GradientKind.SPARSE:
        return reduced
    shape = reduced.dense_shape if own.dense_shape is None else own.dense_shape
    return tf.IndexedSlices(reduced.values, tf.cast(reduced.indices, own.indices.dtype), shape)


def _in_order(by_index: dict[int, Any]) -> list[Any]:
    return [by_index[index] for index in range(len(by_index))]
