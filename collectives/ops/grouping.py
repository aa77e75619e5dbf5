"""Forms a group of some ranks."""

import operator
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any, SupportsIndex

from devices.internal import active_job, name_ranks, name_values_by_rank, open_host_transport

from ..dispatch import counting_skipped_call
from ..graph.tf_internals import no_autograph
from ..runtime.groups import Group, ProcessGroup, process_group_of
from .objects import allgather_alike, check_eager


@no_autograph
def new_group(ranks: Iterable[SupportsIndex]) -> Group:
    """Forms a group. Every rank of the job calls this, with the same ranks, members or not.

    Args:
        ranks: the members' global ranks.

    Returns:
        The `Group`, whose `rank` is None on the ranks that are not members.

    Example:
        pair = collectives.new_group([0, 1])
    """
    world, job = process_group_of(None), active_job()
    with counting_skipped_call(world):
        check_eager("new_group")
        members = _checked_ranks(ranks, world.size)
    if world.late_binding:  # a collective would bind devices that the script may yet choose
        by_rank = list(job.team.tally(members))
    else:  # as a collective, so that a rank which makes another call gets an error
        by_rank = allgather_alike(members, group=None, name="new_group")
    # Equal lists are one object, which spares a comparison of thousands of ranks for each rank.
    if any(each is not by_rank[0] and each != by_rank[0] for each in by_rank):
        values = name_values_by_rank((rank, str(list(each))) for rank, each in enumerate(by_rank))
        raise ValueError(f"The ranks disagree about new_group: {values}. Pass the same on all.")
    # Ranks collect their garbage at different times, but must close a group together.
    made = _made_by(world)
    held = job.team.tally([key for key, pg in made.items() if not pg.is_dropped]).values
    for key in sorted(made.keys() - set().union(*held)):
        made.pop(key).close()

    team = job.team.subset(members)
    if team is None:
        return Group(members, None)
    with ExitStack() as on_failure:
        on_failure.callback(team.close)
        transports = open_host_transport(team)
        on_failure.callback(transports.close)
        if world.vendor is not None and team.size > 1:
            transports.add_vendor([world.vendor.name])
        pg = made[team.key] = ProcessGroup(team, transports)
        on_failure.pop_all()
    return pg.group


def _made_by(world: ProcessGroup) -> dict[tuple[int, ...], ProcessGroup]:
    """The open groups that `new_group` has made, by their keys. They close before `world` does."""
    if new_group not in world.caches:
        world.cleanups.callback(_close_all, world.caches.setdefault(new_group, {}))
    made: dict[tuple[int, ...], ProcessGroup] = world.caches[new_group]
    for key in [key for key, pg in made.items() if not pg.is_open]:
        del made[key]
    return made


def _close_all(made: dict[tuple[int, ...], ProcessGroup]) -> None:
    for pg in reversed(made.values()):
        pg.close()


def _checked_ranks(ranks: Any, world_size: int) -> tuple[int, ...]:
    try:
        members = sorted(operator.index(rank) for rank in ranks)
    except TypeError:
        raise TypeError(f"new_group({ranks!r}) needs a list of ranks, such as [0, 1].") from None
    if not members or len(set(members)) < len(members):
        raise ValueError(f"new_group({members}) needs at least one rank, and none twice.")
    if members[0] < 0 or members[-1] >= world_size:
        raise ValueError(
            f"new_group({members}) names a rank that does not exist. "
            f"Choose from {name_ranks(range(world_size))}."
        )
    return tuple(members)
