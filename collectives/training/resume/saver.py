"""Lets the ranks agree on when to save, saves, and ends the job after a signal."""

import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from devices.internal import EXIT_SAVED, logger, name_values_by_rank, tell_launcher

from ...ops.objects import allgather_alike
from ...runtime.groups import Group, process_group_of
from .store.files import Save
from .store.ranks import Store
from .triggers import Schedule, Signals


class Wish(NamedTuple):
    """What one rank alone may know."""

    is_time: bool
    signals: set[int]
    failure: OSError | None


class Saver:
    """For one `fit` or custom loop."""

    def __init__(self, schedule: Schedule, group: Group | None) -> None:
        self.directory, self.group = schedule.directory, group
        self._schedule, self._pg = schedule, process_group_of(group)
        self._store, self._signals = Store(self.directory, schedule.keep, group), Signals()
        self.step = 0
        """The steps of all attempts. The caller counts them."""
        self._saved_step = 0
        self._next_time = float("inf")
        self._is_agreed = False
        self._agreed_signals: set[int] = set()
        self._postponed = 0

    @contextmanager
    def running(self) -> Iterator[dict[str, Any] | None]:
        """Gives the state to go on from, if there is one. The last write ends with the block."""
        self._check_same_steps()
        with ExitStack() as stack:
            listens = self._signals.take()
            stack.callback(self._signals.give_back)
            stack.callback(self._store.close)
            # The caller's is the only reference, so that the memory is freed once it has restored.
            found = [self._store.open()]
            self.step = self._saved_step = found[0]["step"] if found[0] else 0
            self._is_agreed = self._store.lacks_copies
            self._restart_clock()
            if all(self._gather(listens)) and self._pg.rank == 0:
                tell_launcher("listens")
                stack.callback(tell_launcher, "deaf")
            yield found.pop()
            self._settle()
        if self._signals.received:  # It has come too late for the ranks to agree on it.
            signal.raise_signal(min(self._signals.received))

    def has_wish(self) -> bool:
        """Whether this rank needs the others to `agree`. It is called for every step."""
        return bool(
            self._signals.received or time.monotonic() > self._next_time or self._store.failure()
        )

    def wish(self) -> Wish:
        is_time = time.monotonic() > self._next_time
        return Wish(is_time, self._signals.received.copy(), self._store.failure())

    def agree(self, wishes: Sequence[Wish]) -> None:
        """Takes every rank's wish."""
        for each in wishes:
            if each.failure:
                raise each.failure
            self._agreed_signals |= each.signals
            self._is_agreed |= each.is_time or bool(each.signals)

    @property
    def is_due(self) -> bool:
        """It is the same on all ranks."""
        return self._is_agreed or self._schedule.is_due(self._saved_step, self.step)

    def postpones(self, open_window: int) -> bool:
        """Whether to wait for the end of an accumulation window of so many steps, if any is open.

        Its sums are as large as the model, on every rank. But with `steps_per_execution`, no call
        may ever end where a window does.
        """
        self._postponed += 1
        return self._postponed < open_window

    def save(self, notes: dict[str, Any], copy_variables: Callable[[], Save]) -> None:
        """Saves the first rank's `notes` and the variables, and then exits if a signal has come."""
        notes = self._store.for_writers(notes)

        def make_save() -> Save:
            state, weights = copy_variables()
            return Save({"step": self.step, "ranks": self._pg.size, **notes, **state}, weights)

        self._store.submit(make_save)
        self._saved_step, self._is_agreed, self._postponed = self.step, False, 0
        self._restart_clock()
        if self._agreed_signals:
            self._settle()

    def _settle(self) -> None:
        """Waits until every writer is done."""
        self._store.wait()
        self.agree(self._gather(self.wish()))
        if not self._agreed_signals:
            return
        if self._pg.rank == 0:
            logger.warning(
                "Saved step %d in %s after %s, and exiting with code %d. The job's next start goes "
                "on from there.",
                self._saved_step,
                self.directory,
                signal.Signals(min(self._agreed_signals)).name,
                EXIT_SAVED,
            )
        self._signals.ignore_at_exit()
        self._signals.call_scripts_handlers()
        raise SystemExit(EXIT_SAVED)

    def _check_same_steps(self) -> None:
        if len(set(by_rank := self._gather(self._schedule.every_steps))) > 1:
            values = name_values_by_rank(zip(self._pg.ranks, by_rank, strict=True))
            raise ValueError(f"The ranks differ in every_steps: {values}. Give all the same.")

    def _restart_clock(self) -> None:
        if self._pg.rank == 0:
            self._next_time = time.monotonic() + self._schedule.every_seconds

    def _gather(self, own: Any) -> list[Any]:
        return allgather_alike(own, group=self.group, name="resume")
