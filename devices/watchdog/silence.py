"""Tells a rank that has stopped answering from one that is merely slow."""

from collections.abc import Sequence
from typing import Protocol

from ..log import logger
from ..settings import Settings
from ..wording import name_ranks_and_hosts

PING_SECONDS = 1


class Pinger(Protocol):
    """The part of a messenger that asks ranks for a sign of life."""

    rank: int

    def ping(self, rank: int) -> None: ...

    def unread_by(self) -> set[int]: ...

    def unanswered_pings(self) -> set[int]: ...


class Silence:
    """Pings the ranks that leave messages unread. A rank that has finished pings the next one too.

    A busy rank answers, so only one that is stopped, swapping or cut off stays silent.
    """

    def __init__(self, pinger: Pinger, hosts: Sequence[str]) -> None:
        self.ranks: set[int] = set()
        """The ranks that the latest report names."""
        self._pinger, self._hosts = pinger, hosts
        self._pinged_at: dict[int, float] = {}
        self._checked_at = 0.0
        self._has_warned = False

    def check(self, now: float, settings: Settings, has_finished: bool) -> str | None:
        """Returns the report with which the job must end, if a rank has been silent too long."""
        if now - self._checked_at < PING_SECONDS:
            return None
        self._checked_at, pinger = now, self._pinger
        unanswered = pinger.unanswered_pings()
        self._pinged_at = {rank: at for rank, at in self._pinged_at.items() if rank in unanswered}
        next_rank = {(pinger.rank + 1) % len(self._hosts)} if has_finished else set()
        for rank in (pinger.unread_by() | next_rank) - unanswered:
            self._pinged_at[rank] = now
            pinger.ping(rank)

        limit = settings.timeout if settings.answer_timeout is None else settings.answer_timeout
        if report := self._report(now, limit, has_finished):
            return f"{report} The job ends now."
        # A rank that waits in a call has the stall warning to say this.
        is_due = has_finished and not self._has_warned
        if is_due and (report := self._report(now, settings.stall_warning, has_finished)):
            self._has_warned = True
            logger.warning("%s", report)
        return None

    def _report(self, now: float, limit: float, has_finished: bool) -> str | None:
        silent = sorted(rank for rank, at in self._pinged_at.items() if 0 < limit <= now - at)
        if not silent:
            return None
        self.ranks = set(silent)
        who = name_ranks_and_hosts(silent, (self._hosts[rank] for rank in silent))
        subject = f"Rank {self._pinger.rank}" + (" has finished, and" if has_finished else "")
        return f"{subject} has had no answer for {limit:g} s from {who}."
