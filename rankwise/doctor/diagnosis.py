"""The order of the checks. This process itself loads no TensorFlow, MPI or driver."""

import os
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from devices import is_child_of_rank
from devices.internal import LaunchInfo, own_launch

from .import_conflicts import ImportConflict
from .isolation import ChildFailure, isolated, run_isolated
from .merging import interrupted
from .probe import probe_machine
from .report import Report
from .smoke_test import run_smoke_test
from .support_status import support_status_of
from .versions import installed_versions, load_mpi, load_tensorflow

_STAGGER_SECONDS = 3


@contextmanager
def diagnose(
    conflicts: Sequence[ImportConflict], ranks: int | None, seconds: float
) -> Iterator[tuple[Report, bool]]:
    """Runs all checks, and yields the report and whether this process is the one to print it.

    Print inside the block. The ranks leave it together, and then the first to fail ends the job.
    """
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    # A rank's child has the launcher's variables, but must not join the job as that rank.
    launch = None if is_child_of_rank() else own_launch()
    report = _probe(ranks, seconds)
    report.launcher = launch.launcher.name if launch else None
    for project, source in (("Horovod", "./compat"), ("BytePS", "./compat/byteps")):
        if {name := project.lower(), f"rankwise-{name}"} <= report.versions.keys():
            report.problems.append(
                f"{project} and rankwise-{name} are both installed, and share the folder `{name}`. "
                f"Run `pip uninstall {name} rankwise-{name}`, and then `pip install {source}`."
            )
    report.warnings += dict.fromkeys(str(each) for each in conflicts if each.is_source_tree)
    report.problems += [str(each) for each in conflicts if not each.is_source_tree]
    tensorflow_works = _check_tensorflow(report, seconds)
    _check_mpi(report, launch, ranks, seconds)

    rank, is_cut_off = None, False
    with ExitStack() as smoke_test:
        if is_child_of_rank():
            report.problems.append(
                "A rank of a running job started this process, so it cannot start or join one. "
                "Run `rankwise doctor` in place of the script, or from a shell."
            )
        elif launch or tensorflow_works:  # peers wait for this rank, whatever is wrong with it
            try:
                job = partial(run_smoke_test, report, tensorflow_works)
                report, rank = smoke_test.enter_context(isolated(job, seconds))
            except ChildFailure as failure:
                if failure.last_answer:
                    report, rank = failure.last_answer
                    report = interrupted(report, rank, f"It {failure}")
                    _wait_for_lower_ranks(rank)
                    is_cut_off = True
                else:
                    report.problems.append(f"Starting a job on {socket.gethostname()} {failure}")
        if rank is None and launch and launch.rank > 0:
            # The ranks could not reach each other, so rank 0 may never learn of this problem.
            sys.stderr.write(f"On rank {launch.rank}: {report.problems[-1]}\n")
        used = report.backend, report.transport, len({each.node for each in report.ranks})
        report.evidence = support_status_of(report.evidence, *used)
        yield report, is_cut_off or (launch.rank if rank is None and launch else rank or 0) == 0


def _wait_for_lower_ranks(rank: int) -> None:
    """Gives lower ranks time to print the report first, so that it appears only once.

    A rank whose child process has ended cannot ask the others whether they will print it. Once any
    rank has printed it and failed, the launcher ends the rest.
    """
    time.sleep(_STAGGER_SECONDS * rank.bit_length())


def _probe(ranks: int | None, seconds: float) -> Report:
    try:
        return run_isolated(partial(probe_machine, ranks), seconds)
    except ChildFailure as failure:
        return Report(installed_versions(), problems=[f"Looking for hardware {failure}"])


def _check_tensorflow(report: Report, seconds: float) -> bool:
    try:
        report.versions |= run_isolated(load_tensorflow, seconds)
    except ChildFailure as failure:
        report.problems.append(
            f"Importing TensorFlow {failure}\nSee `{sys.executable} -X faulthandler -c 'import "
            "tensorflow'`. Common causes: a vendor's plugin for another TensorFlow, two "
            "TensorFlow packages at once, a processor without AVX."
        )
        return False
    return True


def _check_mpi(
    report: Report, launch: LaunchInfo | None, ranks: int | None, seconds: float
) -> None:
    try:
        versions, obstacle = run_isolated(load_mpi, seconds)
        report.versions |= versions
    except ChildFailure as failure:
        obstacle = f"Loading the MPI library {failure}"
    if obstacle and not launch:  # under a launcher, the smoke test shows whether it matters
        if ranks:
            report.problems.append(obstacle)
        else:
            report.warnings.append(f"`rankwise run` would fail, though one rank works. {obstacle}")
