"""An MPI that was started with less than `MPI_THREAD_MULTIPLE`."""

import re
import subprocess
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path

import pytest
from support.compiling import shared_library
from support.jobs import TESTS, python_on, run, several_nodes

pytestmark = pytest.mark.once

# The standard lets any thread call the first five at any time. The last two return no integer.
UNWATCHED = "Initialized Finalized Query_thread Is_thread_main Get_version Wtime Wtick"

EVERY_USE_OF_MPI = """
    import ctypes, os
    from concurrent.futures import ThreadPoolExecutor
    import collectives, devices
    from devices.internal import active_job, mutex_address

    watcher = ctypes.CDLL(os.environ["LD_PRELOAD"])
    rank = devices.initialize().rank
    watcher.watch_mpi(ctypes.c_void_p(mutex_address()))

    def work(group):
        assert collectives.allreduce(1, "sum", group=group) == 2
        assert collectives.broadcast(rank, group=group) == 0
        assert len(collectives.allgather([rank] * (rank + 1), group=group)) == 3
        assert len(collectives.alltoall([rank, rank], group=group)) == 2

    groups = [collectives.new_group([0, 1]) for _ in range(2)]
    list(ThreadPoolExecutor(2).map(work, groups))
    groups[0].close()
    assert devices.allgather_object(rank) == [0, 1]
    collectives.start_timeline("timeline.json")
    collectives.stop_timeline()
    active_job().team.duplicate("a second team", None).close()
    devices.shutdown()
    assert watcher.watch_mpi(None) > 50
"""


def watcher():
    """A library in front of every MPI function that mpi4py or the core can call."""
    (module,) = Path(find_spec("mpi4py").origin).parent.glob("MPI.mpich.*.so")
    symbols = subprocess.check_output(["nm", "--dynamic", "--undefined-only", module], text=True)
    names = sorted(
        {*re.findall(r" MPI_(\w*[a-z]\w*)$", symbols, re.MULTILINE)} - {*UNWATCHED.split()}
    )
    functions = " ".join(f"WATCH(MPI_{name})" for name in names)
    source = TESTS / "native/unlocked_mpi.cc"
    return shared_library("unlocked_mpi.so", [source], [f"-DFUNCTIONS={functions}", "-ldl"])


@pytest.mark.slow
def test_every_call_holds_the_mutex_when_mpi_allows_one_thread_at_a_time():
    env = {"MPI4PY_RC_THREAD_LEVEL": "serialized", **several_nodes(2)}
    command = [*python_on(2, fresh=True)[:-1], "env", f"LD_PRELOAD={watcher()}", sys.executable]
    output = run([*command, "-c", textwrap.dedent(EVERY_USE_OF_MPI)], env=env).succeeded()
    assert set(re.findall(r"UNLOCKED (\w+)", output)) == set()
