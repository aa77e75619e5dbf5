"""Starts jobs, each under a deadline."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import textwrap
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pytest

TESTS = Path(__file__).parents[1]
REPOSITORY = TESTS.parent
RANKWISE = Path(sys.executable).with_name("rankwise")
MPIEXEC = RANKWISE.with_name("mpiexec")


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


def run(command, env=None, deadline=180, cwd=None):
    environment = {
        **{k: v for k, v in os.environ.items() if not k.startswith(("RANKWISE_", "HOROVOD_"))},
        "TF_CPP_MIN_LOG_LEVEL": "2",
        **(env or {}),
    }
    environment["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(TESTS), environment.get("PYTHONPATH"), str(TESTS / "support/site")])
    )
    # Away from the checkout, whose folders would shadow the installed packages.
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            [str(part) for part in command],
            env=environment,
            cwd=cwd or scratch,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        with suppress(subprocess.TimeoutExpired):
            process.wait(deadline)
        hung = process.returncode is None
        if hung:
            process.terminate()  # mpiexec passes this on to its ranks
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        output = log.read()
    if hung:
        pytest.fail(f"Still running after {deadline} s:\n{output}")
    return Outcome(process.returncode, output)


def run_python(ranks, *arguments, **options):
    """`ranks=None` runs plain Python, with no launcher. A tuple gives the ranks of each node."""
    launcher = [] if ranks is None else [RANKWISE, "run", "-n", ranks]
    if isinstance(ranks, tuple):
        nodes = ",".join(f"127.0.0.{node + 1}:{slots}" for node, slots in enumerate(ranks))
        launcher = [MPIEXEC, "-launcher", "fork", "-hosts", nodes, "-n", sum(ranks)]
    return run([*launcher, sys.executable, *arguments], **options)


def run_script(ranks, source, **options):
    return run_python(ranks, "-c", textwrap.dedent(source), **options)


def run_suite(ranks, *suites, select="", env=None, deadline=900):
    """Has every rank run the tests of `tests/suites/<suite>`, in one job."""
    outcome = run_python(
        ranks,
        *("-m", "pytest", "-x", "-q", "-s", "-p", "no:cacheprovider", "--tb=short", "-k", select),
        *(TESTS / "suites" / suite for suite in suites),
        env={"RANKWISE_TIMEOUT": "120", **(env or {})},
        deadline=deadline,
    )
    if outcome.code == 0:
        counts = re.findall(r"(\d+) passed", outcome.output)
        assert len(counts) == (sum(ranks) if isinstance(ranks, tuple) else ranks or 1), (
            outcome.output
        )
        assert len(set(counts)) == 1, outcome.output
    return outcome


def with_entry_points(folder, text):
    """The environment in which a package with these entry points counts as installed."""
    info = folder / "test_plugin-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: test-plugin\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(textwrap.dedent(text))
    return {"PYTHONPATH": str(folder)}
