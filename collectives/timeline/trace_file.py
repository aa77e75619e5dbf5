"""The file, which is valid JSON after every write."""

import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from devices import ConfigurationError

_END = b"\n]}\n"


class Span(NamedTuple):
    """One call on one rank. Times are nanoseconds since the timeline began."""

    group: "GroupName"
    number: int
    """Counts the group's calls alike on all ranks. 0 if they never agreed on this one."""
    size: int
    began: int
    opened: int
    ended: int
    title: str


class GroupName(NamedTuple):
    key: tuple[int, ...]
    first_rank: int
    size: int
    label: str


class TraceFile:
    """Each rank is a process. Its calls share one lane, unless several are under way at once."""

    def __init__(self, path: Path, hosts: Sequence[str]) -> None:
        try:
            self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        except OSError as error:
            raise ConfigurationError(
                f"The timeline cannot be written to {path}: {error.strerror}. Name a file in a "
                "folder that exists, and that rank 0 may write to."
            ) from None
        self._length = 0
        self._lanes_busy_until: list[list[int]] = [[] for _ in hosts]
        labels = (
            {"ph": "M", "pid": rank, "name": name, "args": arguments}
            for rank, host in enumerate(hosts)
            for name, arguments in (
                ("process_name", {"name": f"rank {rank} ({host})"}),
                ("process_sort_index", {"sort_index": rank}),
            )
        )
        self._append('{"traceEvents": [\n' + ",\n".join(map(json.dumps, labels)))

    def add(self, rank: int, spans: Iterable[Span]) -> None:
        events = (event for span in spans for event in self._events(rank, span))
        self._append("".join(f",\n{json.dumps(event)}" for event in events))

    def close(self) -> None:
        os.close(self._file)

    def _events(self, rank: int, span: Span) -> Iterable[dict[str, object]]:
        busy_until = self._lanes_busy_until[rank]
        lane = next((i for i, end in enumerate(busy_until) if end <= span.began), len(busy_until))
        busy_until[lane : lane + 1] = [span.ended]
        details = {"group": span.group.label, "call": span.number, "bytes": span.size}
        for kind, name, start, end in (
            ("wait", f"wait: {span.title}", span.began, span.opened),
            ("transfer", span.title, span.opened, span.ended),
        ):
            if kind == "wait" or span.number:
                place = {"pid": rank, "tid": lane, "ts": start / 1e3, "dur": (end - start) / 1e3}
                yield {"ph": "X", "cat": kind, "name": name, **place, "args": details}

    def _append(self, text: str) -> None:
        """In one write that ends the JSON again, so a job that is killed leaves it whole."""
        data = text.encode()
        try:
            if os.pwrite(self._file, data + _END, self._length) < len(data + _END):
                raise OSError("the disk is full")
        except OSError:
            os.pwrite(self._file, _END, self._length)
            os.ftruncate(self._file, self._length + len(_END))
            raise
        self._length += len(data)
