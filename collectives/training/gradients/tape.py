"""Reduces gradients as they are computed, by a tape or in any other way."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from ...graph import patches
from ...graph.tf_internals import is_in_loop, is_no_tape_recording, no_autograph
from ...runtime.groups import Group
from ..combined.losses import is_built_on_losses
from ..keras.internals import tf_variable
from ..step_scope import StepScope, current_step, is_alone
from . import catching_up, provenance
from .exchange import Exchange
from .lists import Subset, check_paired, scaled
from .lookups import Lookup, lookups_of, row_keys
from .options import Compressor, Options, options_in_step, weight_in_step
from .provenance import Origin


class DistributedGradientTape:
    """Wraps a `tf.GradientTape`, before or after it records, so that `gradient` reduces.

    Everything else, `jacobian` included, is the wrapped tape's and stays local.

    Args:
        tape: the tape to wrap.
        op: `mean`, `sum` or `adasum`.
        compression: `float16` or `bfloat16`, the dtype in which gradients travel, or an object with
            the methods `compress` and `decompress`.
        sparse_as_dense: whether embedding gradients travel as dense tensors.
        group: the ranks that train together; all by default.
        predivide: divides the gradients before they travel, and multiplies the result.
        is_local: says whether a source is each rank's own, so that its gradient is not reduced.
        local_scale: the factor for the gradients of such sources.

    Example:
        with DistributedGradientTape(tf.GradientTape()) as tape:
            loss = loss_function(y, model(x))
        gradients = tape.gradient(loss, model.trainable_variables)
    """

    @no_autograph
    def __init__(
        self,
        tape: tf.GradientTape,
        *,
        op: str = "mean",
        compression: str | Compressor | None = None,
        sparse_as_dense: bool = False,
        group: Group | None = None,
        predivide: float = 1.0,
        is_local: Callable[[Any], bool] | None = None,
        local_scale: float = 1.0,
    ) -> None:
        self._tape: Any = vars(tape)["_tape"] if isinstance(tape, DistributedGradientTape) else tape
        if not isinstance(self._tape, tf.GradientTape):
            raise TypeError(f"DistributedGradientTape cannot wrap {tape!r}. Pass a GradientTape.")
        self._options = Options(
            op=op,
            compression=compression,
            sparse_as_dense=sparse_as_dense,
            group=group,
            predivide=predivide,
            is_local=is_local,
            local_scale=local_scale,
        )

    @no_autograph
    def gradient(self, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        """Computes gradients as `tf.GradientTape.gradient` does, and reduces them over the ranks.

        Args:
            target: what to differentiate, such as the loss.
            sources: a nest of variables or tensors, with the same structure on every rank.
            *args: passed to the wrapped tape.
            **kwargs: passed to the wrapped tape.

        Returns:
            The reduced gradients, in the structure of `sources`.
        """
        gradients = self._tape.gradient(target, sources, *args, **kwargs)
        reduced = _reduce(tf.nest.flatten(gradients), tf.nest.flatten(sources), self._options)
        return tf.nest.pack_sequence_as(gradients, reduced)

    def __enter__(self) -> "DistributedGradientTape":
        self._tape.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._tape.__exit__(*exception)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tape, name)


@no_autograph
def reduce_gradients(
    gradients: Sequence[Any], variables: Sequence[Any], *, once: bool = False, **options: Any
) -> list[Any]:
    """Reduces gradients that do not come from a tape, such as those of `tf.gradients`.

    Args:
        gradients: one for each variable: dense, sparse or None.
        variables: the variables that they belong to.
        once: whether to pass over the variables that a distributed tape, or a call without `once`,
            has ever served. An optimizer of your own can so be used with and without such a tape.
        **options: those of `DistributedGradientTape`.

    Returns:
        A list of the reduced gradients.

    Example:
        gradients = reduce_gradients(tf.gradients(loss, variables), variables)
    """
    check_paired(gradients, variables)
    if unfit := sorted(options.keys() & {"accumulate", "accumulate_op", "count_passes"}):
        raise TypeError(f"reduce_gradients does not take {unfit[0]}. Use GradientAccumulator.")
    if "shard_optimizer" in options:
        raise TypeError("reduce_gradients does not take shard_optimizer. Use DistributedOptimizer.")
    if not once:
        return _reduce(list(gradients), list(variables), Options(**options))
    due = Subset(not provenance.is_settled(variable) for variable in variables)
    reduced = _reduce(due.of(gradients), due.of(variables), Options(**options))
    provenance.forget(due.of(variables))
    return due.replaced(gradients, reduced)


def _reduce(gradients: list[Any], sources: list[Any], options: Options) -> list[Any]:
    # Under `distribute` the step reduces, because it knows each rank's share.
    if current_step.get():
        options.check_equals_one_process()
        return gradients
    if is_alone.get():
        return gradients
    watch_tapes()
    if options.ranks > 1:
        catching_up.watch_optimizers()
        catching_up.note_gradients(sources, options)
    return _exchanged(gradients, sources, options)


def _exchanged(gradients: list[Any], sources: list[Any], options: Options) -> list[Any]:
    is_local = [bool(options.is_local and options.is_local(source)) for source in sources]
    local, shared = Subset(is_local), Subset(not each for each in is_local)
    own = [scaled(each, options.local_scale) for each in local.of(gradients)]
    gradients = local.replaced(gradients, own)
    provenance.mark(own, local.of(sources), Origin.LOCAL)
    if options.ranks == 1 or not shared:
        return gradients
    reduced = Exchange(shared.of(gradients), shared.of(sources), options).result()
    provenance.mark(reduced, shared.of(sources), Origin.REDUCED)
    return shared.replaced(gradients, reduced)


def watch_tapes() -> None:
    """From now on, every tape reports its gradients, and takes part in a distributed step."""
    patches.around_each_gradient(_gradient)


def _gradient(
    original: Callable[..., Any],
    tape: tf.GradientTape,
    target: Any,
    sources: Any,
    output_gradients: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Stands in for `tf.GradientTape.gradient`.

    In a distributed step, the gradient of a loss by variables is that of the combined batch, so a
    step that clips it clips what one process would. That of a Keras loss by inputs is this rank's
    rows of one process's. Other uses of a tape are about this rank's own samples: the gradients of
    outputs by inputs, products with given gradients, and one gradient per sample.
    """
    scope, flat = current_step.get(), tf.nest.flatten(sources)
    variables = Subset(isinstance(tf_variable(each), tf.Variable) for each in flat)
    is_local = output_gradients is not None or (scope and variables and is_in_loop())
    if scope is None or is_local or not (variables or is_built_on_losses(target, scope)):
        gradients = original(tape, target, sources, output_gradients, *args, **kwargs)
        provenance.mark(tf.nest.flatten(gradients), flat, Origin.OWN)
        return gradients

    def seed(loss: tf.Tensor) -> tf.Tensor:
        return tf.ones_like(loss) * tf.cast(weight_in_step(scope), loss.dtype)

    seeds = tf.nest.map_structure(seed, target)
    gradients = original(tape, target, sources, seeds, *args, **kwargs)
    if not variables:
        return gradients
    results = tf.nest.flatten(gradients)
    for gradient, variable in zip(variables.of(results), variables.of(flat), strict=True):
        _note_lookups(scope, gradient, variable)
    terms = list(map(scope.layout.counted, variables.of(results)))
    # Keras's own step hands them straight to the optimizer, which may want to accumulate first.
    if scope.is_kerass_own and is_no_tape_recording():
        provenance.mark(terms, variables.of(flat), Origin.OWN)
    else:
        terms = _exchanged(terms, variables.of(flat), options_in_step(scope))
    return tf.nest.pack_sequence_as(gradients, variables.replaced(results, terms))


def _note_lookups(scope: StepScope, gradient: Any, variable: Any) -> None:
    """A rehearsal finds them, and the ranks agree on them before the step is traced or run."""
    number, known = scope.gradients_so_far, scope.findings.lookups
    scope.gradients_so_far += 1
    if scope.is_rehearsal and isinstance(gradient, tf.IndexedSlices):
        found = lookups_of(gradient, scope.layout.batch)
        known |= {number: found} if set(found) != {Lookup.SAMPLES} else {}
    if number in known:
        keys = scope.layout.counted_rows(row_keys(gradient, known[number]))
        scope.row_keys[id(tf_variable(variable))] = keys
