"""Moves whole values of slots between the ranks, to save them or after they have been restored."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import tensorflow as tf

from devices.internal import name_values_by_rank

from ....ops.movement import alltoall
from ....ops.objects import allgather_alike
from ....runtime.groups import ProcessGroup
from ...keras.internals import variable_name
from ...step_scope import announce
from .slots import Slot, Slots
from .spill import Array, SpillFile, spill_failure

# About so many bytes arrive at a rank in each round between nodes.
ROUND_BYTES = 16 << 20

Part = tuple[int, Array]
"""An offset in the file, and the values that belong there."""


def gather(slots: Slots) -> None:
    """Puts all ranks' slices into one file per node, from which each rank can read whole values."""
    pg = slots.pg
    own = [slot.history for slot in slots.all], all(slot.is_whole for slot in slots.all)
    histories, are_whole = zip(*_exchange(pg, own), strict=True)
    _check_alike(slots.all, histories, pg)
    if all(are_whole):
        return
    for slot in slots.all:
        slot.forget_whole()
    failures: list[str] = []
    file, is_maker, paths = _open_on_each_node(pg, failures)
    for arrived in _rounds(slots.all, pg, is_local=len(set(paths)) == 1):
        for rank, parts in arrived.items():
            if file and (rank == pg.rank or (is_maker and paths[rank] != file.path)):
                with _noting(failures):
                    for offset, values in parts:
                        file.write(offset, values)
    # Training can go on without the file, so only a rank that goes on to read it raises.
    slots.failure = next((each[0] for each in _exchange(pg, failures) if each), "")
    if slots.failure or not file:
        announce(pg, f"The optimizer cannot be saved. {slots.failure}")
        return
    updates = int(slots.updates)
    for slot in slots.all:
        slot.found_in(file, updates)


def scatter_slots(slots: Sequence[Slot], root: int, pg: ProcessGroup) -> None:
    """Gives each rank its slices of the whole values that the global rank `root` has."""
    own = [(slot.history, slot.piece, slot.is_whole) for slot in slots]
    place = pg.ranks.index(root)
    for slot, reports in zip(slots, zip(*_exchange(pg, own), strict=True), strict=True):
        histories, pieces, are_whole = zip(*reports, strict=True)
        is_own_group = slot.owner.pg is pg
        if is_own_group and len(set(histories)) == 1:
            continue
        if not are_whole[place]:
            raise _apart_error(slot, histories, pg) if is_own_group else slot.stale_error()
        sent = [slot.elements(each) for each in pieces] if pg.rank == place else []
        values = np.concatenate([np.empty(0, slot.dtype), *sent])
        splits = list(map(len, sent)) or [0] * pg.size
        received, _ = alltoall(values, splits, group=pg.group, name="the optimizer's state")
        if pg.rank != place:
            slot.slice.assign(received)
            slot.history = histories[place]
            slot.forget_whole()


def _exchange(pg: ProcessGroup, own: object) -> list[Any]:
    return allgather_alike(own, group=pg.group, name="gather_optimizer_state")


def _check_alike(slots: list[Slot], by_rank: Sequence[list[str]], pg: ProcessGroup) -> None:
    if len(set(map(len, by_rank))) > 1:
        counts = name_values_by_rank(zip(pg.ranks, map(len, by_rank), strict=True))
        raise tf.errors.FailedPreconditionError(
            None, None, f"The ranks' optimizers have different numbers of slots: {counts}."
        )
    for slot, histories in zip(slots, zip(*by_rank, strict=True), strict=True):
        if len(set(histories)) > 1:
            raise _apart_error(slot, histories, pg)


def _apart_error(slot: Slot, histories: Sequence[str], pg: ProcessGroup) -> tf.errors.OpError:
    return tf.errors.FailedPreconditionError(
        None,
        None,
        f"The ranks' slices of {variable_name(slot.variable)} do not belong together, because they "
        f"were given different values: {name_values_by_rank(zip(pg.ranks, histories, strict=True))}"
        ". Restore a sharded optimizer on every rank. Or restore it on the first, and call "
        "broadcast_variables(optimizer.variables) before the next update.",
    )


def _open_on_each_node(
    pg: ProcessGroup, failures: list[str]
) -> tuple[SpillFile | None, bool, list[str | None]]:
    """This rank's file, whether it has made that file, and the path of each rank's."""
    team, made, opened = pg.team, None, None
    first = pg.ranks.index(team.on_own_node()[0].rank)
    try:
        if pg.rank == first:
            with _noting(failures):
                made = SpillFile()
        path = _exchange(pg, made and made.path)[first]
        if path and not made:
            with suppress(OSError):  # Ranks in containers of their own cannot see it.
                opened = SpillFile(path)
            with _noting(failures):
                made = None if opened else SpillFile()
        file = made or opened
        return file, made is not None, _exchange(pg, file and file.path)
    finally:
        if made:
            made.unlink()


def _rounds(slots: list[Slot], pg: ProcessGroup, is_local: bool) -> Iterator[dict[int, list[Part]]]:
    """The parts that this rank learns of, by their owner. With one file it needs only its own."""
    batches = _batches(slots, ROUND_BYTES // pg.size)
    if is_local:
        yield from ({pg.rank: each} for each in batches)
        return
    while any(by_rank := _exchange(pg, next(batches, []))):
        yield dict(enumerate(by_rank))


def _batches(slots: list[Slot], limit: int) -> Iterator[list[Part]]:
    """This rank's slices, in lists of fewer than twice `limit` bytes."""
    batch: list[Part] = []
    filled = 0
    for slot in (each for each in slots if each.piece):
        values, step = slot.slice.numpy(), max(1, limit // slot.dtype.itemsize)
        for start in range(0, len(values), step):
            batch.append((slot.offset_of(slot.piece[start]), values[start : start + step]))
            if (filled := filled + batch[-1][1].nbytes) >= limit:
                yield batch
                batch, filled = [], 0
    if batch:
        yield batch


@contextmanager
def _noting(failures: list[str]) -> Iterator[None]:
    """A rank whose file fails must still make its calls, or the others would wait for it."""
    try:
        yield
    except OSError as error:
        failures.append(spill_failure(error))
