"""Memory that all ranks of a node map, and only their owner can open."""

import ctypes
import mmap
import os
import secrets
from contextlib import ExitStack
from pathlib import Path

from devices import ConfigurationError
from devices.internal import MpiTeam

from . import core

FOLDER = Path("/dev/shm")


def share_window(team: MpiTeam) -> mmap.mmap:
    """Zeros for the ranks of each node of `team`, or else a `ConfigurationError` on all."""
    if len(team.nodes()) == team.size:
        return private_window()
    try:
        return _share(team, is_named=False)
    except ConfigurationError:  # ranks in containers of their own cannot see each other in /proc
        return _share(team, is_named=True)


def private_window() -> mmap.mmap:
    return mmap.mmap(-1, core.window_bytes(1))


def address_of(window: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(window))


def _share(team: MpiTeam, is_named: bool) -> mmap.mmap:
    """A nameless window takes only the pages that are used, and goes when its last rank does."""
    node = team.on_own_node()
    size = core.window_bytes(len(node))

    def create() -> tuple[Path, int]:
        if is_named:
            path = FOLDER / f"rankwise-{secrets.token_hex(8)}"
            file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
            until_attached.callback(path.unlink)
        else:
            file = core.create_memory_file()
            path = Path(f"/proc/{os.getpid()}/fd/{file}")
        until_attached.callback(os.close, file)
        os.fchmod(file, 0o600)
        os.ftruncate(file, size)
        if is_named:  # On a full /dev/shm, touching a merely promised page is a SIGBUS.
            os.posix_fallocate(file, 0, size)
        return path, _identity(os.fstat(file))

    def attach(path: Path, identity: int) -> mmap.mmap:
        if _identity(path.stat()) != identity:
            raise ConfigurationError(f"{path} is another file here.")
        with path.open("r+b") as file:
            return mmap.mmap(file.fileno(), size)

    with ExitStack() as until_attached:
        own = team.all_or_none(lambda: create() if team.own == node[0] else (FOLDER, 0))
        offer = team.among(node, own)[0]
        return team.all_or_none(lambda: attach(*offer))


def _identity(status: os.stat_result) -> int:
    return status.st_dev << 64 | status.st_ino
