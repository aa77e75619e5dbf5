"""The reduction that precedes each update of a distributed optimizer."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import tensorflow as tf

from ...planning.plans import ADASUM
from ...runtime.groups import process_group_of
from ...tf1.training import ensure_initialized, matches_by_order, op_to_run
from ..keras.internals import (
    Update,
    build,
    initialize_with_keras_session,
    innermost,
    moving_averages,
    step_counter,
    tf_variable,
    updating_optimizers,
)
from ..keras.versions import is_from_keras
from ..step_scope import current_step, setting
from . import catching_up, provenance, sharded
from .accumulation import Window
from .exchange import Exchange
from .lists import Subset, check_paired, scaled
from .options import Options, options_in_step, weight_in_step
from .provenance import Origin, reduce_unless_equal

_Exchanging = Callable[[list[Any], list[Any], Options], Exchange]

is_updating: ContextVar[bool] = ContextVar("is_updating", default=False)
"""True while reduced gradients are applied, so that an inner optimizer does not reduce again."""


class Reducer:
    """Accumulates and reduces the gradients of one optimizer, and then has it apply them.

    In a TensorFlow 1 Session its methods return the op that performs the step, and otherwise None.
    """

    def __init__(self, options: Options) -> None:
        self.options = options
        self.windows: dict[tuple[int, ...], Window] = {}
        """By the identities of the variables whose gradients they hold."""

    def window_for(self, variables: list[Any]) -> Window:
        options, key = self.options, tuple(id(tf_variable(variable)) for variable in variables)
        if key not in self.windows:
            pg = process_group_of(options.group)
            self.windows[key] = Window(options.accumulate, options.accumulate_op, pg)
        return self.windows[key]

    def step(
        self,
        optimizer: Any,
        gradients: list[Any],
        variables: list[Any],
        update: Update,
        is_reduced: bool,
    ) -> object:
        check_paired(gradients, variables)
        # The update may be traced inside a `tf.cond`, where it could not create the slots.
        build(optimizer, variables)
        options, origins = self.options, provenance.take_origins(gradients, variables)
        if scope := current_step.get():
            options.check_equals_one_process()
            scope.on_update(variables)
            options = options_in_step(scope)
            # A step's tape has weighted its gradients, unless it has marked them as this rank's.
            gradients = [
                scope.layout.counted(scaled(gradient, weight_in_step(scope)))
                if origin is Origin.OWN and not scope.is_kerass_own
                else gradient
                for gradient, origin in zip(gradients, origins, strict=True)
            ]
            origins = [Origin.CHANGED if each is Origin.UNKNOWN else each for each in origins]
        elif options.ranks > 1:
            shared = Subset(origin is not Origin.LOCAL for origin in origins)
            catching_up.note_gradients(shared.of(variables), options)
            catching_up.note_update(optimizer, variables)
            if is_reduced:
                origins = list(map(self._said_to_be_reduced, origins, gradients, variables))

        exchange: _Exchanging = Exchange
        if shards := sharded.shards_of(optimizer):
            scales_loss = optimizer is not shards.optimizer
            update = partial(sharded.update_slices, shards, scales_loss, variables, update)
            # A script's own compression may need the whole sum to undo it, and Adasum is no sum.
            needs_whole = options.compressor or options.op == ADASUM
            exchange = Exchange if needs_whole else partial(sharded.Scatter, shards)
        if scope and scope.is_rehearsal and _is_kerass_own(optimizer):
            update = _no_update

        def reduce(totals: list[Any]) -> object:
            apply = partial(_run_update, update)
            return _reduce(totals, variables, origins, options, exchange, apply)

        if options.accumulate == 1:
            return reduce(gradients)
        return self._accumulate(optimizer, gradients, variables, reduce)

    def is_local(self, variable: Any) -> bool:
        return bool(self.options.is_local and self.options.is_local(variable))

    def _said_to_be_reduced(self, origin: Origin, gradient: Any, variable: Any) -> Origin:
        """Scripts also say so after `tf.distribute`'s reduction, which does nothing here."""
        if origin is not Origin.OWN or gradient is None or self.is_local(variable):
            return origin
        if matches_by_order():
            return Origin.UNKNOWN
        # A Session cannot compare the values first, but a second mean does no harm.
        return Origin.OWN if self.options.op == "mean" else Origin.REDUCED

    def _accumulate(
        self, optimizer: Any, gradients: list[Any], variables: list[Any], reduce: Update
    ) -> object:
        options, accumulator = self.options, self.window_for(variables)
        update = accumulator.add_or_flush(
            gradients,
            variables,
            flush=reduce,
            wait=lambda: _count_pass(optimizer) if options.count_passes else [],
        )
        ensure_initialized(accumulator.variables, partial(initialize_with_keras_session, optimizer))
        if current_step.get() is None and options.ranks > 1:
            catching_up.note_gradients(accumulator.variables[:1], Options(group=options.group))
        return update


def _is_kerass_own(optimizer: Any) -> bool:
    parts = optimizer, innermost(optimizer), *updating_optimizers(optimizer)
    return all(is_from_keras(type(each)) for each in parts)


def _no_update(gradients: list[Any]) -> None:
    """Keras's own updates have nothing to show a rehearsal, and take half the time of a trace."""


def _count_pass(optimizer: Any) -> list[Any]:
    counter = step_counter(optimizer)
    # Keras starts its moving averages in the update that finds the counter at zero.
    is_first = tf.equal(counter, 0)
    starts = [
        average.assign(tf.where(is_first, variable, average))
        for variable, average in moving_averages(optimizer)
    ]
    return [*starts, counter.assign_add(1)]


def _reduce(
    gradients: list[Any],
    variables: list[Any],
    origins: list[Origin],
    options: Options,
    exchange: _Exchanging,
    update: Update,
) -> object:
    """Reduces each gradient that still needs it, and then calls `update` with all."""
    is_local = options.is_local or (lambda variable: False)
    local = Subset(
        origin is Origin.OWN and is_local(variable)
        for origin, variable in zip(origins, variables, strict=True)
    )
    own = [scaled(each, options.local_scale) for each in local.of(gradients)]
    gradients = local.replaced(gradients, own)
    origins = local.replaced(origins, [Origin.LOCAL] * len(own))
    if options.ranks == 1:
        return update(gradients)

    def settle(gradients: list[Any], remaining: list[Origin]) -> object:
        if not remaining:
            return update(gradients)
        part = Subset(origin is remaining[0] for origin in origins)

        def go_on(reduced: list[Any]) -> object:
            return settle(part.replaced(gradients, reduced), remaining[1:])

        if remaining[0] is Origin.OWN:
            return exchange(part.of(gradients), part.of(variables), options).then(go_on)
        op = "mean" if remaining[0] is Origin.CHANGED else options.op
        return reduce_unless_equal(part.of(gradients), part.of(variables), options, op, go_on)

    unsettled = (Origin.OWN, Origin.CHANGED, Origin.UNKNOWN)
    return settle(gradients, [origin for origin in unsettled if origin in origins])


def _run_update(update: Update, gradients: list[Any]) -> object:
    gradients = list(map(_in_this_graph, gradients))
    # The counter and the weight decay need no gradient, and must not move if the exchange fails.
    # The last variable's gradient is the first to be exchanged, so waiting for it delays least.
    first_reduced = [each for each in gradients if each is not None][-1:]
    with setting(is_updating, True), tf.control_dependencies(first_reduced):
        return op_to_run([update(gradients)])


def _in_this_graph(gradient: Any) -> Any:
    """Keras refuses gradients of which some are from inside a `tf.cond` and some from outside."""
    values = gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient
    if tf.is_symbolic_tensor(values) and values.graph is not tf.compat.v1.get_default_graph():
        return tf.nest.map_structure(tf.identity, gradient, expand_composites=True)
    return gradient
