"""The thread that runs a group's Session collectives. `native/tf1/engine.h` says how.

It has a channel of its own, so that it cannot collide with eager calls. That channel opens when a
Session first runs a collective, so a job without Sessions pays nothing for it.
"""

import ctypes
import threading
import time
from contextlib import ExitStack
from ctypes import POINTER, byref, c_bool, c_char_p, c_double, c_int32, c_size_t, c_uint64
from typing import Any

from devices import ConfigurationError
from devices.internal import (
    Cause,
    PendingCall,
    Progress,
    RankStatus,
    StatusPoll,
    active_job,
    describe_exception,
    exits,
    logger,
    open_host_transport,
)

from ..abi import ERROR_BYTES, call_native
from ..planning.plans import Plan, Signature
from ..runtime.core import library
from ..runtime.groups import ProcessGroup, cached_per_group

HOW_TO_USE_VENDOR = (
    "Let devices.initialize() pin the device, or leave one visible with "
    "tf.config.set_visible_devices and call collectives.barrier() before making the graph."
)

_CLOSED = "This collective's group was closed, by close() or devices.shutdown(), while it waited."


class _Stall(ctypes.Structure):
    _fields_ = (
        ("is_fatal", c_bool),
        ("reporter", c_int32),
        ("is_missing", POINTER(c_bool)),
        ("title", c_char_p),
        ("timeout_seconds", c_double),
        ("waited_seconds", c_double),
    )


_Report, _OpenVendor = ctypes.CFUNCTYPE(None, POINTER(_Stall)), ctypes.CFUNCTYPE(c_bool)


class _Settings(ctypes.Structure):
    _fields_ = (
        ("rank", c_int32),
        ("size", c_int32),
        ("global_ranks", POINTER(c_int32)),
        ("stall_warning_seconds", c_double),
        ("timeout_seconds", c_double),
        ("report", _Report),
        ("open_vendor", _OpenVendor),
    )


_lock = threading.Lock()


def serve(pg: ProcessGroup) -> None:
    """Makes this rank ready to run `pg`'s Session collectives. It does not communicate."""
    with _lock:
        _matcher_of(pg).was_built_unbound |= pg.late_binding is not None


@cached_per_group
def _matcher_of(pg: ProcessGroup) -> "Matcher":
    _check_threads(pg)
    matcher = Matcher(pg)
    pg.cleanups.callback(matcher.close)
    return matcher


def _check_threads(pg: ProcessGroup) -> None:
    if pg.size > 1:
        from mpi4py import MPI

        if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
            raise ConfigurationError(
                "Collectives in a Session need MPI_THREAD_MULTIPLE, and MPI was started without "
                "it. Leave mpi4py.rc.thread_level at its default."
            )


class Matcher:
    def __init__(self, pg: ProcessGroup) -> None:
        self.was_built_unbound = False
        """Whether some op was routed before the rank's device was known."""
        self._pg = pg
        self._duplicate: ProcessGroup | None = None
        self._duplicate_lock = threading.Lock()
        self._job = active_job()
        self._queue = c_uint64(pg.channel.id)
        library().rankwise_open_queue(self._queue, pg.rank)
        self._thread = threading.Thread(target=self._run, name="rankwise-sessions", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self.fail(Cause.DEPARTURE, _CLOSED)
        self._pg.team.rendezvous.give_up()
        while self._thread.is_alive():
            self._thread.join(0.05)
            with self._duplicate_lock:
                if self._duplicate is not None and self._duplicate.channel.sample().call:
                    self._duplicate.channel.fail(Cause.DEPARTURE, _CLOSED)
        library().rankwise_forget_queue(self._queue)

    def sample(self) -> Progress:
        """Lets a Ctrl-C end a wait. The engine reports stalls itself, so this never shows one."""
        title = ctypes.create_string_buffer(ERROR_BYTES)
        call_native(library().rankwise_oldest_request, self._queue, title)
        call = PendingCall(0, _text(title.value), timeout=0) if title.value else None
        return Progress(steps=time.monotonic_ns(), call=call)

    def fail(self, cause: Cause, report: str) -> None:
        """Fails all of the group's Session collectives on this rank, now and later."""
        text = report.encode(errors="replace")
        call_native(library().rankwise_fail_queue, self._queue, cause.value, text)

    def _run(self) -> None:
        with ExitStack() as cleanups:
            try:
                self._serve(self._open(cleanups))
            except Exception as error:
                cause = self._pg.team.rendezvous.cause
                self.fail(
                    cause or Cause.DEPARTURE, str(error) if cause else describe_exception(error)
                )
            with self._duplicate_lock:
                self._duplicate = None

    def _open(self, cleanups: ExitStack) -> ProcessGroup:
        title, timeout = ctypes.create_string_buffer(ERROR_BYTES), c_double()
        call_native(library().rankwise_await_request, self._queue, title, byref(timeout))
        team = self._pg.team.duplicate(_text(title.value), _timeout(timeout.value))
        cleanups.callback(team.close)
        # On the CPU, TensorFlow's threads go on computing on the cores where this one would spin.
        team.oversubscribed |= not self._pg.has_accelerator
        self._duplicate = duplicate = ProcessGroup(team, open_host_transport(team))
        cleanups.callback(duplicate.close)
        cleanups.callback(team.watch_progress(self))
        self._warn_of_host_memory()
        return duplicate

    def _warn_of_host_memory(self) -> None:
        pg = self._pg
        # If late binding has chosen MPI since, it has warned of that itself.
        is_needless = pg.vendor or (pg.late_binding and self._job.backend.transports)
        is_asked_for = pg.team.settings.transport != "auto"
        if (
            self.was_built_unbound
            and is_needless
            and not is_asked_for
            and pg.rank == 0 < pg.size - 1
        ):
            logger.warning(
                "Collectives in Sessions go through host memory and MPI, which is slower, because "
                "the ranks' devices were not known when the graph was built. %s To use MPI "
                "without this warning, set RANKWISE_TRANSPORT=mpi.",
                HOW_TO_USE_VENDOR,
            )

    def _serve(self, duplicate: ProcessGroup) -> None:
        plan = Plan(duplicate, Signature("matching names", None), "allgather").encoded
        settings = _Settings(
            duplicate.rank,
            duplicate.size,
            (c_int32 * duplicate.size)(*duplicate.ranks),
            duplicate.team.settings.stall_warning,
            duplicate.team.settings.timeout,
            _Report(lambda stall: self._report(duplicate, stall.contents)),
            _OpenVendor(lambda: self._open_vendor(duplicate)),
        )
        size = c_size_t(len(plan))
        call_native(library().rankwise_serve_queue, self._queue, plan, size, byref(settings))

    def _open_vendor(self, duplicate: ProcessGroup) -> bool:
        """Opens a second communicator. Two threads on one could take turns differently by rank."""
        assert self._pg.vendor is not None
        name = self._pg.vendor.name
        try:
            duplicate.transports.add_vendor([name], self_test=False)  # the first has passed it
            duplicate.attach_vendor()
            problem = "" if duplicate.vendor else "The warning above says why."
        except Exception as error:  # ctypes would print it and go on
            problem = describe_exception(error)
        if problem:
            self.fail(
                Cause.DEPARTURE,
                f"{name} cannot start a second communicator, which Sessions need. {problem}\n"
                "Set RANKWISE_TRANSPORT=mpi.",
            )
        return not problem

    def _report(self, duplicate: ProcessGroup, stall: Any) -> None:
        calls = duplicate.team.allgather((_text(stall.title), _timeout(stall.timeout_seconds)))
        title, timeout = calls[stall.reporter]
        answers = {
            rank: RankStatus(
                begun=int(not stall.is_missing[place]), location=f"waiting in {calls[place][0]}"
            )
            for place, rank in enumerate(duplicate.ranks)
        }
        hosts = duplicate.team.roster.hosts
        status_poll = StatusPoll(PendingCall(1, title, timeout=timeout), "", answers, hosts)
        settings = duplicate.team.settings
        limit = (timeout or settings.timeout) if stall.is_fatal else settings.stall_warning
        if not (stall.is_fatal or settings.timeout):  # The warning repeats.
            limit *= max(1, stall.waited_seconds // limit)
        report = status_poll.stall(limit, stall.is_fatal)
        if duplicate.rank == stall.reporter:
            (logger.error if stall.is_fatal else logger.warning)("%s", report)
        if stall.is_fatal:
            self.fail(Cause.TIMEOUT, report)
            exits.end_job()


def _text(title: bytes) -> str:
    return title.decode(errors="replace")


def _timeout(seconds: float) -> float | None:
    return None if seconds < 0 else seconds
