"""When each member of a group may poll the others, so that few of thousands ever do.

A member polls later the later its turn is, and holds back once it has been polled. A poll goes out
in the order of the turns, so it reaches each member before that one's time has come.
"""

import math
from collections.abc import Sequence

STAGGER_SECONDS = 0.25  # for each doubling of the turn
SECONDS_PER_TURN = 0.01  # A poll that is slower than this for each member lets later ones poll too.
SECONDS_PER_PEER = 0.002  # allowed for one question and its answer, with a first connection
LARGEST_IN_RANK_ORDER = 32
_GOLDEN_SECTION = (math.sqrt(5) - 1) / 2


class Turns:
    """A large group's turns are scattered over its ranks.

    In rank order, a thousand waiting ranks that follow a thousand missing ones would have nearly
    the same delay. Scattered, any block of ranks has an early turn, and the next ones far apart.
    """

    def __init__(self, ranks: Sequence[int], own_place: int) -> None:
        size = len(ranks)
        stride = 1 if size <= LARGEST_IN_RANK_ORDER else round(size * _GOLDEN_SECTION)
        while math.gcd(stride, size) > 1:
            stride += 1
        self._ranks, self._stride = ranks, stride
        self.own = own_place * pow(stride, -1, size) % size
        self.delay = STAGGER_SECONDS * self.own.bit_length() + SECONDS_PER_TURN * self.own
        """How long after the member with the first turn this one polls."""
        self.round_seconds = SECONDS_PER_PEER * (size - 1)
        """How long one thread may take to reach all the others."""

    def peers(self) -> list[int]:
        """The other members, beginning with the one whose turn is next."""
        size = len(self._ranks)
        return [self._ranks[(self.own + step) * self._stride % size] for step in range(1, size)]
