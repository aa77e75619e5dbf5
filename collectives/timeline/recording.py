"""Carries each rank's spans to the first rank, twice a second, on a thread of its own."""

import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_uint64
from pathlib import Path
from typing import NamedTuple

from devices.internal import MpiTeam, describe_exception, exits, logger, name_ranks

from ..runtime import core
from . import clocks
from .stragglers import Stragglers
from .trace_file import GroupName, Span, TraceFile

PERIOD_SECONDS = 0.5
MOST_QUEUED_BYTES = 32 << 20
CLOSING_SECONDS = 10  # how long the first rank waits for the others' last spans


class _Batch(NamedTuple):
    lines: bytes
    groups: dict[int, GroupName]
    origin: int
    dropped: int
    is_last: bool

    def spans(self) -> list[Span]:
        spans = []
        for line in self.lines.decode(errors="replace").split("\n")[:-1]:
            *numbers, title = line.split("\t", 6)
            channel, number, size, *times = map(int, numbers)
            began, opened, ended = (each - self.origin for each in times)
            spans.append(Span(self.groups[channel], number, size, began, opened, ended, title))
        return spans


class Recording:
    def __init__(self, team: MpiTeam, path: Path) -> None:
        self._team, self._path = team, path
        self._hosts = team.roster.hosts
        self._messenger = team.watchdog.messenger if team.watchdog else None
        self._file: TraceFile | None = None
        self._inbox: deque[tuple[int, _Batch]] = deque()
        self._unfinished = set(range(team.size) if self._messenger and team.rank == 0 else [0])
        self._stragglers, self._dropped = Stragglers(), 0
        self._has_warned = False
        self._lock, self._stop = threading.Lock(), threading.Event()
        team.together(self._open)
        self._origin = clocks.origin(team)
        if self._file is not None:
            self._file.count_from(self._origin)
        core.library().rankwise_record_timeline(True)
        exits.abort_hooks.append(self._save_what_there_is)
        self._thread = threading.Thread(target=self._run, name="rankwise-timeline", daemon=True)
        self._thread.start()

    def finish(self) -> None:
        core.library().rankwise_record_timeline(False)
        self._stop.set()
        self._thread.join()
        exits.abort_hooks.remove(self._save_what_there_is)
        with self._surviving():
            self._collect(is_last=True)
        if self._team.rank != 0:
            return
        deadline = time.monotonic() + (0.3 if exits.is_failing() else CLOSING_SECONDS)
        while self._write() and time.monotonic() < deadline:
            time.sleep(0.01)
        if self._file is not None:
            self._file.close()
        self._file = None
        notes = [f"Wrote the timeline to {self._path}.", self._stragglers.verdict(self._hosts)]
        if self._dropped:
            notes.append(f"{self._dropped} calls are missing: they came too fast to be written.")
        if self._unfinished:
            notes.append(f"It ends before {name_ranks(self._unfinished)} did.")
        logger.info("%s", " ".join(notes))

    def _open(self) -> None:
        if self._team.rank == 0:
            self._file = TraceFile(self._path, self._hosts)
            if self._messenger:
                self._messenger.handlers[_Batch] = self._receive

    def _run(self) -> None:
        while not self._stop.wait(PERIOD_SECONDS):
            # Behind a backlog, spans stay in the core, which holds only so many.
            if not (self._messenger and self._messenger.backlog):
                with self._surviving():
                    self._collect(is_last=False)
            self._write()

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        """Keeps a fault in one batch from costing the later ones, or the job."""
        try:
            yield
        except Exception as error:
            if not self._has_warned:
                self._has_warned = True
                cause = describe_exception(error)
                logger.warning("The timeline in %s lacks some calls: %s", self._path, cause)

    def _save_what_there_is(self) -> None:
        self._collect(is_last=False)
        self._write()

    def _collect(self, is_last: bool) -> None:
        dropped = c_uint64()
        with self._lock:
            lines = core.library().rankwise_take_timeline(byref(dropped))
        if not (lines or is_last):
            return
        channels = {int(line[: line.index(b"\t")]) for line in lines.split(b"\n")[:-1]}
        groups = {each: _name_group(*core.members_by_channel[each]) for each in channels}
        batch = _Batch(lines, groups, self._origin, dropped.value, is_last)
        if self._team.rank == 0:
            self._receive(0, batch)
        elif self._messenger:
            self._messenger.send(0, batch)

    def _receive(self, rank: int, batch: _Batch) -> None:
        if self._file is None:
            return
        if sum(len(each.lines) for _, each in self._inbox.copy()) > MOST_QUEUED_BYTES:
            batch = batch._replace(lines=b"", dropped=batch.dropped + batch.lines.count(b"\n"))
        self._inbox.append((rank, batch))

    def _write(self) -> bool:
        """Returns whether more is to come."""
        with self._lock:
            for _ in range(len(self._inbox)):
                rank, batch = self._inbox.popleft()
                self._dropped += batch.dropped
                self._unfinished -= {rank} if batch.is_last else set()
                with self._surviving():
                    spans = batch.spans()
                    self._stragglers.add(rank, spans)
                    self._store(rank, spans)
        return bool(self._unfinished) and self._file is not None

    def _store(self, rank: int, spans: list[Span]) -> None:
        try:
            if self._file is not None:
                self._file.add(rank, spans)
        except OSError as error:
            logger.warning(
                "The timeline in %s ends here, and the job goes on: %s", self._path, error
            )
            self._file, file = None, self._file
            assert file is not None
            file.close()


def _name_group(key: tuple[int, ...], ranks: Sequence[int]) -> GroupName:
    return GroupName(key, ranks[0], len(ranks), name_ranks(ranks))
