"""Gives a rank of `bpslaunch` its number, which a shell script may read, and runs the command."""

import os
import signal
import sys

if __name__ == "__main__":
    # `rankwise run` starts one of these two launchers, and hides what the other has left behind.
    rank = os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["PMI_RANK"]
    os.environ.update(BYTEPS_LOCAL_RANK=rank, BYTEPS_GLOBAL_RANK=rank)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execvp(sys.argv[1], sys.argv[1:])
