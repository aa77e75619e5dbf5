"""The real NCCL library, as far as it goes with no GPU that it can use."""

import re
from importlib.metadata import version
from pathlib import Path

from rankwise_plugins.cuda import nccl
from support.jobs import run_script

from collectives.ccl import FUNCTIONS

# Hiding the GPUs makes these tests mean the same on a machine that has some.
NO_GPU = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_RAS_ENABLE": "0", "CUDA_VISIBLE_DEVICES": ""}

# The product's transport, less its calls to the CUDA driver.
WITHOUT_DRIVER = """
        import contextlib, ctypes
        from mpi4py import MPI
        from devices import ConfigurationError, Device
        from devices.comm.mpi_team import MpiTeam
        from devices.settings import Settings
        from rankwise_plugins.cuda import nccl

        nccl._context_and_stream = lambda ordinal: (None, None)
        nccl._current = contextlib.nullcontext
        team = MpiTeam.gather(MPI.COMM_WORLD, Settings())
        team.announce_device(
            Device("cuda", team.rank, f"GPU-{team.rank}", "absent", None, None, "")
        )
        transport = nccl.NcclTransport(team)
"""


def test_the_wheel_has_every_function_that_is_called():
    set_up = re.findall(r'self\.function\("(\w+)"\)', Path(nccl.__file__).read_text())
    assert "CommAbort" in set_up
    library = nccl.load_nccl()
    assert library._name.endswith("nvidia/nccl/lib/libnccl.so.2")
    names = {"GetVersion", "GetUniqueId", "CommInitRank", *FUNCTIONS, *set_up}
    assert [name for name in names if not hasattr(library, f"nccl{name}")] == []


def test_version_and_unique_id():
    script = """
        print("described as", transport.describe())
        id_bytes = transport.api.id_bytes
        first, second = (ctypes.create_string_buffer(b"\\xaa" * 256, 256) for _ in range(2))
        transport.call("GetUniqueId", first)
        transport.call("GetUniqueId", second)
        assert first.raw != second.raw
        assert bytes([127, 0, 0, 1]) in first.raw[:id_bytes]
        assert len(first.raw.rstrip(b"\\xaa")) == id_bytes == 128
    """
    output = run_script(1, WITHOUT_DRIVER + script, env=NO_GPU, deadline=60).succeeded()
    assert f"described as nccl {version('nvidia-nccl-cu12').partition('.post')[0]}\n" in output


def test_every_rank_learns_why_the_communicator_failed():
    script = """
        try:
            transport.connect()
        except ConfigurationError as error:
            print(f"rank {team.rank}: {error}\\n", end="")
        transport.close()
        assert team.allgather(team.rank) == [0, 1]
    """
    output = run_script(2, WITHOUT_DRIVER + script, env=NO_GPU, deadline=60).succeeded()
    for rank in range(2):
        reason = rf"rank {rank}: ncclCommInitRank failed: unhandled cuda error.*\(1\)\. .*CUDA"
        assert re.search(reason + r".*NCCL_DEBUG=WARN shows more", output), output
