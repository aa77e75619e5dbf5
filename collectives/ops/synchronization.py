"""Keeping the ranks in step."""

from collections.abc import Iterator
from contextlib import contextmanager

import tensorflow as tf

from devices.internal import describe_exception

from ..dispatch import checking_arguments, current_mode, dispatch, named_process_group
from ..graph import eager
from ..graph.tf_internals import no_autograph
from ..planning.plans import Plan, Signature
from ..runtime.groups import Group
from ..runtime.steps import Harm, failures_so_far
from ..tf1 import named_ops
from .arguments import check_name, checked_timeout
from .objects import check_eager, exchange


@no_autograph
def barrier(
    timeout: float | None = None, *, group: Group | None = None, name: str | None = None
) -> tf.Tensor | None:
    """Returns once every rank has called it.

    Args:
        timeout: seconds that replace `RANKWISE_TIMEOUT`, for a wait that is known to be long. With
            0 it waits for ever.
        group, name: as for `allreduce`.

    Returns:
        None, or in a TensorFlow 1 graph a tensor for the Session to run.

    Example:
        collectives.barrier(timeout=3600)  # while rank 0 exports the model
    """
    with checking_arguments(group) as pg:
        check_name(name)
        seconds = checked_timeout(timeout)
    results = dispatch(Plan(pg, Signature("barrier", name), "barrier", timeout=seconds), [])
    return results[0] if results else None


@contextmanager
def local_root_first(
    timeout: float | None = None, *, group: Group | None = None, name: str | None = None
) -> Iterator[None]:
    """One rank per node runs the block first, say to download data, and then the others do.

    If a first rank raises, the others raise too and skip the block. It must hold no collectives.

    Args:
        timeout, group, name: as for `barrier`.

    Example:
        with collectives.local_root_first():
            path = tf.keras.utils.get_file(origin=url)
    """
    with checking_arguments(group) as pg:
        check_name(name)
        check_eager("local_root_first")
        seconds = checked_timeout(timeout)

    def synchronize(failure: str | None) -> None:
        failures = exchange(
            pg, Signature("local_root_first", name), failure, seconds, expects_equal=True
        )
        for rank, theirs in zip(pg.ranks, failures, strict=True):
            if theirs and not failure:
                raise RuntimeError(f"Rank {rank} failed inside local_root_first: {theirs}")

    if pg.team.on_own_node()[0] != pg.team.own:
        synchronize(None)
        yield
        return
    try:
        yield
    except Exception as error:
        synchronize(describe_exception(error))
        raise
    synchronize(None)


@contextmanager
def step(*, group: Group | None = None) -> Iterator[None]:
    """If the block raises on one rank, the others' next collective in it raises too.

    So all ranks can skip a bad batch together. A `tf.function` with collectives does this by
    itself. The block costs no communication.

    Args:
        group: as for `allreduce`. A rank that is not a member just runs the block.

    Example:
        with collectives.step():
            tf.debugging.check_numerics(loss, "bad batch")
            mean = collectives.allreduce(loss)
    """
    mode = current_mode()
    if mode is named_ops or (isinstance(group, Group) and group.rank is None):
        yield
        return
    pg, failures, harm = named_process_group(group), failures_so_far(), None
    if mode is eager:
        pg.steps.begin()
    try:
        yield
    except Exception:
        harm = Harm.LOST_UPDATE if pg.trained_variables else Harm.LOST_CALLS
        raise
    finally:
        if mode is eager:
            pg.steps.end(harm)
        elif harm and failures == failures_so_far():  # The function will not run on this rank.
            pg.steps.count_failure()
