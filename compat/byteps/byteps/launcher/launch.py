"""Starts one worker's ranks through `rankwise run`, or says how to start several workers."""

import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from devices import ConfigurationError
from horovod.common.variables import is_on
from rankwise.run.command import run_job
from rankwise.run.options import RunOptions

from .. import _variables

_USAGE = """\
usage: bpslaunch COMMAND...

Runs COMMAND on this machine, as one rank for each entry of NVIDIA_VISIBLE_DEVICES. No shell reads
it. For several hosts, use `rankwise run`."""
_RANK = Path(__file__).with_name("rank.py")
_ANY_COMMAND = ("python", "train.py")
_LONE_WORKER = ("DMLC_ROLE=worker", "DMLC_NUM_WORKER=1", "DMLC_WORKER_ID=0")


def plan(command: Sequence[str], environ: Mapping[str, str]) -> RunOptions | None:
    """The job to start. The server or scheduler of a lone worker has none, as in BytePS."""
    # `bpslaunch` numbers the ranks itself, whatever it has inherited.
    numbering = ("BYTEPS_LOCAL_SIZE", "BYTEPS_LOCAL_RANK", "BYTEPS_GLOBAL_RANK")
    request = _variables.read({name: environ[name] for name in environ if name not in numbering})
    _variables.check_synchronous(request, command or _ANY_COMMAND)
    if request.workers > 1:
        reason = (
            f"The variables speak of {request.workers} workers ({request.summary}), but Rankwise "
            "has no scheduler or servers through which they could meet."
        )
        raise _variables.refusal(request, reason, command or _ANY_COMMAND)
    if request.role != "worker":
        return None
    if not command:
        raise ConfigurationError("No command was given. Add one, such as `python train.py`.")
    if shutil.which(command[0], path=environ.get("PATH")) is None:
        raise ConfigurationError(
            f"{command[0]!r} is not a program on PATH or an executable file. No shell reads the "
            "command: put `python` in front of a script, `env` in front of NAME=VALUE, and `sh -c` "
            "in front of a quoted line."
        )
    return RunOptions(
        [sys.executable, "-IS", str(_RANK), *command],
        hosts=f"localhost:{request.devices}",  # and not those of a scheduler's allocation
        exports=[*_LONE_WORKER, f"BYTEPS_LOCAL_SIZE={request.devices}"],
        bind=not environ.get("BYTEPS_NUMA_ON") or is_on(environ, "BYTEPS_NUMA_ON"),
    )


def main() -> int:
    """Runs `bpslaunch` with the command in `sys.argv`, and returns the job's exit code."""
    command = sys.argv[1:]
    if command in (["-h"], ["--help"]):
        print(_USAGE)
        return 0
    try:
        if options := plan(command, os.environ):
            return run_job(options)
    except ConfigurationError as error:
        sys.exit(f"bpslaunch: error: {error}")
    print("bpslaunch: Rankwise needs no server or scheduler, so this one ends.", file=sys.stderr)
    return 0
