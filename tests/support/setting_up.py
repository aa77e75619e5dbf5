"""A rank's program that counts the bytes which `initialize` receives. It needs no TensorFlow.

The ranks pose as machines with eight cards each, and a communicator of the script's counts. For a
table, run it under `mpiexec` with MPIR_CVAR_NUM_CLIQUES set to the number of nodes.
"""

import json
import os
import socket

from mpi4py import MPI

import devices
from devices.comm import mpi_team
from devices.internal import active_job

RANK, NODES = MPI.COMM_WORLD.rank, int(os.environ["MPIR_CVAR_NUM_CLIQUES"])
NODE = RANK % NODES
received = []


class Counting(MPI.Intracomm):
    """Its duplicates and parts are of this class too."""

    def Improbe(self, source, tag, status):
        if found := super().Improbe(source, tag, status):
            received.append(status.Get_count())
        return found

    def Iallgather(self, own, everything):
        received.append(memoryview(everything).nbytes)
        return super().Iallgather(own, everything)


def _refuse(name):
    def call(*arguments, **options):
        raise NotImplementedError(f"The bytes of {name} are not counted.")

    return call


for name in dir(MPI.Intracomm):
    is_receiving = any(word in name.lower() for word in ("gather", "alltoall", "recv", "scatter"))
    if is_receiving and name not in vars(Counting):
        setattr(Counting, name, _refuse(name))


class Cards(devices.Backend):
    name = "cards"

    def probe(self, requested):
        cards = (
            devices.Device("cards", i, f"{NODE:018}-{i:018}", "Card", f"0000:{i}a:00.0", i // 4)
            for i in range(8)
        )
        return devices.Verdict(devices.Status.READY, devices=tuple(cards))

    def pin(self, seat):
        return seat.device


def initialize():
    socket.gethostname = lambda: f"node-{NODE:04}"
    mpi_team._machine_id = lambda: f"{NODE:036}"
    devices.register(Cards())
    world = devices.initialize("cards", comm=Counting(MPI.COMM_WORLD))
    assert (world.node_rank, world.device.index) == (NODE, RANK // NODES)
    return active_job().team


def print_counts():
    by_rank = MPI.COMM_WORLD.gather(sum(received))
    if RANK == 0:
        print(f"received {json.dumps(by_rank)}", flush=True)


if __name__ == "__main__":
    initialize()
    print_counts()
