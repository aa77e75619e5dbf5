"""Finds the script's own line in a stack that is mostly libraries."""

import gc
import linecache
import os
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType

_OURS = ("devices", "collectives", "rankwise_plugins", "horovod", "byteps")
_LIBRARIES = (*_OURS, "tensorflow", "keras", "tf_keras", "tensorflow_estimator")
_pausing_collector = threading.RLock()


def innermost_frames() -> dict[int, FrameType]:
    """Each Python thread's current frame, by the thread's ident."""
    # Before Python 3.12, garbage may be collected while this call holds the lock on the list of
    # threads. Freeing a `threading.local`, as each graph has, then deadlocks with the GIL held.
    with _pausing_collector:
        was_enabled = gc.isenabled()
        try:
            gc.disable()
            return sys._current_frames()
        finally:
            if was_enabled:
                gc.enable()


def script_line(frames: Iterable[tuple[str, int]]) -> str:
    """Returns text such as `train.py:42: loss = allreduce(loss)`, or "" if no line is the script's.

    `frames` holds each frame's file and line number, innermost first.
    """
    return next(_script_lines(frames), "")


def line_of_thread(ident: int | None) -> str:
    """The script's line that a Python thread is at. An unknown `ident` means the main thread."""
    return next(script_lines_of_thread(ident), "")


def script_lines_of_thread(ident: int | None) -> Iterator[str]:
    """As `line_of_thread`, followed by the lines that led there."""
    frames = innermost_frames()
    frame = frames.get(ident or 0) or frames.get(threading.main_thread().ident or 0)
    stack = traceback.walk_stack(frame) if frame else ()
    return _script_lines((each.f_code.co_filename, line or 0) for each, line in stack)


def _script_lines(frames: Iterable[tuple[str, int]]) -> Iterator[str]:
    libraries = tuple(
        folder + os.sep
        for name in _LIBRARIES
        for folder in getattr(sys.modules.get(name), "__path__", ())
    )
    for file, line in frames:
        if not file.startswith(libraries) and not _is_python_itself(file):
            text = linecache.getline(file, line).strip()
            yield f"{file}:{line}: {text}" if text else f"{file}:{line}"


def _is_python_itself(file: str) -> bool:
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
    is_standard = file.startswith(sysconfig.get_path("stdlib") + os.sep) and not is_installed
    return is_standard or file.startswith("<frozen ")
