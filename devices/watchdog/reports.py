"""What the ranks tell each other about a call that does not finish, and the reports made of it."""

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import NamedTuple

from ..wording import name_ranks, name_ranks_and_hosts, ranks_by_value

MOST_LINES = 8
LEFT = "left the group"
MOVED_ON = "left it out after an error, and has made no call in this group since"


class Cause(Enum):
    """Why a group is failed. The values are TensorFlow's status codes."""

    INTERRUPT = 1
    TIMEOUT = 4
    DEPARTURE = 10


class PendingCall(NamedTuple):
    number: int
    """The call's number within its group, which is the same on every rank."""
    title: str
    source: str = ""
    """The script's line that made the call. If empty, the line is read from `thread`'s stack."""
    thread: int | None = None
    timeout: float | None = None
    """If given, it replaces RANKWISE_TIMEOUT and turns off the stall warning."""


class Progress(NamedTuple):
    """A sample of one group on one rank."""

    steps: int = 0
    """A count that changes whenever a call makes progress."""
    begun: int = 0
    """The number of the latest call that this rank has begun."""
    call: PendingCall | None = None
    failure: str = ""
    has_left_out_calls: bool = False
    """Whether an error has made this rank skip calls, which its next one will tell the others."""


class RankStatus(NamedTuple):
    """One rank's answer to a status poll."""

    begun: int
    failure: str = ""
    fate: str = ""
    """How it has left, or nothing if it may still make calls."""
    location: str = ""
    reporter: int | None = None
    """The rank that, as far as this one knows, will print the report."""


class StatusPoll(NamedTuple):
    """The other ranks' answers about one waiting call."""

    call: PendingCall
    line: str
    answers: Mapping[int, RankStatus | None]
    """Each other member's answer, or None if it gave none. Empty if they cannot be polled."""
    hosts: Sequence[str]
    """The host of each global rank."""

    def departure(self) -> str | None:
        """The report that a rank has left or failed, so the call cannot finish; or None."""
        gone = {
            rank: f"failed: {answer.failure}" if answer.failure else answer.fate
            for rank, answer in self.answers.items()
            if answer and (answer.failure or (answer.fate and self._is_missing(answer)))
        }
        if not gone:
            return None
        fate, ranks = next(iter(ranks_by_value(gone.items()).items()))
        text = f"{self.call.title} cannot finish: {self._name(ranks)} {fate}"
        if fate != LEFT:
            return text
        return (
            f"{text}, by exiting or closing it.{self._called_at()}\n"
            "Every rank of a group must make the same calls. If the ranks' data differs in "
            "length, take the batches from collectives.training.ShardedBatches, or call "
            "collectives.join() after the last batch."
        )

    def stall(self, seconds: float, is_final: bool) -> str:
        """The report that the call is still waiting."""
        missing = {
            rank: answer.location if answer else "no answer; stopped, busy, or cut off"
            for rank, answer in self.answers.items()
            if answer is None or self._is_missing(answer)
        }
        text = f"{self.call.title} has waited {seconds:g} s"
        if missing:
            by_location = list(ranks_by_value(missing.items()).items())
            text += f" for {name_ranks(missing)}.{self._called_at()}" + "".join(
                f"\n  {self._name(ranks)}: {doing}" for doing, ranks in by_location[:MOST_LINES]
            )
            advice = "Every rank of a group must make the same calls."
        elif self.answers:
            text += f" in mid-transfer.{self._called_at()}"
            advice = "All ranks have begun it, so a link or a device may be down."
        else:
            text += f" for the other ranks.{self._called_at()}"
            advice = "Every rank must get this far, and reach the others over the network."
        if is_final:
            limit = "RANKWISE_TIMEOUT" if self.call.timeout is None else "the call's timeout"
            advice += f" The job ends now. If the wait is expected, raise {limit}."
        return f"{text}\n{advice}"

    def _is_missing(self, answer: RankStatus) -> bool:
        return answer.begun < self.call.number

    def _called_at(self) -> str:
        return f"\n  called at {self.line}" if self.line else ""

    def _name(self, ranks: Sequence[int]) -> str:
        return name_ranks_and_hosts(ranks, (self.hosts[rank] for rank in ranks))
