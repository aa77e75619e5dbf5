"""The watchdog, which reports and ends waits that make no progress.

It samples each group's progress ten times a second. When a call stands still, a waiting rank polls
the other ranks' watchdogs for their status, and then warns of the stall or fails the group.
"""

import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Literal, NamedTuple, Protocol

from ..log import logger, surviving
from ..restarts import tell_launcher
from ..settings import Settings
from . import exits, interrupts
from .clock import RunningClock
from .exit_status import INTERRUPTED
from .reports import LEFT, MOVED_ON, Cause, PendingCall, Progress, RankStatus, StatusPoll
from .silence import Pinger, Silence
from .source_lines import line_of_thread
from .turns import Turns

TICK_SECONDS = 0.1
CHECK_SECONDS = 1.5  # how often a waiting group makes sure that no rank has left
ENDING_CHECK_SECONDS = 0.2  # the same once the job is ending, since the grace period is running
ANSWER_SECONDS = 1.5  # how long a poll waits once all could have answered, and after any answer
STUCK_SECONDS = 2  # a call that has not returned this long after failing never will
REMEMBERED_GROUPS = 1024  # of those that this rank has closed

Purpose = Literal["check", "warning", "timeout"]
Key = tuple[int, Hashable]
"""The number of a job among those of the same ranks, and a group's key in that job."""
Occasion = tuple[int, int]
"""What a report is about: a call's number, and which of its repeated warnings is due."""


class Watched(Protocol):
    """Something in which the ranks of a group wait for each other."""

    def sample(self) -> Progress: ...

    def fail(self, cause: Cause, report: str) -> None:
        """Makes its unfinished calls raise, if they can, and all later ones."""


class Messenger(Pinger, Protocol):
    """Carries messages between the ranks' watchdogs. `MpiMessenger` documents the members."""

    handlers: dict[type, Callable[[int, Any], None]]

    @property
    def backlog(self) -> int: ...

    def send(self, rank: int, message: object) -> None: ...


class Process(Protocol):
    """This rank's way out of the job. The module `exits` is one, and documents the members."""

    def fate(self) -> str: ...

    def is_ending(self) -> bool: ...

    def abort_at_exit(self, exit_code: int) -> None: ...

    def end_job(self) -> None: ...

    def give_up(self) -> None: ...


class _StatusRequest(NamedTuple):
    key: Key
    occasion: Occasion
    purpose: Purpose
    serial: int
    reporter: int
    """The rank that, as far as the sender knows, will print the report."""
    has_left_out_calls: bool
    turn: int


class _StatusReply(NamedTuple):
    key: Key
    serial: int
    status: RankStatus


class _GroupFailure(NamedTuple):
    key: Key
    cause: Cause
    report: str


@dataclass
class _OpenPoll:
    """A poll that this rank has started, and whose answers are still coming in."""

    serial: int
    call: PendingCall
    steps: int
    """The group's step count when the poll started."""
    purpose: Purpose
    limit: float
    """The number of seconds that the call has exceeded, for the report."""
    deadline: float
    answers: dict[int, RankStatus | None]
    unanswered: int


@dataclass
class _Group:
    key: Key
    ranks: Sequence[int]
    watched: Watched
    turns: Turns
    steps: int = -1
    moved_at: float = 0
    checked_at: float = 0
    deferred_until: float = -math.inf
    """Until then, another rank's poll may be about to fail the group for a timeout."""
    is_overdue: bool = False
    failed_at: float | None = None
    poll: _OpenPoll | None = None
    last_sample: Progress | None = None
    """It is set once the group has closed, when `watched` may no longer be used."""
    is_reported: bool = False
    """Whether some rank has printed why the group failed."""
    reporters: dict[Purpose, tuple[Occasion, int]] = field(default_factory=dict)
    """For each purpose, what was last polled about and the rank that prints its report."""


class Watchdog:
    """One rank's watchdog. It never blocks, and acts only on a `tick` or on a message.

    It serves each job of the same ranks in turn, so it can tell of a rank that left between two.
    """

    def __init__(
        self,
        settings: Settings,
        clock: Callable[[], float],
        process: Process,
        has_pending_interrupt: Callable[[], bool],
    ) -> None:
        self.settings = settings
        self.messenger: Messenger | None = None
        self._clock, self._process = clock, process
        self._has_pending_interrupt = has_pending_interrupt
        self._rank = 0
        self._hosts: Sequence[str] = ()
        self._lock = threading.RLock()
        self._job = 0
        self._groups: dict[Key, _Group] = {}
        self._closed: OrderedDict[Key, Progress] = OrderedDict()
        self._serials = count(1)
        self._silence: Silence | None = None
        self._interrupted_before = False
        self._stop = threading.Event()

    @classmethod
    def start(cls, settings: Settings) -> "Watchdog":
        """Makes a watchdog for this process, and a thread that ticks it until `close`."""
        interrupts.handle_sigint()
        watchdog = cls(settings, RunningClock(), exits, interrupts.is_pending)
        threading.Thread(target=watchdog._run, name="rankwise-watchdog", daemon=True).start()
        return watchdog

    def connect(self, messenger: Messenger, hosts: Sequence[str]) -> None:
        """Lets the watchdog poll the other ranks, so that its reports can name the missing ones."""
        self._rank, self._hosts = messenger.rank, hosts
        messenger.handlers |= {
            _StatusRequest: self._on_request,
            _StatusReply: self._on_reply,
            _GroupFailure: self._on_failure,
        }
        self.messenger, self._silence = messenger, Silence(messenger, self._hosts)

    def add(
        self, name: Hashable, ranks: Sequence[int], own_place: int, watched: Watched
    ) -> Callable[[], None]:
        """Starts watching a group, and returns the function that stops it.

        All of the global `ranks` pass the same `name`. `own_place` is this rank's index among them.
        """
        with self._lock:
            key = self._job, name
            group = self._groups[key] = _Group(key, ranks, watched, Turns(ranks, own_place))

        def remove() -> None:
            with self._lock:
                self._closed[key] = group.last_sample = self._groups.pop(key).watched.sample()
                if len(self._closed) > REMEMBERED_GROUPS:
                    self._closed.popitem(last=False)

        return remove

    def finish_job(self) -> None:
        """Ranks that poll this one about any group of the job are told that it has left."""
        self._job += 1

    def close(self) -> None:
        self._stop.set()

    def tick(self) -> None:
        """Looks at every group once. Call it every `TICK_SECONDS`."""
        # A signal counts only at its second tick, so that Python has had its chance to handle it.
        is_pending = self._has_pending_interrupt()
        is_interrupted = is_pending and self._interrupted_before
        self._interrupted_before = is_pending
        for group in list(self._groups.values()):
            with surviving("The watchdog"):
                self._inspect(group, is_interrupted)
        # A call that is timing out gives the fuller report.
        is_timing_out = any(group.is_overdue for group in list(self._groups.values()))
        if self._silence is not None and not (is_timing_out or self._process.is_ending()):
            self._end_for_silence(self._silence)

    def _run(self) -> None:
        while not self._stop.wait(TICK_SECONDS):
            with surviving("The watchdog"):
                self.tick()

    def _end_for_silence(self, silence: Silence) -> None:
        has_finished = bool(self._process.fate())
        if report := silence.check(self._clock(), self.settings, has_finished):
            _tell_missing(silence.ranks)
            self._process.end_job()
            for group in list(self._groups.values()):
                if not silence.ranks.isdisjoint(group.ranks):
                    self._fail_everywhere(group, Cause.TIMEOUT, report)
            logger.error("%s", report)

    def _sample(self, group: _Group) -> Progress:
        with self._lock:
            return group.last_sample or group.watched.sample()

    def _inspect(self, group: _Group, is_interrupted: bool) -> None:
        progress, now = self._sample(group), self._clock()
        call = progress.call
        if call is None or progress.steps != group.steps:
            group.steps, group.moved_at, group.poll = progress.steps, now, None
        limit = self._timeout_of(call) if call else 0
        group.is_overdue = 0 < limit <= now - group.moved_at
        if call is None:
            return
        if progress.failure:
            self._abort_if_stuck(group, progress.failure, now)
        elif is_interrupted:
            self._fail(group, Cause.INTERRUPT, f"{call.title} was interrupted.")
        elif (poll := group.poll) is None:
            self._check_limits(group, call, now)
        elif now >= poll.deadline:
            self._finish_poll(group, poll)

    def _check_limits(self, group: _Group, call: PendingCall, now: float) -> None:
        turn = now - group.turns.delay
        waited = turn - group.moved_at
        unchecked = min(waited, turn - group.checked_at)
        timeout = self._timeout_of(call)
        interval = self.settings.stall_warning if call.timeout is None else 0
        # The warning repeats where no timeout will follow it.
        warnings = int(waited // interval) if interval else 0
        warnings = min(warnings, 1) if timeout else warnings
        last_warning, _ = group.reporters.get("warning", ((0, 0), 0))
        check = ENDING_CHECK_SECONDS if self._process.is_ending() else CHECK_SECONDS
        if turn < group.deferred_until:
            return
        if 0 < timeout <= waited:
            self._start_poll(group, call, "timeout", timeout)
        elif warnings > 0 and last_warning < (call.number, warnings):
            self._start_poll(group, call, "warning", warnings * interval, warnings)
        elif self.messenger and unchecked >= check:
            self._start_poll(group, call, "check", 0)

    def _timeout_of(self, call: PendingCall) -> float:
        if call.timeout is not None:
            return call.timeout
        # Before the ranks have met, one that has exited looks slow, so a limit stands in.
        cannot_ask = self.messenger is None and self.settings.answer_timeout
        return self.settings.timeout or (Settings.timeout if cannot_ask else 0)

    def _start_poll(
        self, group: _Group, call: PendingCall, purpose: Purpose, limit: float, repeat: int = 0
    ) -> None:
        occasion = call.number, repeat
        reporter = self._elect_reporter(group, purpose, occasion, self._rank)
        serial = next(self._serials)
        deadline = self._clock() + group.turns.round_seconds + ANSWER_SECONDS
        answers: dict[int, RankStatus | None] = dict.fromkeys(self._peers(group))
        poll = _OpenPoll(serial, call, group.steps, purpose, limit, deadline, answers, len(answers))
        group.poll = poll
        if self.messenger is None or not answers:
            self._finish_poll(group, poll)
        # Checks recur, and must not pile up behind a rank that has stopped reading.
        elif purpose != "check" or self.messenger.backlog < 8 * len(self._hosts):
            has_left_out = self._sample(group).has_left_out_calls
            request = _StatusRequest(
                group.key, occasion, purpose, serial, reporter, has_left_out, group.turns.own
            )
            self._send_to_peers(group, request)

    def _finish_poll(self, group: _Group, poll: _OpenPoll) -> None:
        """Acts on a poll at its last answer or at its deadline, whichever comes first."""
        with self._lock:
            if group.poll is not poll:
                return
            group.poll, group.checked_at = None, self._clock()
        progress = self._sample(group)
        if progress.steps != poll.steps or progress.failure or group.last_sample:
            return
        call = poll.call
        result = StatusPoll(
            call, call.source or line_of_thread(call.thread), poll.answers, self._hosts
        )
        reporters = {answer.reporter for answer in poll.answers.values() if answer} - {None}
        is_reporter = reporters | {group.reporters[poll.purpose][1]} == {self._rank}
        if report := result.departure():
            self._fail_everywhere(group, Cause.DEPARTURE, report)
        elif poll.purpose == "timeout":
            report = result.stall(poll.limit, is_final=True)
            if self.messenger:
                _tell_missing([rank for rank, answer in poll.answers.items() if answer is None])
            with surviving("The watchdog"):
                if is_reporter:
                    logger.error("%s", report)
            self._fail_everywhere(group, Cause.TIMEOUT, report)
        elif poll.purpose == "warning" and is_reporter:
            logger.warning("%s", result.stall(poll.limit, is_final=False))

    def _elect_reporter(
        self, group: _Group, purpose: Purpose, occasion: Occasion, candidate: int
    ) -> int:
        """Chooses the one rank that prints a report, so that the user sees it once.

        That is the first rank to poll about it, or the lower of two that poll at the same time.
        """
        with self._lock:
            known, reporter = group.reporters.get(purpose, ((0, 0), candidate))
            if known < occasion or (candidate < reporter and candidate != self._rank):
                reporter = candidate
            group.reporters[purpose] = max(known, occasion), reporter
            return reporter

    def _peers(self, group: _Group) -> list[int]:
        """The other members, if they can be reached."""
        return group.turns.peers() if self.messenger else []

    def _send_to_peers(self, group: _Group, message: object) -> None:
        if self.messenger is not None:
            for rank in self._peers(group):
                self.messenger.send(rank, message)

    def _on_request(self, sender: int, request: _StatusRequest) -> None:
        assert self.messenger is not None
        with self._lock:
            group, reporter = self._groups.get(request.key), None
            has_closed = request.key in self._closed or request.key[0] < self._job
            progress = self._sample(group) if group else self._closed.get(request.key, Progress())
            if group is not None:
                reporter = self._elect_reporter(
                    group, request.purpose, request.occasion, request.reporter
                )
                self._hold_back(group, request)
            fate = self._process.fate() or (LEFT if has_closed else "")
            # The next call, which would tell the sender of an error, may never come.
            if progress.has_left_out_calls > request.has_left_out_calls:
                others = (each for each in self._groups.values() if each is not group)
                if fate == LEFT or (not fate and any(x.watched.sample().call for x in others)):
                    fate = MOVED_ON
            status = RankStatus(
                progress.begun,
                progress.failure,
                fate,
                location="" if request.purpose == "check" else self._location(),
                reporter=reporter,
            )
        self.messenger.send(sender, _StatusReply(request.key, request.serial, status))

    def _hold_back(self, group: _Group, request: _StatusRequest) -> None:
        """Leaves the polling to the sender. This rank takes over only if nothing comes of that."""
        all_asked_at = self._clock() + group.turns.round_seconds
        if request.turn < group.turns.own:
            group.checked_at = all_asked_at
        if request.purpose == "timeout":  # The verdict takes one more round to arrive.
            group.deferred_until = all_asked_at + ANSWER_SECONDS + group.turns.round_seconds

    def _location(self) -> str:
        for group in self._groups.values():
            if call := group.watched.sample().call:
                line = call.source or line_of_thread(call.thread)
                return f"waiting in {call.title}" + (f" at {line}" if line else "")
        line = line_of_thread(None)
        return f"at {line}" if line else "not in a collective"

    def _on_reply(self, sender: int, reply: _StatusReply) -> None:
        with self._lock:
            group = self._groups.get(reply.key)
            if group is None or (poll := group.poll) is None or poll.serial != reply.serial:
                return
            poll.answers[sender] = reply.status
            poll.unanswered -= 1
            # While answers are coming in, the missing ones may just be further back in the queue.
            poll.deadline = max(poll.deadline, self._clock() + ANSWER_SECONDS)
        if not poll.unanswered:
            self._finish_poll(group, poll)

    def _fail_everywhere(self, group: _Group, cause: Cause, report: str) -> None:
        self._send_to_peers(group, _GroupFailure(group.key, cause, report))
        self._fail(group, cause, report)

    def _on_failure(self, sender: int, failure: _GroupFailure) -> None:
        if group := self._groups.get(failure.key):
            self._fail(group, failure.cause, failure.report)

    def _fail(self, group: _Group, cause: Cause, report: str) -> None:
        with self._lock:
            if group.last_sample is not None:
                return
            group.watched.fail(cause, report)
        self._process.abort_at_exit(INTERRUPTED if cause is Cause.INTERRUPT else 1)
        if cause is Cause.TIMEOUT:
            group.is_reported = True
            self._process.end_job()

    def _abort_if_stuck(self, group: _Group, failure: str, now: float) -> None:
        """Ends the job if a call does not return although its group has failed."""
        if group.failed_at is None:
            group.failed_at = now
        grace = 0 if self._interrupted_before else STUCK_SECONDS
        if now - group.failed_at > grace + TICK_SECONDS:
            was_reported, group.is_reported = group.is_reported, True
            if not was_reported:
                logger.error("%s", failure)
            self._process.give_up()


def _tell_missing(ranks: Collection[int]) -> None:
    """The first and the last are enough to show whether they all share one host."""
    for rank in {min(ranks), max(ranks)} if ranks else ():
        tell_launcher("misses", rank)
