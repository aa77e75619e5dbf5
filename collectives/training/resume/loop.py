"""`ResumableLoop`, which does for a script's own training loop what `AutoResume` does for `fit`."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from types import TracebackType
from typing import Any

import tensorflow as tf

from devices.internal import logger

from ...ops.objects import allgather_alike, check_eager
from ...runtime.groups import Group, process_group_of
from ..data import sharded_batches_in
from ..keras.internals import is_optimizer
from .saver import Saver
from .state.inventory import Inventory
from .state.mismatch import MismatchError, refusing
from .state.position import Data, Position
from .state.rates import StartingRates
from .store.encoding import copied
from .triggers import Schedule


class ResumableLoop:
    """Saves a training loop as it goes. The same script, run again, goes on from the saved step.

    Entering it restores the newest save, so build the model first. Leaving it saves once more.
    After SIGTERM or SIGUSR1 on any rank, all ranks save at the end of the step and raise
    `SystemExit(75)`. Entering, leaving and the end of each step and epoch are collectives.

    Args:
        directory: where the saves go. Each run needs one of its own.
        model: a Keras model, which is built.
        optimizer: a Keras optimizer. It need not be built.
        variables: a nest of further state: variables, optimizers, accumulators, random generators,
            and objects that have `variables`, such as other models and metrics.
        every_steps, every_seconds, keep: as for `AutoResume`.
        before_save: is called on every rank before each save, and may fill `values`.
        scale_rates: whether a saved learning rate follows a change of the script's own.
        group: the ranks that train together; all by default.

    Example:
        with ResumableLoop("saves", model=model, optimizer=optimizer) as loop:
            for epoch in loop.epochs(90):
                for x, y in loop.batches(sharded_batches):
                    train_step(x, y)
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        model: Any = None,
        optimizer: Any = None,
        variables: Any = (),
        every_steps: int | None = None,
        every_seconds: float | None = 600,
        keep: int = 2,
        before_save: Callable[[], object] | None = None,
        scale_rates: bool = True,
        group: Group | None = None,
    ) -> None:
        self._schedule = Schedule.checked(directory, every_steps, every_seconds, keep)
        self._model, self._before_save, self._group = model, before_save, group
        self._scales_rates = scale_rates
        self._things = [
            each for each in tf.nest.flatten([optimizer, variables]) if each is not None
        ]
        self.values: dict[str, Any] = {}
        """The script's own numbers, text, bytes and NumPy arrays, in lists, tuples and dicts.

        The first rank's are saved, and every rank gets them back.
        """
        self.is_resumed = False
        """Whether entering has restored a save."""
        self._saver: Saver | None = None
        self._stack = ExitStack()

    @property
    def step(self) -> int:
        """The number of steps that are done, in all attempts together."""
        return self._entered().step

    def __enter__(self) -> "ResumableLoop":
        check_eager("ResumableLoop")
        self._pg = process_group_of(self._group)
        self._inventory = self._take_inventory()
        self._rates = StartingRates(list(filter(is_optimizer, self._things)))
        self._position = Position()
        self._data: tuple[object, Data] | None = None
        self._saved_data: tuple[dict[str, Any], int] | None = None
        self._saved: dict[str, Any] | None = None
        """The state to go on from, until the first step."""
        self._is_checked = self._has_stopped = self._is_save_wanted = False
        self._is_in_epoch = self._is_in_batches = False
        self._read_epoch: int | None = None
        saver = Saver(self._schedule, self._group)
        with ExitStack() as stack:
            if saved := stack.enter_context(saver.running()):
                with refusing(saver.directory):
                    self._resume(saved)
            self._stack, self._saver = stack.pop_all(), saver
        self._began_at = saver.step, self._position.notes()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        if kind is not None:
            self._stack.__exit__(kind, error, trace)
            return
        with self._stack:
            is_left_early = self._is_in_epoch or self._is_in_batches
            self._has_stopped |= is_left_early
            has_moved = self._began_at != (self.step, self._position.notes())
            if is_left_early or has_moved or self._entered().is_due:
                self._save()

    def epochs(self, count: int) -> Iterator[int]:
        """Yields the epochs that are not done yet. A `break` finishes the run for good.

        Only `batches` can go on in the middle of an epoch. Without it, a save waits for the epoch's
        end, and an epoch in which no step has ended counts as one.

        Args:
            count: the number of epochs of the whole run.

        Example:
            for epoch in loop.epochs(90):
                print(f"Epoch {epoch} goes on after step {loop.step}.")
        """
        saver = self._entered()
        while self._position.epoch < count and not self._has_stopped:
            self._is_in_epoch, first_step = True, saver.step - self._position.batch
            yield self._position.epoch
            self._is_in_epoch = self._is_in_batches = False
            self._position = Position(self._position.epoch + 1)
            saver.step += saver.step == first_step
            self._save_if_due()

    def batches(self, data: Iterable[Any]) -> Iterator[Any]:
        """Yields this epoch's remaining batches, and ends a step after each.

        Args:
            data: equally many batches on every rank. `ShardedBatches` are set to the epoch.

        Example:
            for x, y in loop.batches(sharded_batches):
                train_step(x, y)
        """
        reader, position = self._reader_of(data), self._position
        if self._read_epoch == position.epoch:
            raise RuntimeError(
                f"Epoch {position.epoch} has already had its batches. Call loop.batches once for "
                "each epoch of loop.epochs."
            )
        self._read_epoch = position.epoch
        if self._has_stopped:
            return
        if self._saved and position.batch:  # What the script does as an epoch begins was done then.
            self._restore(self._saved)
        drawn = reader.go_to(position, [position.epoch] * len(sharded_batches_in(data)))
        iterator = iter(data)
        reader.discard(iterator, position.batch if drawn is None else drawn)
        for batch in iterator:
            self._is_in_batches = True
            yield batch
            self._is_in_batches = False
            position.batch += 1
            self._entered().step += 1
            self._save_if_due()

    def end_step(self, save: bool = False) -> None:
        """Counts a step, and saves if that is due. It is for loops that do not use `batches`.

        Args:
            save: whether to save whatever the schedule says. Within `batches` that happens after
                the batch, and otherwise within `epochs` after the epoch.

        Example:
            while loop.step < 10_000:
                train_step(*batch_for(loop.step))
                loop.end_step()
        """
        check_eager("ResumableLoop.end_step")
        self._entered().step += not self._is_in_batches
        self._is_save_wanted |= bool(save)
        # A later attempt would repeat the part of the epoch or batch that has been trained on.
        if not (self._is_in_epoch or self._is_in_batches):
            self._save_if_due()

    def _save_if_due(self) -> None:
        """For the moments from which a later attempt can go on."""
        saver = self._entered()
        if not self._is_checked:
            self._check_first_step()
        own, self._is_save_wanted = (saver.wish(), self._is_save_wanted), False
        wishes, saves = zip(*self._gather(own), strict=True)
        saver.agree(wishes)
        if any(saves) or (saver.is_due and not saver.postpones(self._inventory.open_window())):
            self._save()

    def _entered(self) -> Saver:
        if self._saver is None:
            raise RuntimeError("Enter the loop first: `with ResumableLoop(directory) as loop:`.")
        return self._saver

    def _take_inventory(self) -> Inventory:
        return Inventory(self._model, self._things, self._group)

    def _check_first_step(self) -> None:
        """What would keep a save from being restored shows now, and not after a failure."""
        self._is_checked, self._saved = True, None
        inventory = self._take_inventory()
        if inventory.count_variables() != self._inventory.count_variables():
            raise ValueError(
                "The first step has created variables, which ResumableLoop could not restore. "
                "Build each model before entering the loop, as by calling it on one batch."
            )
        inventory.trained_positions()
        self._inventory = inventory

    def _reader_of(self, data: object) -> Data:
        self._entered()
        if self._data is None or self._data[0] is not data:
            self._data = data, Data(data, self._group)
        saved, self._saved_data = self._saved_data, None
        if saved:
            with refusing(self._schedule.directory):
                scale = self._data[1].adopt(*saved)
            self._position.rescale(scale, None, None, runs_on=False)
        return self._data[1]

    def _resume(self, saved: dict[str, Any]) -> None:
        if "values" not in saved:
            raise MismatchError("it was made by AutoResume, and not by a ResumableLoop")
        self._inventory.check(saved)
        if self._scales_rates:
            self._rates.compare(saved["starting_rates"], self._pg)
        self._restore(saved)
        self._saved, self.is_resumed = saved, True
        self._position, self._has_stopped = Position(**saved["position"]), saved["has_stopped"]
        self._saved_data = saved["data"] and (saved["data"], saved["ranks"])
        if self._pg.rank == 0:
            text = "Resuming the run in %s after step %d."
            text += " The script had left its loop there." if self._has_stopped else ""
            logger.info(text, self._schedule.directory, saved["step"])

    def _restore(self, saved: dict[str, Any]) -> None:
        self._inventory.restore(saved)
        self._rates.scale()
        self.values.update(copied(saved["values"], "values"))

    def _save(self) -> None:
        if self._before_save:
            self._before_save()
        identity = (
            self._data[1].identity if self._data else self._saved_data and self._saved_data[0]
        )
        notes = {
            "position": self._position.notes(),
            "has_stopped": self._has_stopped,
            "data": identity,
            "starting_rates": self._rates.notes,
            "values": copied(self.values, "values", with_arrays=self._pg.rank == 0),
        }
        self._entered().save(notes, self._inventory.gather())

    def _gather(self, own: Any) -> list[Any]:
        return allgather_alike(own, group=self._group, name="resume")
