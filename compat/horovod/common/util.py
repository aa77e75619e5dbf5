"""Horovod's helpers that scripts and libraries import, although it does not document them."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import accumulate, pairwise
from typing import Any

from . import build_info


def extension_available(ext_base_name: str, verbose: bool = False) -> bool:
    """Whether `horovod.<ext_base_name>` can be imported, which only `tensorflow` can."""
    return ext_base_name == "tensorflow" and find_spec("tensorflow") is not None


def check_extension(ext_name: str, *location: str) -> None:
    if not extension_available(ext_name.removeprefix("horovod.")):
        raise ImportError(f"{ext_name} is not available. rankwise-horovod serves only TensorFlow.")


def gpu_available(ext_base_name: str, verbose: bool = False) -> bool:
    """Whether TensorFlow finds a GPU. Asking does not start its runtime."""
    if not extension_available(ext_base_name):
        return False
    import tensorflow as tf

    return bool(tf.config.list_physical_devices("GPU"))


def mpi_built(verbose: bool = False) -> bool:
    return build_info.mpi_built()


def gloo_built(verbose: bool = False) -> bool:
    return build_info.gloo_built()


def nccl_built(verbose: bool = False) -> int:
    return build_info.nccl_built()


def ddl_built(verbose: bool = False) -> bool:
    return build_info.ddl_built()


def ccl_built(verbose: bool = False) -> bool:
    return build_info.ccl_built()


@contextmanager
def env(**variables: str | None) -> Iterator[None]:
    """Sets environment variables for the length of the block. None leaves one as it is."""
    given = {name: value for name, value in variables.items() if value is not None}
    earlier = {name: os.environ[name] for name in given if name in os.environ}
    try:
        os.environ.update(given)
        yield
    finally:
        for name in given:
            os.environ.pop(name, None)
        os.environ.update(earlier)


def num_rank_is_power_2(num_rank: int) -> bool:
    return num_rank > 0 and int(num_rank).bit_count() == 1


def split_list(items: Sequence[Any], parts: int, /) -> list[Sequence[Any]]:
    """Consecutive parts whose lengths differ by one at most, the longer ones first."""
    lengths = (len(range(part, len(items), parts)) for part in range(parts))
    return [items[start:end] for start, end in pairwise(accumulate(lengths, initial=0))]
