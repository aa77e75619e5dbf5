"""Tests a script's own layers, losses and steps against one plain process."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from ..ops.objects import allgather_object
from ..runtime.groups import Group
from .fit.batches import next_batch
from .fit.checks import check_model
from .fit.replica import Replica
from .fit.state import Snapshot, batch_statistics, metric_variables, weights_of, without
from .gradients import optimizer
from .gradients.options import Options
from .keras.internals import (
    all_layers,
    innermost,
    overriding,
    step_method,
    tf_variable,
    variable_name,
)
from .keras.versions import keras_of
from .step_scope import alone

# By the coarsest dtype in which anything is computed or sent.
_TOLERANCES = {"float64": 1e-4, "float32": 1e-4, "float16": 2e-2, "bfloat16": 1e-1}


def check_equivalence(
    model: Any, x: Any, y: Any = None, sample_weight: Any = None, *, group: Group | None = None
) -> None:
    """Checks that a distributed step equals a plain step on the ranks' batches joined.

    Both steps start from the first rank's weights and use plain gradient descent, since an adaptive
    optimizer would hide a wrong scale. The model and its optimizer are left as they were. Turn off
    dropout and the like for the check, because random numbers never agree.

    Args:
        model: a compiled Keras model, which need not be distributed.
        x, y, sample_weight: one batch of this rank's own, as for `train_on_batch`.
        group: the ranks that take part. By default, those of the distributed model, or all.

    Raises:
        tf.errors.FailedPreconditionError: on every rank, naming the first variable or log that
            differs.

    Example:
        check_equivalence(model, *next(iter(ShardedBatches((x, y), 64))))
    """
    check_model(model)
    options = optimizer.options_of(model.optimizer) or Options()
    options.check_equals_one_process()
    options = replace(options, group=group or options.group, accumulate=1, shard_optimizer=False)
    parts = (x, y, sample_weight)[: 3 if sample_weight is not None else 2 if y is not None else 1]
    batch = next_batch(iter([_in_keras_dtypes(parts, keras_of(model))]))
    joined = tf.nest.map_structure(_joined, *allgather_object(batch, group=options.group))
    if options.ranks == 1:
        return

    replica = Replica(model, options)
    with _with_gradient_descent(model, options):
        with replica.sync.propagating_errors():
            step = replica.rehearsed_step(batch)
        variables = without([*weights_of(model), *step.findings.trained.values()])
        everything = [*model.variables, *metric_variables(model), *step.captured, *variables]
        original = Snapshot(everything)
        try:
            replica.share_state(step=step)
            model.reset_metrics()
            start, before = Snapshot(everything), _values(variables)
            logs = replica.take_single_step(True, iter([batch]))
            actual = _values(variables)
            start.restore()
            with alone():
                expected_logs = _plain_step(model, joined)
            expected = _values(variables)
        finally:
            original.restore()
    tolerance = _tolerance(model, options)
    problem = _first_difference(variables, before, actual, expected, tolerance)
    problem = problem or _first_wrong_log(logs, expected_logs, tolerance)
    if problem := next(filter(None, allgather_object(problem, group=options.group)), None):
        hint = " Plain batch normalisation does: use synchronized=True." * bool(
            batch_statistics(model)
        )
        raise tf.errors.FailedPreconditionError(
            None,
            None,
            f"A distributed step differs from a plain one, first in {problem}. Look for code that "
            "draws random numbers, or that computes across the samples of a batch without "
            f"collectives.allreduce or collectives.allgather.{hint}",
        )


@contextmanager
def _with_gradient_descent(model: Any, options: Options) -> Iterator[None]:
    keras = keras_of(model)
    descent = keras.optimizers.SGD(1.0)
    if innermost(model.optimizer) is not model.optimizer:
        descent = keras.mixed_precision.LossScaleOptimizer(descent, initial_scale=128.0)
    optimizer.attach(descent, options)
    with overriding(model, "optimizer", descent):
        yield


def _plain_step(model: Any, batch: Any) -> Any:
    step = step_method(model, is_training=True) if model.run_eagerly else None
    return (step or tf.function(lambda data: step_method(model, True)(data), autograph=False))(
        batch
    )


def _in_keras_dtypes(parts: Any, keras: Any) -> Any:
    def convert(leaf: Any) -> Any:
        is_double = isinstance(leaf, np.ndarray) and leaf.dtype == np.float64
        return leaf.astype(keras.backend.floatx()) if is_double else leaf

    return tf.nest.map_structure(convert, parts)


def _joined(*leaves: Any) -> Any:
    if leaves[0] is None or not leaves[0].shape.rank:
        return leaves[0]
    if isinstance(leaves[0], tf.SparseTensor):
        return tf.sparse.concat(0, leaves, expand_nonconcat_dims=True)
    if isinstance(leaves[0], tf.Tensor):  # Sequences are padded with zeros, as `padded_batch` does.
        longest = np.max([each.shape for each in leaves], axis=0)
        paddings = ([[0, 0], *([0, n] for n in (longest - each.shape)[1:])] for each in leaves)
        leaves = (
            tuple(map(tf.pad, leaves, paddings))
            if len({tuple(each.shape[1:]) for each in leaves}) > 1
            else leaves
        )
    return tf.concat(leaves, 0)


def _values(variables: list[Any]) -> list[Any]:
    return [np.asarray(tf_variable(each).numpy()) for each in variables]


def _tolerance(model: Any, options: Options) -> float:
    dtypes = [layer.compute_dtype for layer in all_layers(model)]
    dtypes += ["float16" if options.compressor else options.wire_dtype]
    return max(_TOLERANCES.get(str(each), 1e-4) for each in dtypes)


def _first_difference(
    variables: list[Any],
    before: list[Any],
    actual: list[Any],
    expected: list[Any],
    tolerance: float,
) -> str | None:
    def size(values: Any) -> float:
        return float(np.max(np.abs(values), initial=0))

    numeric = [index for index, each in enumerate(before) if each.dtype.kind not in "OSb"]
    changes = {index: size(expected[index] - before[index]) for index in numeric}
    # A gradient that should be zero is left with the rounding errors of the larger ones.
    floor = 1e-2 * max(changes.values(), default=0)
    for index, change in changes.items():
        gap = size(actual[index] - expected[index])
        if not gap <= tolerance * max(change, floor) + 1e-6 * size(before[index]):
            name = variable_name(variables[index])
            return f"{name}, by {gap:.2g} where the plain step changes it by {change:.2g}"
    return None


def _first_wrong_log(actual: Any, expected: Any, tolerance: float) -> str | None:
    for key, value in (expected if isinstance(expected, dict) else {}).items():
        for own, plain in zip(tf.nest.flatten(actual[key]), tf.nest.flatten(value), strict=True):
            own, plain = np.asarray(own), np.asarray(plain)
            if (
                own.shape == plain.shape
                and own.dtype.kind == "f"
                and not np.allclose(own, plain, tolerance, 1e-6)
            ):
                return f"the log {key!r}, which is {own} and not {plain}"
    return None
