"""The saves of a group of ranks, whose nodes may or may not share the directory.

Of the ranks that see the same folder, the first writes. So a run outlives any node, even if each
has only a disk of its own.
"""

import secrets
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from devices.internal import describe_exception, logger, tell_launcher

from ....ops.objects import allgather_alike, broadcast_object
from ....runtime.groups import Group, process_group_of
from ....saving.drafts import PREFIX
from .directory import Directory
from .encoding import decode
from .files import Save
from .writer import Writer

T = TypeVar("T")


class Store:
    """Its methods are collectives, but for `submit`, `wait`, `failure` and `close`."""

    def __init__(self, path: Path, keep: int, group: Group | None) -> None:
        self._directory, self._group = Directory(path, keep), group
        self._pg = process_group_of(group)
        self._writer = Writer(self._write)
        self._writers: list[int] = []
        self._serial = 0
        self.lacks_copies = False
        """Whether `open` has found a folder without the newest save."""

    @property
    def is_writer(self) -> bool:
        return self._pg.rank in self._writers

    def open(self) -> dict[str, Any] | None:
        """Returns the state of the newest whole save, or None if the run has none."""
        self._writers = self._choose_writers()
        found = self._together(self._find_newest)
        saves = [(newest, -place) for place, (newest, _) in enumerate(found) if newest]
        damages = [each for _, theirs in found for each in theirs]
        if damages and not saves:
            raise ValueError(
                f"No save in {self._directory.path} is whole. {damages[0]}. Put a whole one there, "
                "or remove the directory to start over."
            )
        for damage in damages if self._pg.rank == 0 else ():
            logger.warning("%s. The save before it is used.", damage)
        if not saves:
            return None
        newest, place = max(saves)
        self._serial = newest[1]
        self.lacks_copies = any(found[each][0] != newest for each in self._writers)
        return self._send_newest(-place)

    def for_writers(self, value: T) -> T:
        """The first rank's value, on every rank that writes."""
        if len(self._writers) == 1:
            return value
        return self._broadcast(value, 0)

    def submit(self, make_save: Callable[[], Save]) -> None:
        """All ranks call it, and the writers among them make the save."""
        self._serial += 1
        if self.is_writer:
            save = make_save()
            save.state["serial"] = self._serial
            self._writer.submit(save)

    def wait(self) -> None:
        self._writer.wait()

    def failure(self) -> OSError | None:
        """The error for all ranks to raise, if this one has failed to write a save."""
        if (error := self._writer.error) is None:
            return None
        number = getattr(error, "errno", None)
        text = (
            f"Cannot save to {self._directory.path} on {self._pg.team.own.host}: "
            f"{getattr(error, 'strerror', None) or describe_exception(error)}. The earlier saves "
            "are intact. Make room or mend the directory, and run the job again to go on from them."
        )
        return OSError(number, text) if number else OSError(text)

    def close(self) -> None:
        self.wait()
        self._directory.unlock()

    def _write(self, save: Save) -> None:
        self._directory.add(save)
        if self._pg.rank == 0:
            tell_launcher("saved", save.state["step"])

    def _choose_writers(self) -> list[int]:
        """A rank leaves a mark in its folder, and the nodes that see the mark need not write."""
        team, path = self._pg.team, self._directory.path
        stem = self._broadcast(f"{PREFIX}mark-{secrets.token_hex(8)}-", 0)
        mark, is_first = path / f"{stem}{team.rank}", team.rank == 0

        def leave_mark() -> bool:
            try:
                path.mkdir(parents=True, exist_ok=True)
                mark.touch()
            except OSError as error:
                if is_first:
                    raise OSError(
                        error.errno,
                        f"Cannot save to {path}: {error.strerror}. Name a directory that can be "
                        "written to.",
                    ) from None
                return False
            return True

        def is_lowest() -> bool:
            seen = (int(each.name.removeprefix(stem)) for each in path.glob(f"{stem}*"))
            return min(seen) == team.rank

        try:
            # Most directories are shared, and then only the first rank creates a file.
            self._together(lambda: is_first and leave_mark())
            leads = team.on_own_node()[0] == team.own
            is_apart = self._together(
                lambda: leads and not any(path.glob(f"{stem}0")) and leave_mark()
            )[team.rank]
            writes = self._together(lambda: is_first or (is_apart and is_lowest()))
        finally:
            with suppress(OSError):
                mark.unlink()
        return [place for place, each in enumerate(writes) if each]

    def _find_newest(self) -> tuple[tuple[int, int] | None, list[str]]:
        if not self.is_writer:
            return None, []
        self._directory.lock()
        newest, host = self._directory.find_newest(), self._pg.team.own.host
        damaged = self._directory.damaged.items()
        return newest, [f"The save {path} on {host} is damaged: {why}" for path, why in damaged]

    def _send_newest(self, place: int) -> dict[str, Any]:
        arrays: dict[str, Any] = {}

        def read() -> Any:
            if self._pg.rank == place:
                contents = self._directory.read_newest()
                arrays.update(contents.arrays)
                return contents.document, list(arrays)
            return None

        document, names = self._together(read)[place]
        for name in names:  # One at a time, since a pickle of all would double the memory.
            arrays[name] = self._broadcast(arrays.get(name), place)
        state: dict[str, Any] = decode(document, arrays)
        return state

    def _broadcast(self, value: T, place: int) -> T:
        return broadcast_object(value, self._pg.ranks[place], group=self._group, name="resume")

    def _together(self, step: Callable[[], T]) -> list[T]:
        """Each rank's result. If one rank's files are in the way, all ranks raise its error."""
        try:
            own: Any = step()
        except (OSError, ValueError) as error:
            own = error
        results = allgather_alike(own, group=self._group, name="resume")
        for each in results:
            if isinstance(each, Exception):
                raise each
        return results
