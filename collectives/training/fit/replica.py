"""One rank's copy of a compiled model: its steps, and what keeps it equal to the others."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import tensorflow as tf

from ..combined import metrics
from ..gradients import sharded
from ..gradients.optimizer import should_compile
from ..gradients.options import Options
from ..keras.internals import learning_rate_variables, optimizer_state, variable_name
from ..replicas import describe_difference, differences
from . import start, state
from .batches import form_of, spec_of
from .loop import Loop
from .routine import Logs
from .savable import SavableState
from .scoped_step import install_patches, is_kerass_own
from .state import Snapshot, without
from .step import Step
from .sync import StepSync, SyncPoint, mark_propagated


class Replica:
    def __init__(self, model: Any, options: Options) -> None:
        self._model, self.options, self._group = model, options, options.group
        self.sync = StepSync(options.group)
        self.optimizer_state = SavableState(model, self.sync)
        self._steps: dict[bool, dict[tuple[object, ...], Step]] = {True: {}, False: {}}
        self._checked: list[Step] = []
        self._single_step_loops: dict[bool, Loop] = {}
        self._has_trained = False
        if options.ranks > 1:
            install_patches(model)

    def share_state(self, with_optimizer: bool = True, step: Step | None = None) -> None:
        """Gives all ranks the first one's state, with that of `step` if it is about to run."""
        self.sync.gather(SyncPoint.STATE)  # A rank may have failed, or be somewhere else.
        used, trained = (
            (step.captured, list(step.findings.trained.values())) if step else (None, [])
        )
        start.share_state(self._model, self._group, with_optimizer, used, trained)
        if with_optimizer:
            self.sync.follow_rates(learning_rate_variables(self._model.optimizer))

    def start_training(self, arguments: dict[str, Any]) -> None:
        self.share_state()
        start.check_same_settings(self._model, self._group, arguments)
        self._has_trained = True

    def new_loop(self, is_training: bool, shares_state: bool = True) -> Loop:
        starting = partial(self._starting, shares_state)
        return Loop(self._model, self.sync, is_training, self._step_for, starting)

    def forget_steps(self, is_training: bool) -> None:
        self._steps[is_training].clear()
        self._single_step_loops.pop(is_training, None)

    def take_single_step(self, is_training: bool, batches: Iterator[Any]) -> Logs:
        """For `train_on_batch` and `test_on_batch`."""
        with self.sync.propagating_errors():
            if is_training and not self._has_trained:
                self.start_training({})
            if is_training not in self._single_step_loops:
                loop = self.new_loop(is_training, shares_state=is_training or not self._has_trained)
                self._single_step_loops[is_training] = loop
            loop = self._single_step_loops[is_training]
            logs = loop.advance(batches, 1)
            if is_training:
                state.average_batch_statistics(self._model, self._group, loop.take_samples())
            return logs

    def rehearsed_step(self, batch: Any) -> Step:
        """The step that `train_on_batch` would take, with all its variables made."""
        step = self._step_for(self.new_loop(is_training=True), form_of(spec_of(batch)))
        step.agree(self.sync.gather(SyncPoint.TRAINING_STEP, step.rehearse(batch)))
        return step

    def end_epoch(self, loop: Loop) -> None:
        """Aligns the batch statistics, and raises if anything else differs between the ranks."""
        state.average_batch_statistics(self._model, self._group, loop.take_samples())
        trained = [v for step in self._steps[True].values() for v in step.findings.trained.values()]
        self._check_equal(without([*state.weights_of(self._model), *trained]))

    def _check_equal(self, variables: list[Any], ignored: Any = ()) -> None:
        is_local = self.options.is_local or (lambda variable: False)
        for index in differences(variables, self._group):
            if index not in ignored and not is_local(variable := variables[index]):
                is_trained = any(variable is each for each in self._model.trainable_variables)
                values = describe_difference(variable, self._group)
                raise state.divergence_error(variable, values, is_trained)

    def _step_for(self, loop: Loop, form: str) -> Step:
        model, is_training = self._model, loop.is_training
        # A step of the script's own may compute its logs from the metrics' results.
        is_watched = loop.has_listeners or loop.has_progress_bar
        logs_each_step = is_watched or not is_kerass_own(model, is_training)
        key = form, logs_each_step, repr(loop.padding), bool(model.run_eagerly)
        if key not in self._steps[is_training]:
            compiles = should_compile(model, self.options)
            self._steps[is_training][key] = Step(
                model, self.options, self.sync, is_training, logs_each_step, compiles, loop.padding
            )
        return self._steps[is_training][key]

    @contextmanager
    def _starting(self, shares_state: bool, loop: Loop, step: Step) -> Iterator[None]:
        """Encloses the first run of `step` in a loop."""
        if shares_state:
            self.share_state(loop.is_training, step)
        if not step.logs_each_step:
            metrics.keep_on_first_rank(step.findings.summed_metrics.values(), self._group)
        step.on_first_update = self._check_start_of
        if step in self._checked:
            yield
            return
        self._checked.append(step)
        with self._undone_if_apart(step, loop.is_training):
            yield

    def _check_start_of(self, variables: list[Any]) -> None:
        """An eager step shows only in its first update what it trains, having used it already."""
        for index in differences(variables, self._group):
            values = describe_difference(variables[index], self._group)
            raise mark_propagated(
                ValueError(
                    f"The step trains {variable_name(variables[index])}, which starts apart: "
                    f"{values}. Under run_eagerly, build the model before fit, and call "
                    "broadcast_variables on any variable that is outside it."
                )
            )

    @contextmanager
    def _undone_if_apart(self, step: Step, is_training: bool) -> Iterator[None]:
        """Where the script's code may drive the replicas apart, the first step is only a trial."""
        model, findings = self._model, step.findings
        trained = list(findings.trained.values())
        slots = _own_state(model.optimizer, trained) if trained else []
        of_metrics = [v for metric in findings.summed_metrics.values() for v in metric.variables]
        known = [*trained, *slots, *of_metrics, *state.metric_variables(model)]
        watched = state.unvouched(model, step.captured, known)
        # Ranks may use different variables of their own, which then cannot be compared.
        if len(set(self.sync.gather(SyncPoint.STATE, len(watched)))) > 1:
            watched = state.unvouched(model, [], known)
        if is_training and not is_kerass_own(model, is_training):
            watched += without([*state.weights_of(model), *trained], state.batch_statistics(model))
        if not watched:
            yield
            return
        apart_already = differences(watched, self._group)
        snapshot = Snapshot([*model.variables, *step.captured, *known])

        def before_eager_update(variables: list[Any]) -> None:
            self._check_start_of(variables)
            snapshot.add([*variables, *_own_state(model.optimizer, variables)])

        step.on_first_update = before_eager_update
        try:
            yield
        finally:
            step.on_first_update = self._check_start_of
        try:
            self._check_equal(watched, apart_already)
        except tf.errors.FailedPreconditionError:
            snapshot.restore()
            self._checked.remove(step)
            raise


def _own_state(optimizer: Any, trained: list[Any]) -> list[Any]:
    return sharded.own_state(optimizer_state(optimizer, trained), optimizer)
