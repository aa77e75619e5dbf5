"""Takes the steps of one `fit` or `evaluate`, in which every rank takes part, with data or not."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import tensorflow as tf

from devices.internal import name_values_by_rank

from ...ops.objects import broadcast_object
from ..combined import metrics
from ..keras.internals import ask_to_stop, is_asked_to_stop
from ..layout import leaves_of
from ..replicas import checksum
from ..step_scope import announce
from .batches import fetchable_handle, form_of, next_batch, samples_in, spec_of
from .checks import empty_shard_error
from .lengths import EpochLength
from .routine import Limits, Logs, Reach, Routine, Ticket
from .step import Step
from .sync import StepSync, SyncPoint, mark_propagated


class _Status(NamedTuple):
    """What a rank says when a step's handshake has not been enough."""

    wants_to_stop: bool = False
    has_batch: bool = False
    has_samples: bool = False
    spec: Any = None
    """That of its batch or stand-in, if it has had any samples."""
    checksum: str = ""
    """That of its first batch in training."""
    reach: Reach = Reach()
    wants_pause: bool = False


class Start(NamedTuple):
    """Where a resumed loop takes up its first epoch."""

    steps: int
    """Keras counts them off, and the loop does not take them."""
    seek: Callable[[Iterator[Any]], None]
    """Moves Keras's iterator to the next batch."""


class Loop:
    """The state of one call of `fit` or `evaluate`.

    Args:
        model: the model.
        sync: its ranks.
        is_training: whether the call is `fit`.
        step_for: gives the step for batches of a form.
        starting: encloses the first run of each step in this loop.
    """

    def __init__(
        self,
        model: Any,
        sync: StepSync,
        is_training: bool,
        step_for: Callable[["Loop", str], Step],
        starting: Callable[["Loop", Step], Any],
    ) -> None:
        self._model, self._sync, self.is_training = model, sync, is_training
        self._step_for, self._starting = step_for, starting
        self._point = SyncPoint.TRAINING_STEP if is_training else SyncPoint.EVALUATION_STEP
        self.length = EpochLength(sync)
        self.validation_length = EpochLength(sync)
        self.has_listeners = True
        """Whether a callback of the script, on any rank, is told of each batch."""
        self.has_progress_bar = False
        self.validation_has_listeners = True
        self.padding: Any = None
        """The values with which the data has been padded, if they are known."""
        self.logs: Logs = {}
        self.samples = 0
        """Those that this rank has used since `take_samples`."""
        self.steps = 0
        """Those that it has taken."""
        self.has_run_out = False
        """Whether the latest call of `advance` has met the end of the data."""
        self.wants_pause: Callable[[], bool] = lambda: False
        """Whether this rank needs all ranks to meet between two of Keras's calls."""
        self.is_pause_due = False
        """All ranks set it in the same step, after any has wanted a pause."""
        self.on_validation: Callable[[Loop], None] = lambda loop: None
        """Is told of each validation's loop."""
        self.epoch_logs: Callable[[Callable[[], Logs]], Logs] = lambda compute: compute()
        """Gives the logs of an epoch's steps, by way of Keras's method for that."""
        self._start: Start | None = None
        self._is_general = False
        self.has_stopped = False
        self.has_run = True
        """Whether the latest call of `advance` has taken a step."""
        self._stand_in: Any = None
        self._has_had_batch = False
        self._started: list[Step] = []
        self._routine: Routine | None = None
        self._ticket: Ticket | None = None
        """That of a step to which this rank has agreed, and which it must therefore take."""
        self._unused: Any = None
        """A batch that the routine has fetched, and left to Python."""
        self._iterator: tf.Tensor | None = None
        """The handle of the data, if a routine can fetch from it."""
        self._loops = False

    def advance(self, batches: Iterator[Any], max_steps: int) -> Logs:
        """Takes up to `max_steps` steps, as Keras's `train_function` or `test_function`."""
        self._loops |= max_steps > 1
        if self._start and not (max_steps := max_steps - self._skip(batches, max_steps)):
            self.has_run = False
            return self.logs
        taken = 0
        while taken < max_steps:
            left = max_steps - taken
            steps = self._run(self._limits(left)) if self._ticket else self._enter(batches)
            if steps is None:
                self.has_run = bool(taken)
                self.has_run_out = not self.has_stopped
                if not (taken or self.has_stopped):
                    raise StopIteration
                return self.logs
            taken += steps
            self.steps += steps
        self.has_run, self.has_run_out = True, False
        return self.logs

    def rehearse(self, batch: Any) -> Step:
        """Makes the variables of the step for such batches, and all that precedes its first run."""
        step = self._step_for(self, form_of(spec_of(batch)))
        if step.agreed is None:
            step.agree(self._sync.gather(self._point, step.rehearse(batch)))
        self._started.append(step)
        with self._starting(self, step):
            return step

    def start_at(self, start: Start, is_general: bool) -> None:
        """`is_general` says that the epoch has come to use the general graph, which it keeps."""
        self._start, self._is_general, self._has_had_batch = start, is_general, True

    @property
    def is_skipping(self) -> bool:
        return self._start is not None and self._start.steps > 0

    @property
    def is_general(self) -> bool:
        return self._routine is not None and not self._routine.is_even

    @property
    def step(self) -> Step | None:
        """The step that has been started last."""
        return self._started[-1] if self._started else None

    @property
    def batch_spec(self) -> Any:
        return spec_of(self._stand_in)

    def metric_terms(self) -> list[Any]:
        """The metrics of which each rank holds a term, until the epoch is finished."""
        lazy = [step.findings for step in self._started if not step.logs_each_step]
        return [metric for each in lazy for metric in each.summed_metrics.values()]

    def pause(self, content: Any) -> list[Any]:
        """A sync point between two of Keras's calls, after which any ticket still holds."""
        is_ahead, self.is_pause_due = self._sync.is_ahead, False
        contents = self._sync.gather(SyncPoint.SAVE, content)
        self._sync.is_ahead = is_ahead and self._ticket is not None
        return contents

    def finish_epoch(self) -> None:
        """Follows this rank's last step. Ranks that have gone on learn that it has stopped."""
        if self._ticket is not None:  # Something other than a callback has asked to stop.
            self._run(Limits())
        if not self.has_stopped:
            wants_to_stop = is_asked_to_stop(self._model, self.is_training)
            self._exchange(_Status(wants_to_stop))
        metrics.sum_over_ranks(self.metric_terms(), self._sync.group)
        self._routine, self._is_general = None, False  # Each epoch may try the even graph anew.
        self._iterator = self._unused = None
        self.length.restart()

    def take_samples(self) -> int:
        """How many samples this rank has used since the last call."""
        samples, self.samples = self.samples, 0
        return samples

    def stop(self) -> None:
        self.has_stopped = True
        ask_to_stop(self._model, self.is_training)

    def _skip(self, batches: Iterator[Any], max_steps: int) -> int:
        """Counts off steps that an earlier attempt has taken, and returns how many."""
        assert self._start
        steps, seek = self._start
        seek(batches)
        self._start = Start(steps - max_steps, lambda _: None) if steps > max_steps else None
        return min(steps, max_steps)

    def _asks_for_pause(self) -> bool:
        return not self.is_pause_due and self.wants_pause()

    def _enter(self, batches: Iterator[Any]) -> int | None:
        """Gets a ticket for the next step, or takes a step that is not routine.

        Returns the steps that are done, or None if no rank has a batch left or one wants to stop.
        """
        batch, self._unused = self._unused, None
        if batch is None and self.length.has_next(batches):
            batch = next_batch(batches)
        has_samples = batch is not None and bool(samples_in(batch))
        self._has_had_batch |= batch is not None
        if has_samples:
            self._stand_in = batch
        if not self._asks_for_pause() and self._try_to_enter(has_samples):
            return 0
        while True:
            self._iterator = self._handle_of(batches)
            own = self._status(batch is not None, has_samples)
            statuses = self._exchange(own._replace(wants_pause=self._asks_for_pause()))
            if self.has_stopped or not any(each.has_batch for each in statuses):
                return None
            if not any(each.has_samples for each in statuses):
                return 1
            if any(each.wants_pause for each in statuses):
                # The routine stays, or the moment of a save would change the rounding.
                self.is_pause_due = True
                if self._try_to_enter(has_samples):
                    return 0
                continue
            with self._preparing(statuses):
                if self._try_to_enter(has_samples):
                    return self._run(Limits())

    def _handle_of(self, batches: Iterator[Any]) -> tf.Tensor | None:
        """With listeners and one step per call, a routine would never get to fetch."""
        is_useful = self._loops or not self.has_listeners
        return fetchable_handle(batches) if is_useful else None

    def _try_to_enter(self, has_samples: bool) -> bool:
        routine = self._routine
        if routine and (has_samples or not routine.is_even) and routine.takes(self._stand_in):
            self._ticket = routine.enter(self._stand_in, has_samples)
        return self._ticket is not None

    def _limits(self, steps: int) -> Limits:
        """A listener may stop the loop or change the data, so nothing is agreed beyond a call."""
        batches, horizon = self.length.ahead()
        horizon = 0 if self._asks_for_pause() else min(horizon, steps - self.has_listeners)
        return Limits(steps, int(min(batches, horizon)), int(horizon))

    def _run(self, limits: Limits) -> int:
        assert self._routine
        assert self._ticket is not None
        ticket, self._ticket = self._ticket, None
        self._sync.is_ahead |= limits.horizon > 0 and self._iterator is not None
        self.logs, steps, samples, self._ticket, self._unused = self._routine.run(
            ticket, self._iterator, limits
        )
        self.samples += samples
        self.length.count(steps - (self._ticket is None and self._unused is None))
        return steps

    def _status(self, has_batch: bool, has_samples: bool) -> _Status:
        if not self._has_had_batch:
            pg = self._sync.pg
            raise empty_shard_error(
                pg.ranks[pg.rank], "train on" if self.is_training else "evaluate"
            )
        reach = Reach(self._iterator is not None, self._loops)
        if self._stand_in is None:
            return _Status(False, has_batch, reach=reach)
        parts = tf.nest.flatten(leaves_of(self._stand_in), expand_composites=True)
        is_first = self.is_training and not self._started
        content = repr(list(map(checksum, parts))) if is_first else ""
        return _Status(False, has_batch, has_samples, spec_of(self._stand_in), content, reach)

    def _exchange(self, own: _Status) -> list[_Status]:
        statuses: list[_Status] = self._sync.gather(self._point, own)
        if any(each.wants_to_stop for each in statuses):
            self.stop()
        return statuses

    @contextmanager
    def _preparing(self, statuses: list[_Status]) -> Iterator[None]:
        """Chooses the routine that all ranks run next."""
        specs = self._lend_stand_in(statuses)
        forms = list(map(form_of, specs))
        if len(set(forms)) > 1:
            described = name_values_by_rank(zip(self._sync.pg.ranks, forms, strict=True))
            raise mark_propagated(
                ValueError(
                    f"The ranks' batches differ: {described}. Give all the same structure "
                    "and dtypes."
                )
            )
        step = self._step_for(self, forms[0])
        if step.agreed is None:
            step.agree(self._sync.gather(self._point, step.rehearse(self._stand_in)))
        may_be_even = all(each.has_samples for each in statuses) and not self._is_general
        self._is_general = False
        fetches = all(each.reach.fetches for each in statuses)
        loops = fetches and any(each.reach.loops for each in statuses)
        reach = Reach(fetches, loops, fetches and not self.has_listeners)
        if step in self._started:
            self._routine = step.routine_for(specs, may_be_even, reach)
            yield
            return
        is_repeated = len({each.checksum for each in statuses}) == 1 < len(statuses)
        if self.is_training and not self._started and is_repeated:
            announce(
                self._sync.pg,
                "All ranks begin with the same batch. If they all feed the same data, they learn "
                "no more than one rank would. Give each its part, with ShardedBatches or shard.",
            )
        self._started.append(step)
        with self._starting(self, step):
            self._routine = step.routine_for(specs, may_be_even, reach)
            yield

    def _lend_stand_in(self, statuses: list[_Status]) -> list[Any]:
        """A rank that has had no samples gets a batch from another. Returns all ranks' specs."""
        specs = [each.spec for each in statuses]
        if all(each is not None for each in specs):
            return specs
        pg, lender = self._sync.pg, [each.has_samples for each in statuses].index(True)
        batch = broadcast_object(self._stand_in, pg.ranks[lender], group=self._sync.group)
        self._stand_in = batch if self._stand_in is None else self._stand_in
        return [specs[lender] if each is None else each for each in specs]
