"""Runs the compiled core, and MPI's own algorithms, on a cluster that SimGrid simulates."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from support.compiling import program, shared_library
from support.jobs import REPOSITORY, run
from support.scenarios import COLLECTIVES

from collectives.planning.routing import HIERARCHY_FROM_BYTES

HERE = Path(__file__).parent
OBJECTS = REPOSITORY / "build/native/CMakeFiles/core.dir/collectives"

BYTES_PER_SECOND = 100e9 / 8
LATENCY = 2e-6
NODE_LATENCY = 0.5e-6
SEND_OVERHEAD = 0.3e-6

RECURSIVE_DOUBLING, RABENSEIFNER = "rdb", "rab_rdb"

# A message crosses the links of two nodes. Copies cost nothing, so neither do bytes within a node.
PLATFORM = """<?xml version="1.0"?>
<!DOCTYPE platform SYSTEM "https://simgrid.org/simgrid.dtd">
<platform version="4.1">
  <cluster id="cluster" prefix="node" suffix="" radical="0-{last_node}" speed="1Gf"
           bw="{bandwidth}Bps" lat="{link_latency}s" sharing_policy="SPLITDUPLEX"
           loopback_bw="1EBps" loopback_lat="{node_latency}s"/>
</platform>
"""

SETTINGS = {
    # Messages share each link fairly, without the corrections that SimGrid has for TCP.
    "network/model": "CM02",
    "network/crosstraffic": 0,
    "network/TCP-gamma": 0,
    # From each size on, seconds per message and per byte. A barrier's empty messages are exempt.
    "smpi/ois": f"0:0:0;1:{SEND_OVERHEAD}:0",
    "smpi/send-is-detached-thresh": 0,
    "smpi/simulate-computation": "no",
    "smpi/privatization": "no",
    "contexts/stack-size": 256,
}


class Timing(NamedTuple):
    seconds: float
    right_sums: int
    """The elements that equal the known answer, counted over all ranks."""


class Comparison(NamedTuple):
    rankwise: Timing
    mpi: Timing

    @property
    def ratio(self) -> float:
        return self.rankwise.seconds / self.mpi.seconds


def in_blocks(nodes: int, ranks_per_node: int) -> list[int]:
    """Returns the node of each rank, as launchers place them by default."""
    return [node for node in range(nodes) for _ in range(ranks_per_node)]


def rank_program(hollow: bool) -> Path:
    """Links the objects that `make native` has compiled, but for those that are replaced."""
    replaced = {"wait.cc", "barrier.cc", *(["kernels.cc"] if hollow else [])}
    core = [
        OBJECTS / f"{source.relative_to(COLLECTIVES)}.o"
        for folder in ("base", "host", "device", "core")
        for source in sorted(COLLECTIVES.glob(f"native/{folder}/**/*.cc"))
        if source.name not in replaced
    ]
    flags = ["-c", "-fPIC", "-O1", f"-I{COLLECTIVES}/include", f"-I{COLLECTIVES}/native"]
    headers = [*COLLECTIVES.rglob("*.h"), *HERE.glob("*.h")]
    names = ["allreduce", "requests", "waits", *(["hollow_kernels"] if hollow else [])]
    own = [program(f"{name}.o", [HERE / f"{name}.cc"], flags, headers) for name in names]
    return shared_library("allreduce", [*own, *core], ["-lsimgrid", "-Wl,-z,defs"])


def simulate(
    node_of_rank: Sequence[int], algorithm: str, sizes: Sequence[int], hollow: bool = False
) -> dict[int, Comparison]:
    """Times an allreduce of each size in bytes. A hollow job sends messages, but has no data."""
    settings = SETTINGS | {"smpi/allreduce": algorithm}
    with tempfile.TemporaryDirectory() as folder:
        platform, hosts = Path(folder, "platform.xml"), Path(folder, "hosts")
        platform.write_text(
            PLATFORM.format(
                last_node=max(node_of_rank),
                bandwidth=BYTES_PER_SECOND,
                link_latency=LATENCY / 2,
                node_latency=NODE_LATENCY,
            )
        )
        hosts.write_text("".join(f"node{node}\n" for node in node_of_rank))
        command = ["smpirun", "-np", len(node_of_rank), "-platform", platform, "-hostfile", hosts]
        command += [f"--cfg={name}:{value}" for name, value in settings.items()]
        command += [rank_program(hollow), HIERARCHY_FROM_BYTES, *sizes]
        output = run(command, deadline=1800).succeeded()
    lines = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    timings = {(line.pop("bytes"), line.pop("contender")): Timing(**line) for line in lines}
    # SimGrid reports a deadlock, but then exits with 0.
    assert len(timings) == 2 * len(sizes), output
    return {size: Comparison(timings[size, "rankwise"], timings[size, "mpi"]) for size in sizes}
