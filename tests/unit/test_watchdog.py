"""The watchdogs of several ranks, on a fake clock and joined by messengers in memory."""

import logging
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any

import pytest

from devices.log import logger
from devices.settings import Settings
from devices.watchdog.clock import RunningClock
from devices.watchdog.ending import Ending, Reason
from devices.watchdog.exit_status import INTERRUPTED
from devices.watchdog.monitor import (
    ANSWER_SECONDS,
    CHECK_SECONDS,
    ENDING_CHECK_SECONDS,
    REMEMBERED_GROUPS,
    STUCK_SECONDS,
    TICK_SECONDS,
    Watchdog,
)
from devices.watchdog.reports import LEFT, Cause, PendingCall, Progress
from devices.watchdog.turns import Turns

WARNING, TIMEOUT = 5, 12


class Rank:
    """A watchdog and all that it touches: one group, the messenger, and the process."""

    def __init__(self, job: "Job", rank: int, size: int, settings: Settings) -> None:
        self.job, self.rank, self.size = job, rank, size
        self.handlers: dict[type, Callable[[int, Any], None]] = {}
        self.pinged: set[int] = set()
        self.how_left = ""
        self.inbox: deque[tuple[int, object]] = deque()
        self.sent = 0
        self.progress = Progress()
        self.cause: Cause | None = None
        self.exit_code = 0
        self.ends_at: float | None = None
        self.gives_up_at: float | None = None
        self.is_frozen = self.is_stuck = self.has_interrupt = self.holds_gil = False
        self.watchdog = Watchdog(settings, lambda: job.now, self, lambda: self.has_interrupt)
        self.close_group = self.watchdog.add("group", range(size), rank, self)

    def begin(self, timeout: float | None = None) -> None:
        number = self.progress.begun + 1
        call = PendingCall(number, "allreduce", "train.py:9", timeout=timeout)
        self.progress = Progress(self.progress.steps + 1, number, call)

    def step(self) -> None:
        self.progress = self.progress._replace(steps=self.progress.steps + 1)

    def finish(self) -> None:
        self.progress = self.progress._replace(call=None)

    def sample(self) -> Progress:
        return self.progress

    def fail(self, cause: Cause, report: str) -> None:
        if self.cause is None:
            self.cause, self.progress = cause, self.progress._replace(failure=report)
        if not self.is_stuck:
            self.finish()

    @property
    def backlog(self) -> int:
        return sum(sender == self.rank for rank in self.job.ranks for sender, _ in rank.inbox)

    def send(self, rank: int, message: object) -> None:
        self.sent += 1
        self.job.ranks[rank].inbox.append((self.rank, message))

    def ping(self, rank: int) -> None:
        self.pinged.add(rank)

    def unanswered_pings(self) -> set[int]:
        return set(self.pinged)

    def unread_by(self) -> set[int]:
        return {each.rank for each in self.job.ranks if self.rank in dict(each.inbox)}

    def fate(self) -> str:
        return self.how_left

    def is_ending(self) -> bool:
        return self.ends_at is not None

    def end_job(self) -> None:
        self.ends_at = self.ends_at or self.job.now

    def give_up(self) -> None:
        self.gives_up_at, self.is_frozen = self.job.now, True

    def abort_at_exit(self, exit_code: int) -> None:
        self.exit_code = self.exit_code or exit_code


class Job:
    def __init__(
        self,
        size: int,
        warning: float = WARNING,
        timeout: float = TIMEOUT,
        connect: bool = True,
        answer_timeout: float | None = None,
    ) -> None:
        self.now = 0.0
        settings = Settings(stall_warning=warning, timeout=timeout, answer_timeout=answer_timeout)
        self.ranks = [Rank(self, rank, size, settings) for rank in range(size)]
        for rank in self.ranks if connect else ():
            rank.watchdog.connect(rank, [f"gpu-{each}" for each in range(size)])

    def begin(self, *ranks: int, timeout: float | None = None) -> None:
        for rank in ranks:
            self.ranks[rank].begin(timeout)

    def run(self, seconds: float) -> None:
        """All ranks tick before any message arrives, so that polls can cross each other."""
        for _ in range(round(seconds / TICK_SECONDS)):
            self.now += TICK_SECONDS
            running = [rank for rank in self.ranks if not (rank.is_frozen or rank.holds_gil)]
            for rank in running:
                rank.watchdog.tick()
                rank.pinged = {each for each in rank.pinged if self.ranks[each].is_frozen}
            for rank in running:
                while rank.inbox:
                    sender, message = rank.inbox.popleft()
                    rank.handlers[type(message)](sender, message)

    @property
    def causes(self) -> list[Cause | None]:
        return [rank.cause for rank in self.ranks]


@pytest.fixture
def log(monkeypatch: pytest.MonkeyPatch) -> Iterator[list[str]]:
    """What all ranks have printed."""
    lines: list[str] = []

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            lines.append(f"{record.levelname}: {record.getMessage()}")

    monkeypatch.setattr(logger, "handlers", [Collector()])
    level = logger.level
    logger.setLevel(logging.WARNING)
    yield lines
    logger.setLevel(level)


def headlines(log: list[str]) -> list[str]:
    return [text.splitlines()[0] for text in log]


def test_an_idle_job_and_a_long_transfer_send_and_print_nothing(log: list[str]) -> None:
    job = Job(2)
    job.run(TIMEOUT + 1)
    job.begin(0, 1)
    for _ in range(TIMEOUT + 1):
        job.run(1)
        for rank in job.ranks:
            rank.step()
    assert (log, job.causes, [rank.sent for rank in job.ranks]) == ([], [None, None], [0, 0])


@pytest.mark.parametrize("late", [0, 1, 3])
def test_one_rank_warns_once_of_each_stall(log: list[str], late: int) -> None:
    job = Job(4)
    for stall in range(2):
        job.begin(*(rank for rank in range(4) if rank != late))
        job.run(WARNING)
        assert len(log) == stall
        job.run(TIMEOUT - WARNING - 1)
        job.begin(late)
        for rank in job.ranks:
            rank.finish()
    assert headlines(log) == [f"WARNING: allreduce has waited 5 s for rank {late}."] * 2
    assert f"called at train.py:9\n  rank {late} (gpu-{late}): " in log[0]
    assert job.causes == [None] * 4


def test_of_two_ranks_that_poll_at_the_same_time_one_reports(log: list[str]) -> None:
    job = Job(4)
    job.begin(2, 3)  # they have the same stagger
    job.run(TIMEOUT + 1)
    assert headlines(log) == [
        "WARNING: allreduce has waited 5 s for ranks 0-1.",
        "ERROR: allreduce has waited 12 s for ranks 0-1.",
    ]


def test_a_rank_that_has_waited_longer_reports_before_a_lower_one(log: list[str]) -> None:
    job = Job(3)
    job.begin(2)
    job.run(3)
    job.begin(0)
    job.run(WARNING + 2)
    assert headlines(log) == ["WARNING: allreduce has waited 5 s for rank 1."]


def test_a_timeout_fails_the_group_on_every_rank_and_ends_the_job(log: list[str]) -> None:
    job = Job(3, warning=0)
    job.begin(0, 1)
    job.run(TIMEOUT)
    assert job.causes == [None] * 3
    job.run(0.5)
    assert job.causes == [Cause.TIMEOUT] * 3
    assert headlines(log) == ["ERROR: allreduce has waited 12 s for rank 2."]
    for rank in job.ranks:
        assert f"ERROR: {rank.progress.failure}" == log[0]
        assert rank.exit_code == 1
        assert rank.ends_at == pytest.approx(TIMEOUT, abs=0.5)


@pytest.mark.parametrize(("timeout", "cause"), [(8, Cause.TIMEOUT), (20, None), (0, None)])
def test_a_calls_own_timeout_replaces_the_jobs_and_silences_the_warning(
    log: list[str], timeout: float, cause: Cause | None
) -> None:
    job = Job(2)
    job.begin(0, timeout=timeout)
    job.run(TIMEOUT + 3)
    assert job.causes == [cause] * 2
    assert headlines(log) == ["ERROR: allreduce has waited 8 s for rank 1."] * bool(cause)


@pytest.mark.parametrize("timeout", [4, 5, 6])  # each falls elsewhere among the recurring checks
def test_a_frozen_rank_is_named_once_as_silent(log: list[str], timeout: float) -> None:
    job = Job(3, warning=0, timeout=timeout)
    job.begin(0, 1, 2)
    job.ranks[0].is_frozen = True
    job.run(timeout + 2 * ANSWER_SECONDS + 1)
    assert job.causes == [None, Cause.TIMEOUT, Cause.TIMEOUT]
    [report] = log
    assert "rank 0 (gpu-0): no answer" in report


def test_checks_do_not_pile_up_behind_a_frozen_rank(log: list[str]) -> None:
    job = Job(2, warning=0, timeout=0)
    job.begin(0)
    job.ranks[1].is_frozen = True
    job.run(90)
    assert (len(job.ranks[1].inbox), log) == (16, [])


def test_a_call_that_moves_during_the_poll_does_not_time_out(log: list[str]) -> None:
    job = Job(2)
    job.begin(0, timeout=1)
    job.ranks[1].is_frozen = True
    job.run(1.5)
    assert job.ranks[0].sent == 1
    job.ranks[0].step()
    job.ranks[1].is_frozen = False
    job.run(0.5)
    assert (job.causes, log) == ([None, None], [])


def test_without_a_messenger_each_waiting_rank_reports(log: list[str]) -> None:
    job = Job(3, warning=0, connect=False)
    job.begin(0, 1)
    job.run(TIMEOUT + 1)
    assert job.causes == [Cause.TIMEOUT, Cause.TIMEOUT, None]
    assert headlines(log) == ["ERROR: allreduce has waited 12 s for the other ranks."] * 2


@pytest.mark.parametrize("how", ["exits", "shuts down", "closes the group"])
def test_a_rank_that_has_left_fails_the_call_long_before_the_timeout(
    log: list[str], how: str
) -> None:
    job = Job(3)
    if how == "exits":
        job.ranks[1].how_left = LEFT
    else:
        job.ranks[1].watchdog.finish_job() if how == "shuts down" else job.ranks[1].close_group()
    job.begin(0, 2)
    job.run(CHECK_SECONDS + 0.5)
    for rank in job.ranks[::2]:
        assert (rank.cause, rank.exit_code, rank.ends_at) == (Cause.DEPARTURE, 1, None)
        assert "cannot finish: rank 1 (gpu-1) left the group" in rank.progress.failure
    assert log == []  # the call raises the report


def test_a_rank_that_left_after_its_part_of_the_call_fails_nothing() -> None:
    job = Job(2)
    job.begin(0, 1)
    job.ranks[1].finish()
    job.ranks[1].close_group()
    job.run(WARNING - 1)
    assert job.causes == [None, None]


def test_a_ctrl_c_that_python_handles_in_time_fails_nothing() -> None:
    job = Job(2)
    job.begin(0)
    job.ranks[0].has_interrupt = True
    job.run(TICK_SECONDS)
    job.ranks[0].has_interrupt = False
    job.run(1)
    assert job.causes == [None, None]


def test_a_pending_ctrl_c_fails_the_call_and_the_waiting_peers_learn_why() -> None:
    job = Job(3)
    job.begin(0, 1)
    job.ranks[1].has_interrupt = True
    job.run(2 * TICK_SECONDS)
    assert job.causes == [None, Cause.INTERRUPT, None]
    assert job.ranks[1].exit_code == INTERRUPTED
    job.run(CHECK_SECONDS + 0.5)
    assert job.ranks[0].progress.failure.endswith("(gpu-1) failed: allreduce was interrupted.")


def test_a_ctrl_c_in_a_stuck_call_ends_the_job_at_once(log: list[str]) -> None:
    job = Job(2)
    job.begin(0)
    job.ranks[0].is_stuck = job.ranks[0].has_interrupt = True
    job.run(0.6)
    assert job.ranks[0].gives_up_at is not None
    assert log == ["ERROR: allreduce was interrupted."]


def test_a_failed_call_that_does_not_return_is_printed_and_ends_the_job(log: list[str]) -> None:
    job = Job(2)
    job.begin(0)
    job.ranks[0].is_stuck = True
    job.ranks[0].fail(Cause.DEPARTURE, "The link is down.")
    job.run(STUCK_SECONDS)
    assert job.ranks[0].gives_up_at is None
    job.run(0.5)
    assert job.ranks[0].gives_up_at is not None
    assert log == ["ERROR: The link is down."]


def test_a_stuck_call_does_not_print_its_timeout_twice(log: list[str]) -> None:
    job = Job(2)
    job.begin(0, timeout=1)
    job.ranks[0].is_stuck = True
    job.run(1 + STUCK_SECONDS + 1)
    assert job.ranks[0].gives_up_at == pytest.approx(1 + STUCK_SECONDS, abs=0.6)
    assert len(log) == 1


def test_of_many_waiting_ranks_only_the_lowest_polls(log: list[str]) -> None:
    job = Job(32)
    job.begin(*range(31))
    job.run(WARNING + 2)
    answers = job.ranks[31].sent
    assert answers > 1
    assert [rank.sent for rank in job.ranks] == [31 * answers] + [answers] * 31
    assert len(log) == 1


class BusyRank(Rank):
    """Its messenger takes time for each message, and takes turns at sending and reading."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.outbox: deque[tuple[int, object]] = deque()

    @property
    def backlog(self) -> int:
        return len(self.outbox)

    def unread_by(self) -> set[int]:
        return set()

    def send(self, rank: int, message: object) -> None:
        self.outbox.append((rank, message))
        self.job.purposes[getattr(message, "purpose", None)].add(self.rank)

    def serve(self, messages: int) -> None:
        while messages > 0 and (self.inbox or self.outbox):
            if self.outbox:
                super().send(*self.outbox.popleft())
                messages -= 1
            if self.inbox:
                sender, message = self.inbox.popleft()
                self.handlers[type(message)](sender, message)
                messages -= 1


class LargeJob(Job):
    def __init__(self, size: int, seconds_per_message: float, **settings: float) -> None:
        self.now, self._per_tick = 0.0, round(TICK_SECONDS / seconds_per_message)
        self.purposes: dict[str | None, set[int]] = defaultdict(set)
        """The ranks that have polled, by their purpose."""
        hosts, given = [f"gpu-{rank // 8}" for rank in range(size)], Settings(**settings)
        self.ranks = [BusyRank(self, rank, size, given) for rank in range(size)]
        for rank in self.ranks:
            rank.watchdog.connect(rank, hosts)

    def run_until_failed(self) -> None:
        running = [rank for rank in self.ranks if not rank.is_frozen]
        while waiting := [rank for rank in running if rank.progress.call]:
            assert self.now < 120
            assert len(self.purposes["timeout"]) < 20  # A storm would take minutes to simulate.
            self.now += TICK_SECONDS
            for rank in waiting:
                rank.watchdog.tick()
            for rank in running:
                rank.serve(self._per_tick)


@pytest.mark.once
@pytest.mark.parametrize(
    ("size", "seconds_per_message"),
    [
        (2048, 0.001),
        pytest.param(4096, 0.0002, marks=pytest.mark.exhaustive),
        pytest.param(4096, 0.001, marks=pytest.mark.exhaustive),
        pytest.param(3000, 0.003, marks=pytest.mark.exhaustive),
    ],
)
def test_of_thousands_only_the_frozen_rank_is_accused(
    log: list[str], size: int, seconds_per_message: float
) -> None:
    job = LargeJob(size, seconds_per_message, stall_warning=0, timeout=1)
    job.begin(*range(size))
    job.ranks[1234].is_frozen = True
    job.run_until_failed()
    assert headlines(log) == ["ERROR: allreduce has waited 1 s for rank 1234."]
    assert Counter(job.causes) == {Cause.TIMEOUT: size - 1, None: 1}
    assert len(job.purposes["timeout"]) <= (1 if seconds_per_message <= 0.001 else 4)


@pytest.mark.once
@pytest.mark.parametrize(
    "waiting",
    [
        range(1024, 2048),
        pytest.param(range(1, 2048, 2), marks=pytest.mark.exhaustive),
        pytest.param(range(2000, 2048), marks=pytest.mark.exhaustive),
    ],
)
def test_few_of_thousands_poll_whichever_are_missing(log: list[str], waiting: range) -> None:
    job = LargeJob(2048, 0.0005, stall_warning=0, timeout=2)
    job.begin(*waiting)
    job.run_until_failed()
    [report] = log
    assert "no answer" not in report
    assert len(job.purposes["timeout"] | job.purposes["check"]) <= 3


def test_a_poll_lasts_while_answers_keep_coming(log: list[str]) -> None:
    job = LargeJob(30, 0.05, stall_warning=0, timeout=1)
    job.begin(*range(29))
    job.run_until_failed()
    assert headlines(log) == ["ERROR: allreduce has waited 1 s for rank 29."]


def test_a_rank_takes_over_from_one_that_froze_while_it_polled(log: list[str]) -> None:
    job = Job(3, warning=0, timeout=1, answer_timeout=0)
    job.begin(0, 1)
    while not job.ranks[0].sent:
        job.run(TICK_SECONDS)
    job.ranks[0].is_frozen = True
    job.run(2 * ANSWER_SECONDS + 1)
    assert job.causes == [None, Cause.TIMEOUT, Cause.TIMEOUT]
    assert "rank 0 (gpu-0): no answer" in job.ranks[1].progress.failure


@pytest.mark.parametrize("size", [1, 2, 32, 33, 60, 64])
def test_each_member_has_a_turn_of_its_own_and_polls_the_next_first(size: int) -> None:
    ranks = range(100, 100 + 3 * size, 3)
    turns = {rank: Turns(ranks, place) for place, rank in enumerate(ranks)}
    for each in turns.values():
        later = [(each.own + step) % size for step in range(1, size)]
        assert [turns[peer].own for peer in each.peers()] == later


def test_silence_at_exit_is_warned_of_once_and_then_ends_the_job(log: list[str]) -> None:
    job = Job(2)
    job.ranks[0].how_left, job.ranks[1].is_frozen = LEFT, True
    job.run(TIMEOUT)
    assert job.ranks[0].ends_at is None
    job.run(3)
    assert job.ranks[0].ends_at is not None
    report = "Rank 0 has finished, and has had no answer for %d s from rank 1 (gpu-1)."
    assert log == [f"WARNING: {report % WARNING}", f"ERROR: {report % TIMEOUT} The job ends now."]


@pytest.mark.parametrize(("limit", "state"), [(0, "is_frozen"), (3, "holds_gil")])
def test_silence_that_ends_nothing_at_exit(log: list[str], limit: int, state: str) -> None:
    job = Job(2, warning=limit, timeout=limit)
    job.ranks[0].how_left = LEFT
    setattr(job.ranks[1], state, True)
    job.run(100)
    assert (job.ranks[0].ends_at, log) == (None, [])


@pytest.mark.parametrize("holds_gil", [False, True])
def test_without_a_timeout_a_slow_rank_is_warned_of_again(log: list[str], holds_gil: bool) -> None:
    job = Job(3, timeout=0, answer_timeout=TIMEOUT)
    job.begin(0, 2)
    job.ranks[1].holds_gil = holds_gil
    job.run(5 * WARNING - 1)
    waits = [f"WARNING: allreduce has waited {n * WARNING} s for rank 1." for n in range(1, 5)]
    assert (headlines(log), job.causes) == (waits, [None] * 3)


def test_without_a_timeout_a_frozen_rank_still_ends_the_job(log: list[str]) -> None:
    job = Job(3, warning=0, timeout=0, answer_timeout=TIMEOUT)
    job.begin(0, 2)
    job.ranks[1].is_frozen = True
    job.run(TIMEOUT + 6)
    assert job.causes == [Cause.TIMEOUT, None, Cause.TIMEOUT]
    assert log == [
        "ERROR: Rank 0 has had no answer for 12 s from rank 1 (gpu-1). The job ends now."
    ]


def test_a_failed_rank_is_named_at_once_with_what_it_did() -> None:
    job = Job(2)
    job.ranks[1].how_left = "called sys.exit(3)"
    job.ranks[0].end_job()
    job.begin(0)
    job.run(ENDING_CHECK_SECONDS + 0.3)
    failure = job.ranks[0].progress.failure
    assert failure == "allreduce cannot finish: rank 1 (gpu-1) called sys.exit(3)"


def test_an_exception_in_one_group_leaves_the_others_watched(log: list[str]) -> None:
    class Broken:
        def sample(self) -> Progress:
            raise ZeroDivisionError

    job = Job(2)
    job.ranks[0].close_group()
    job.ranks[0].watchdog.add("broken", [0], 0, Broken())
    job.ranks[0].watchdog.add("group", [0, 1], 0, job.ranks[0])
    job.begin(0, timeout=1)
    job.run(2)
    assert job.causes == [Cause.TIMEOUT] * 2
    assert headlines(log)[0] == "ERROR: The watchdog goes on after this error:"
    assert len(log) == 2


def test_closed_groups_are_forgotten() -> None:
    [rank] = Job(1).ranks
    for name in range(REMEMBERED_GROUPS + 50):
        rank.watchdog.add(name, [0], 0, rank)()
    assert len(rank.watchdog._closed) == REMEMBERED_GROUPS


def test_the_clock_leaves_out_a_suspend() -> None:
    clock = RunningClock(iter([100, 100.25, 100.5, 5000, 5000.25]).__next__)
    assert [clock() for _ in range(4)] == [0.25, 0.5, 1.5, 1.75]


def connected_endings(job: Job) -> list[Ending]:
    endings = [Ending() for _ in job.ranks]
    for ending, rank in zip(endings, job.ranks, strict=True):
        ending.connect(rank)
    return endings


def test_all_ranks_settle_on_the_first_failure_despite_frozen_ones() -> None:
    job = Job(100)
    endings = connected_endings(job)
    for rank in job.ranks[:60:2]:
        rank.is_frozen = True
    first = Reason(False, 1.0, 77, exit_code=3)
    for reason in (Reason(True, 0.5, 1, 1), Reason(False, 2.0, 5, 4), first):
        assert endings[reason.rank].offer(reason)
    job.run(1)
    assert {endings[each.rank].reason for each in job.ranks if not each.is_frozen} == {first}
    assert max(rank.sent for rank in job.ranks) <= 3 * 2 * 7
    assert not endings[99].offer(Reason(False, 0.0, 99, 5))  # from a host whose clock is behind
