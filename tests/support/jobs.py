"""Starts jobs, each under a deadline."""

import os
import signal
import subprocess
import sys
import tempfile
import textwrap
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pytest

from support import forking
from support.forking import PYTHON

TESTS = Path(__file__).parents[1]
REPOSITORY = TESTS.parent
RANKWISE = Path(sys.executable).with_name("rankwise")
MPIEXEC = RANKWISE.with_name("mpiexec")
_SETTINGS = ("RANKWISE_", "HOROVOD_", "BYTEPS_", "DMLC_")


def several_nodes(count):
    """Makes MPICH treat this machine as `count` nodes, with the ranks dealt round-robin."""
    return {"MPIR_CVAR_NUM_CLIQUES": str(count)}


class Outcome(NamedTuple):
    code: int
    output: str

    def succeeded(self):
        assert self.code == 0, self.output
        return self.output

    def failed(self):
        assert self.code != 0, self.output
        return self.output


def start(command, env, cwd, log):
    """Starts a command in a session of its own. `PYTHON` in it is a fork where that is possible."""
    environment = {
        **{k: v for k, v in os.environ.items() if not k.startswith(_SETTINGS)},
        "TF_CPP_MIN_LOG_LEVEL": "2",
        "RANKWISE_GRACE_PERIOD": "4",  # A failed job waits this long for a rank that sleeps on.
        **(env or {}),
    }
    environment["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(TESTS), environment.get("PYTHONPATH"), str(TESTS / "support/site")])
    )
    if PYTHON in command and forking.is_possible(environment):
        environment |= forking.variables_for(environment)
    else:
        command = [sys.executable if part == PYTHON else part for part in command]
    return subprocess.Popen(
        [str(part) for part in command],
        env=environment,
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        start_new_session=True,
    )


def ends_within(process, seconds):
    """Waits for a process from `start`, and ends it if time runs out or the wait is interrupted."""
    try:
        with suppress(subprocess.TimeoutExpired):
            process.wait(seconds)
        return process.returncode is not None
    finally:
        if process.returncode is None:
            process.terminate()  # mpiexec passes this on to its ranks
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def run(command, env=None, deadline=180, cwd=None):
    # Away from the checkout, whose folders would shadow the installed packages.
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as log:
        process = start(command, env, cwd or scratch, log)
        has_ended = ends_within(process, deadline)
        log.seek(0)
        output = log.read()
    if not has_ended:
        pytest.fail(f"Still running after {deadline} s:\n{output}")
    return Outcome(process.returncode, output)


def python_on(ranks, fresh=False):
    """The command that starts Python on each rank.

    `ranks=None` uses no launcher, and a tuple gives the ranks of each node. `fresh` asks for a new
    interpreter in place of a fork, for tests of imports, launchers and exits.
    """
    # Jobs run side by side, and one that is bound could not leave a busy core.
    launcher = [] if ranks is None else [RANKWISE, "run", "--no-bind", "-n", ranks]
    if isinstance(ranks, tuple):
        nodes = ",".join(f"127.0.0.{node + 1}:{slots}" for node, slots in enumerate(ranks))
        launcher = [MPIEXEC, "-launcher", "fork", "-hosts", nodes, "-n", sum(ranks)]
    return [*launcher, sys.executable if fresh else PYTHON]


def run_python(ranks, *arguments, fresh=False, **options):
    return run([*python_on(ranks, fresh), *arguments], **options)


def run_script(ranks, source, **options):
    return run_python(ranks, "-c", textwrap.dedent(source), **options)


def with_entry_points(folder, text):
    """The environment in which a package with these entry points counts as installed."""
    info = folder / "test_plugin-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: test-plugin\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(textwrap.dedent(text))
    return {"PYTHONPATH": str(folder)}
