"""Jobs on made-up nodes, and the core's calls on NumPy's arrays."""

import ctypes
import sys
import time
from contextlib import contextmanager

import numpy as np
from mpi4py import MPI

import devices
from collectives import Buffer
from collectives.planning.plans import NEVER, Plan, Signature
from collectives.planning.routing import HIERARCHY_FROM_BYTES
from collectives.runtime import core
from collectives.runtime.groups import process_group_of
from collectives.transport import DTYPES

WORLD = MPI.COMM_WORLD


class Bare(devices.Backend):
    """As the CPU's backend, which would import TensorFlow to pin its threads."""

    name, exclusive = "bare", False

    def probe(self, requested):
        return devices.Verdict(devices.Status.READY, devices=(devices.Device(self.name, 0, "0"),))

    def pin(self, seat):
        return seat.device


devices.register(Bare())


def wait_for_all(comm=WORLD):
    """Unlike MPI's blocking calls, it leaves the cores to the ranks that have work."""
    request = comm.Ibarrier()
    while not request.Test():
        time.sleep(0.005)


def jobs_on(layouts):
    """Yields the `Calls` of a job on each layout, a list of the ranks' nodes, with this rank."""
    for nodes in layouts:
        wait_for_all()
        comm = WORLD.Split(0 if WORLD.rank < len(nodes) else MPI.UNDEFINED)
        if comm:
            with _job(comm, nodes) as calls:
                yield calls
            comm.Free()
    wait_for_all()


@contextmanager
def _job(comm, nodes):
    class Posing(MPI.Intracomm):
        def Split_type(self, kind, key):
            return self.Split(nodes[self.rank], key)

    devices.initialize(Bare.name, comm=Posing(comm))
    yield Calls(nodes, comm)
    devices.shutdown()
    assert "tensorflow" not in sys.modules


class Calls:
    def __init__(self, nodes, comm):
        self.nodes, self.comm, self.rank, self.size = nodes, comm, comm.rank, comm.size
        self.pg = process_group_of(None)
        assert len(self.pg.team.nodes()) == len(set(nodes))

    def allreduce(self, value, op="sum", is_flat=False, name=None, **options):
        has_hierarchy = self.pg.transports.hierarchical and not is_flat
        smallest = HIERARCHY_FROM_BYTES if has_hierarchy else NEVER
        plan = self._plan("allreduce", name, op=op, hierarchy_from=smallest, **options)
        result = np.empty_like(value)
        _check(
            core.library().rankwise_allreduce_array(*plan, DTYPES[value.dtype.name], value, result)
        )
        return result

    def broadcast(self, value, root):
        result = value.copy()
        memory = ctypes.c_void_p(result.ctypes.data), ctypes.c_size_t(result.nbytes)
        _check(
            core.library().rankwise_broadcast_bytes(*self._plan("broadcast", root=root), *memory)
        )
        return result

    def allgather(self, own):
        holder, address, size = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_size_t()
        outputs = map(ctypes.byref, (holder, address, size))
        arguments = *self._plan("allgather"), own, ctypes.c_size_t(len(own)), *outputs
        _check(core.library().rankwise_gather_bytes(*arguments))
        result = ctypes.string_at(address.value, size.value)
        core.library().rankwise_free_bytes(holder)
        return result

    # The next two have no handshake, since only TensorFlow's op can start them with one.

    def reducescatter(self, value, counts, op):
        result = np.empty(counts[self.rank], value.dtype)
        self.pg.transports.host.reducescatter(_buffer(value, result), counts, op, 0)
        return result

    def alltoall(self, value, sent, received):
        result = np.empty(sum(received), value.dtype)
        self.pg.transports.host.alltoall(_buffer(value, result), sent, received, 0)
        return result

    def _plan(self, operation, name=None, **options):
        plan = Plan(self.pg, Signature(operation, name), operation, ("the value",), **options)
        return plan.encoded, len(plan.encoded)


def _buffer(value, result):
    return Buffer(value.ctypes.data, result.ctypes.data, value.size, value.dtype.name)


def _check(code):
    if code:
        raise RuntimeError(core.library().rankwise_last_failure().decode())
