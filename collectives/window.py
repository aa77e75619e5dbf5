"""Memory that all ranks of a node map."""

import ctypes
import mmap
import os
import secrets
from pathlib import Path

from devices import Team

FOLDER = Path("/dev/shm")


def share_window(team: Team, size: int) -> mmap.mmap:
    """`size` zeros for all of `team`, or else a `ConfigurationError` on all."""
    if team.size == 1:
        return mmap.mmap(-1, size)
    path = team.allgather(FOLDER / f"rankwise-{secrets.token_hex(8)}")[0]
    windows = []

    def create() -> None:
        if team.rank == 0:
            file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
            try:
                # Reserved now: on a full /dev/shm, touching a merely promised page is a SIGBUS.
                os.posix_fallocate(file, 0, size)
            finally:
                os.close(file)

    def attach() -> None:
        with path.open("r+b") as file:
            windows.append(mmap.mmap(file.fileno(), size))

    try:
        team.together(create)
        team.together(attach)
    finally:
        # Without a name, the memory goes when the last rank does, however that rank ends.
        if team.rank == 0 and path.exists():
            path.unlink()
    return windows[0]


def address_of(window: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(window))
