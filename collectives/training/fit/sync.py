"""Keeps the ranks' Keras loops in step.

A step follows a handshake: one allgather of each rank's learning rates and the shapes of its batch.
Where no callback can act between two steps, the shapes ride with the earlier one. Everything else
is settled at a sync point, where the ranks exchange Python objects. A rank on its way to one sends
a single number in place of the handshake, which makes the others leave their step untaken and come
too.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from enum import Enum
from typing import Any, NamedTuple

import tensorflow as tf

from devices.internal import describe_exception, name_ranks, name_values_by_rank

from ...dispatch import dispatch, ready_process_group
from ...graph.nodes import HOST
from ...ops.objects import allgather_alike, broadcast_object
from ...planning.plans import Plan, Signature
from ...runtime.groups import Group
from ..gradients.accumulation import drop_windows
from .rates import Rate

# Collectives raise these on all ranks at once, or when the other ranks can no longer be reached.
_COLLECTIVE_ERRORS = (
    tf.errors.FailedPreconditionError,
    tf.errors.AbortedError,
    tf.errors.DeadlineExceededError,
)
_PEER_HAS_FAILED = "cannot run, because a step failed on"  # XLA may change the class of the error.
_DISAGREEMENT = "ranks disagree"
_TITLE = "a distributed model's fit or evaluate"
_IS_PROPAGATED = "_rankwise_is_propagated"


class SyncPoint(Enum):
    START = "start of fit"
    EVALUATION_START = "start of evaluate"
    STATE = "sending of state"
    TRAINING_STEP = "training step"
    EVALUATION_STEP = "evaluation step"
    PREDICTION = "prediction"
    CALLBACK = "callback"
    END_OF_EPOCH = "end of epoch"
    END = "end"
    SAVE = "save of AutoResume"
    REQUEST = "request for the optimizer's state"
    FAILURE = "failure"


class _Report(NamedTuple):
    point: SyncPoint
    changed_rates: dict[int, float]
    content: Any


class StepSync:
    def __init__(self, group: Group | None) -> None:
        self.group = group
        self.pg = ready_process_group(group)
        self._plan = Plan(self.pg, Signature(_TITLE, None), "allgather", ("its progress",))
        self.is_ahead = False
        """Whether a rank may be in a step that had no handshake, since the last sync point."""
        self._known_rates: dict[int, Rate] = {}
        self._rates: list[Rate] = []
        self.serve: Callable[[], None] = lambda: None
        """What all ranks do when one has come to `SyncPoint.REQUEST`, wherever the others are."""

    def follow_rates(self, variables: Sequence[Any]) -> None:
        """From now on, all ranks follow a change that any rank makes to these learning rates."""
        for variable in variables:
            if id(variable) not in self._known_rates:
                self._known_rates[id(variable)] = Rate(variable, self.pg)
        self._rates = [self._known_rates[id(variable)] for variable in variables]
        for rate in self._rates:
            rate.agree_on(rate.value())

    def gather(self, point: SyncPoint, content: Any = None) -> list[Any]:
        """Returns each rank's `content`. Raises if a rank is at another point or has failed.

        Every sync point makes the same calls, so a failed rank can join whichever is next.
        The contents travel only if they differ.
        """
        was_ahead, self.is_ahead = self.is_ahead, False
        try:
            self._knock()
        except tf.errors.FailedPreconditionError as error:
            if not (was_ahead and point is SyncPoint.FAILURE and _DISAGREEMENT in error.message):
                raise
            self._knock()  # The knock has broken off the others' step, and they come here next.
        changed = {
            index: rate.value() for index, rate in enumerate(self._rates) if rate.has_changed()
        }
        reports = allgather_alike(_Report(point, changed, content), group=self.group, name="fit")
        points = {each.point for each in reports}
        if SyncPoint.REQUEST in points and SyncPoint.FAILURE not in points:
            self.serve()
            return [] if point is SyncPoint.REQUEST else self.gather(point, content)
        if any(each.point is not point for each in reports) or point is SyncPoint.FAILURE:
            drop_windows(self.pg)
            raise mark_propagated(self._error_of(reports))
        for index, rate in enumerate(self._rates):
            values = [each.changed_rates[index] for each in reports if index in each.changed_rates]
            if values:
                rate.agree_on(values[0])
        return [each.content for each in reports]

    def from_first(self, point: SyncPoint, content: Any) -> Any:
        """As `gather`, for a content that differs as a rule, and of which only the first counts."""
        self.gather(point)
        return broadcast_object(content, self.pg.ranks[0], group=self.group, name="fit")

    def _knock(self) -> None:
        with tf.device(HOST):
            knock = tf.zeros([1], tf.int64)
        while dispatch(self._plan, [knock])[0].shape[0] > self.pg.size:
            pass  # Some rank has sent a handshake. It comes here next.

    def post(self, facts: tf.Tensor) -> None:
        """Begins an allgather of at least two small numbers, which ride with the next call."""
        with tf.device(HOST):
            dispatch(replace(self._plan, operation="post"), [facts])

    def collect(self, facts: tf.Tensor) -> tf.Tensor:
        """Ends that allgather. It takes a round only if no call has carried the numbers."""
        with tf.device(HOST):
            return dispatch(replace(self._plan, operation="collect"), [facts])[0]

    def as_table(self, received: tf.Tensor, columns: int) -> tuple[tf.Tensor, tf.Tensor]:
        """Whether each rank has sent so many numbers, and a row of them for each."""
        size = self.pg.size * columns
        enough = tf.concat([received, tf.zeros([size], tf.int64)], 0)
        return tf.size(received) == size, tf.reshape(enough[:size], (self.pg.size, columns))

    def handshake(
        self, key: int, with_rates: bool, facts: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Whether all ranks have come with this `key` and equal rates, and each rank's `facts`.

        Where they have not, each rank must go to a sync point next.
        """
        rates = self._rates if with_rates else []
        values = [rate.read() for rate in rates]
        with tf.device(HOST):
            # Bits are compared, because a NaN does not equal itself.
            common = tf.stack(
                [tf.constant(key, tf.int64), *(tf.bitcast(v, tf.int64) for v in values)]
            )
            own = tf.concat([common, facts], 0)
            [received] = dispatch(self._plan, [own])
            is_whole, table = self.as_table(received, own.shape[0])
            are_alike = is_whole & tf.reduce_all(table[:, : 1 + len(rates)] == common)
            for rate, value in zip(rates, values, strict=True):
                rate.agree_if(are_alike, value)
            return are_alike, table[:, 1 + len(rates) :]

    @contextmanager
    def propagating_errors(self) -> Iterator[None]:
        """An exception in the block is raised on the other ranks too, at their next sync point."""
        try:
            yield
        except Exception as error:
            if is_propagated(error):
                raise
            self.pg.steps.excuse()
            message = error.message if isinstance(error, tf.errors.OpError) else ""
            has_met_knock = self.is_ahead and _DISAGREEMENT in message and _TITLE in message
            if has_met_knock or _PEER_HAS_FAILED in message:
                self.gather(SyncPoint.FAILURE)  # This raises what the peer has to say.
            if not isinstance(error, _COLLECTIVE_ERRORS):
                with suppress(Exception):
                    self.gather(SyncPoint.FAILURE, describe_exception(mark_propagated(error)))
            raise

    def _error_of(self, reports: list[_Report]) -> Exception:
        by_rank = dict(zip(self.pg.ranks, reports, strict=True))
        if failed := [rank for rank, each in by_rank.items() if each.point is SyncPoint.FAILURE]:
            failed = [rank for rank in failed if by_rank[rank].content] or failed
            cause = by_rank[failed[0]].content or "an error of another rank's step"
            return RuntimeError(f"Keras failed on {name_ranks(failed)} with {cause}")
        points = name_values_by_rank((rank, each.point.value) for rank, each in by_rank.items())
        return RuntimeError(
            f"The ranks are at different points: {points}. Call fit and evaluate on every rank, "
            "with the same epochs and validation. To evaluate on one rank, use "
            "`with collectives.training.alone():`."
        )


def is_propagated(error: Exception) -> bool:
    return hasattr(error, _IS_PROPAGATED)


def mark_propagated(error: Exception) -> Exception:
    """Marks an error that the other ranks already know about, so that it is not sent again."""
    setattr(error, _IS_PROPAGATED, True)
    return error
