"""Checks that a job, however it ended, left no process and no shared memory."""

import os
import signal
import time
from contextlib import contextmanager, suppress
from pathlib import Path


def processes_running(script):
    """`script` is a path that only the caller's own job has among its arguments."""
    found = []
    for command_line in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if script.encode() in command_line.read_bytes().split(b"\0"):
                found.append(int(command_line.parent.name))
    return found


def named_windows():
    return set(Path("/dev/shm").glob("rankwise-*"))


@contextmanager
def nothing_left_behind(script, patience=15):
    before = named_windows()
    try:
        yield
        deadline = time.monotonic() + patience
        while processes_running(script) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert not processes_running(script)
        assert named_windows() <= before
    finally:
        for pid in processes_running(script):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
