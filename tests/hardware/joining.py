"""Forms a team and connects it to NCCL, which `devices.initialize()` does only with TensorFlow."""

import os
from contextlib import closing, contextmanager
from ctypes import byref, c_float, c_int
from dataclasses import replace

from rankwise_plugins.cuda import CudaBackend, driver
from rankwise_plugins.cuda.nccl import NcclTransport

from collectives.runtime.groups import ProcessGroup
from devices import Status
from devices.comm.mpi_init import find_communicator
from devices.comm.mpi_team import MpiTeam
from devices.comm.transports import open_flat_host_transport
from devices.settings import read_settings

NCCL_SCALAR_ON_HOST = 1


class DoublingNccl(NcclTransport):
    """Its float32 sums are twice too large, as if every rank had a twin.

    On one rank NCCL's plain sum is a copy, and in place it is nothing at all, so a test could not
    tell whether or when it ran. For this sum NCCL launches a kernel that changes the values.
    """

    def init_comm(self, unique_id):
        super().init_comm(unique_id)
        op, factor, dtype = c_int(), c_float(2), self.api.dtypes["float32"]
        self.call(
            "RedOpCreatePreMulSum", byref(op), byref(factor), dtype, NCCL_SCALAR_ON_HOST, self.comm
        )
        self.api = replace(self.api, ops={"sum": op.value})


def factor_of(vendor):
    return 2 if isinstance(vendor, DoublingNccl) else 1


def gather():
    settings = read_settings(os.environ)
    return MpiTeam.gather(find_communicator(None, settings), settings)


def gather_on_gpus():
    team = gather()
    verdict = CudaBackend().probe(requested=True)
    assert verdict.status is Status.READY, verdict
    team.announce_device(verdict.devices[team.rank])
    assert team.own.device.uuid.endswith(driver.uuids()[team.own.device.index])
    return team


@contextmanager
def process_group(team, transport=None):
    """A process group of all ranks, over this class of transport or else over the host."""
    own_team = team.subset(range(team.size))  # which the group closes
    transports = open_flat_host_transport(own_team)
    # As for a self-test, because there is no job.
    with closing(ProcessGroup(own_team, transports, is_self_test=True)) as pg:
        if transport:
            # A group of one rank would leave its vendor out.
            pg.vendor = transports.vendor = transport(own_team)
            pg.vendor.connect()
            pg.channel.attach_vendor(pg.vendor.table)
        yield pg
