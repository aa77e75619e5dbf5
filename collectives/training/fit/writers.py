"""Keeps several ranks from writing one file, or one progress bar, at once."""

import os
from collections.abc import Callable
from functools import partial
from numbers import Number
from typing import Any

from .sync import StepSync, SyncPoint

# The attribute in which each of Keras's callbacks keeps its destination.
_DESTINATIONS = {
    "ModelCheckpoint": "filepath",
    "CSVLogger": "filename",
    "TensorBoard": "log_dir",
    "BackupAndRestore": "backup_dir",
    "OrbaxCheckpoint": "directory",
}


def with_one_writer_each(
    callbacks: list[Any], keras: Any, sync: StepSync, after_restore: Callable[[], object]
) -> list[Any]:
    """Drops each callback that writes to the same destination as one on a lower rank.

    Where all ranks have such a callback, the others get its state, such as the best loss so far.
    """
    destinations = [_destination(callback, keras) for callback in callbacks]
    by_rank = sync.gather(SyncPoint.START, destinations)
    taken = {each for theirs in by_rank[: sync.pg.rank] for each in theirs if each}
    kept = []
    for callback, destination in zip(callbacks, destinations, strict=True):
        if destination not in taken:
            kept.append(callback)
        if destination and destination[1] and all(destination in theirs for theirs in by_rank):
            share = partial(_share_attributes, callback, sync)
            restores = isinstance(callback, keras.callbacks.BackupAndRestore)
            hooks: dict[str, Any] = {"on_epoch_end": share, "on_train_end": share}
            hooks |= {"on_train_begin": lambda logs: after_restore()} if restores else {}
            kept.append(keras.callbacks.LambdaCallback(**hooks))
    return kept


def _share_attributes(callback: Any, sync: StepSync, *_: object) -> None:
    state = {name: each for name, each in vars(callback).items() if isinstance(each, Number | None)}
    vars(callback).update(sync.from_first(SyncPoint.CALLBACK, state))


def _destination(callback: Any, keras: Any) -> tuple[str, str] | None:
    if isinstance(callback, keras.callbacks.ProgbarLogger):
        return "ProgbarLogger", ""
    for name, attribute in _DESTINATIONS.items():
        if isinstance(callback, getattr(keras.callbacks, name, ())):
            return name, os.path.abspath(getattr(callback, attribute))  # noqa: PTH100
    return None
