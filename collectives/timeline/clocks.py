"""Lines up the machines' clocks."""

import time

from devices.internal import MpiTeam

EXCHANGES = 8
_TAG = 100  # another thread may be sending on this communicator, with other tags


def origin(team: MpiTeam) -> int:
    """One moment, as this rank's `time.monotonic_ns()` would have shown it.

    The ranks of a machine share a clock. Each other machine's is compared with the first rank's,
    to within half the shortest of some round trips. NTP keeps the clocks' rates together.
    """
    first_on_machine = {member.machine: member.rank for member in reversed(team.members)}
    offsets = {}
    with team.waiting():
        for rank in sorted(first_on_machine.values())[1:]:
            if team.rank in (0, rank):
                offsets[rank] = _compare(team, rank)
    own = (time.monotonic_ns(), offsets) if team.rank == 0 else (0, {})
    start, offsets = team.allgather(own)[0]
    return start + offsets.get(first_on_machine[team.own.machine], 0)


def _compare(team: MpiTeam, rank: int) -> int:
    """On the first rank: how far the clock of `rank` is ahead."""
    assert team.comm is not None
    trials = []
    for _ in range(EXCHANGES):
        if team.rank == rank:
            team.comm.recv(source=0, tag=_TAG)
            team.comm.send(time.monotonic_ns(), 0, _TAG)
            continue
        sent = time.monotonic_ns()
        theirs = team.comm.sendrecv(None, rank, _TAG, source=rank, recvtag=_TAG)
        trip = time.monotonic_ns() - sent
        trials.append((trip, theirs - sent - trip // 2))
    return int(min(trials, default=(0, 0))[1])
