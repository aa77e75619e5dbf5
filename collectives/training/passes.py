"""One pass over the data, which all ranks finish together however many batches each has."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from .lockstep import Lockstep, Meeting, Point
from .steps import Logs, Step


def empty_shard_error(rank: int, what: str) -> ValueError:
    return ValueError(
        f"Rank {rank} has no samples to {what}. Give every rank at least one: use fewer ranks or "
        "more data, and shard before batching with drop_remainder."
    )


class Pass:
    """Keras's loop drives the steps for which this rank has a batch, and `finish` the rest."""

    def __init__(
        self,
        model: Any,
        lockstep: Lockstep,
        is_training: bool,
        before_first_step: Callable[[Step, Any, tf.Tensor | None], None] | None,
    ) -> None:
        self._model, self._lockstep = model, lockstep
        self.is_training = is_training
        self._point = Point.TRAINING_STEP if is_training else Point.EVALUATION_STEP
        self._stop_flag = "stop_training" if is_training else "stop_evaluating"
        self._before_first_step = before_first_step
        self._step: Step | None = None
        self.logs: Logs = {}
        self.last_samples = 0
        self.first_to_stop: int | None = None
        self.restart()

    def restart(self) -> None:
        """Begins the next epoch."""
        self.samples = np.zeros(self._lockstep.link.size)
        """That each rank has used."""
        self.steps = np.zeros(self._lockstep.link.size)
        """That each rank has had samples for."""

    def advance(self, step: Step, batches: Iterator[Any], most_steps: int) -> Logs:
        """Keras's `train_function` or `test_function`."""
        for taken in range(most_steps):
            batch, samples = _next_batch(batches)
            if not samples and not taken:
                self._check_had_samples()
                raise StopIteration
            if not samples:
                break
            meeting = self._meet(samples, stop=False)
            if self.first_to_stop is not None:
                break
            ratio = samples * len(meeting.samples) / meeting.samples.sum()
            weight = None if ratio == 1 else tf.constant(ratio, tf.float64)
            if self._step is None and self._before_first_step is not None:
                self._before_first_step(step, batch, weight)
            self._step, self.last_samples = step, samples
            self.logs = step.run(batch, weight)
        return self.logs

    def finish(self) -> None:
        """Keeps up with the ranks that still have samples, until none has or one wants to stop."""
        self._check_had_samples()
        assert self._step is not None
        while self.first_to_stop is None:
            meeting = self._meet(0, stop=getattr(self._model, self._stop_flag, False))
            if not meeting.samples.any():
                break
            if self.first_to_stop is None:
                self._step.idle()

    def end_epoch(self) -> None:
        """After the callbacks, which may have stopped one rank or changed its learning rate."""
        self._note_stop(self._lockstep.meet(Point.END_OF_EPOCH, stop=self._model.stop_training))
        self.restart()

    def _meet(self, samples: int, stop: bool) -> Meeting:
        meeting = self._lockstep.meet(self._point, samples, stop)
        self._note_stop(meeting)
        if self.first_to_stop is None:
            self.samples += meeting.samples
            self.steps += meeting.samples > 0
        return meeting

    def _note_stop(self, meeting: Meeting) -> None:
        if self.first_to_stop is None and meeting.first_to_stop is not None:
            self.first_to_stop = meeting.first_to_stop
            setattr(self._model, self._stop_flag, True)

    def _check_had_samples(self) -> None:
        if self._step is None:
            link = self._lockstep.link
            what = "train on" if self.is_training else "evaluate"
            raise empty_shard_error(link.ranks[link.rank], what)


def _next_batch(batches: Iterator[Any]) -> tuple[Any, int]:
    """The next batch with samples in it, and their number; or (None, 0) at the end."""
    for batch in batches:
        leaves = tf.nest.flatten(batch)
        # Keras 3 sends None through tf.data as an Optional.
        if any(isinstance(leaf, tf.experimental.Optional) for leaf in leaves):
            leaves = [None if isinstance(x, tf.experimental.Optional) else x for x in leaves]
            batch = tf.nest.pack_sequence_as(batch, leaves)
        first = next(leaf for leaf in leaves if leaf is not None)
        shape = first.shape if hasattr(first, "shape") else np.shape(first)
        if samples := shape[0] if len(shape) else 1:
            return batch, int(samples)
    return None, 0
