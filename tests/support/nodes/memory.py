"""The memory that a rank holds."""

import ctypes
from pathlib import Path


class Heap(ctypes.Structure):
    """glibc's `mallinfo2`."""

    _fields_ = (("counts", ctypes.c_size_t * 10),)


def heap_bytes():
    (mallinfo := ctypes.CDLL(None).mallinfo2).restype = Heap
    counts = mallinfo().counts
    return counts[4] + counts[7]  # in mappings, and in use on the heap


def window_bytes():
    files = [each for each in Path("/proc/self/fd").iterdir() if each.exists()]
    return sum(512 * f.stat().st_blocks for f in files if "memfd:rankwise" in str(f.readlink()))
