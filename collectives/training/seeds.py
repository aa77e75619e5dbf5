"""Gives each rank random numbers of its own, even where the script has seeded all ranks alike."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from zlib import crc32

import numpy as np
import tensorflow as tf

from ..graph import patches
from ..graph.tf_internals import global_seed_changed
from ..graph.xla import is_compiling
from ..ops.objects import allgather_alike
from ..runtime.groups import Group, process_group_of
from .keras.internals import is_seed_state, tf_variable, unique
from .step_scope import setting

_generator: ContextVar[tf.random.Generator | None] = ContextVar("generator", default=None)


def separate_seeds(variables: Sequence[Any], group: Group | None) -> None:
    """Changes the state of each random generator among `variables` that a lower rank has too."""
    rank = process_group_of(group).rank
    states = unique(tf_variable(each) for each in variables if is_seed_state(each))
    values = [each.numpy() for each in states]
    by_rank = allgather_alike([each.tobytes() for each in values], group=group, name="seeds")
    taken = {each for theirs in by_rank[:rank] for each in theirs}
    for state, old in zip(states, values, strict=True):
        if old.tobytes() in taken:
            generator = np.random.default_rng([rank, crc32(old.tobytes())])
            state.assign(generator.integers(2**30, size=old.shape).astype(old.dtype))


def new_generator(rank: int) -> tf.random.Generator:
    """For a compiled step. It follows from the global seed, if there is one."""
    return tf.random.Generator.from_seed(_mixed(tf.compat.v1.get_seed(None)[0], rank))


@contextmanager
def own_random_ops(rank: int, generator: tf.random.Generator | None) -> Iterator[None]:
    """In the block, TensorFlow's random ops differ by rank. Compiled ones use `generator`."""
    if generator is not None:
        patches.draw_from(_generator_in_use)
    with (
        global_seed_changed(lambda seed: _mixed(seed, rank) if rank else seed),
        setting(_generator, generator),
    ):
        yield


def _generator_in_use() -> tf.random.Generator | None:
    return _generator.get() if is_compiling() else None


def _mixed(seed: int | None, rank: int) -> int:
    return secrets.randbits(31) if seed is None else crc32(f"{seed} {rank}".encode()) >> 1
