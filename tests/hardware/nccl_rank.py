"""One rank of a check of NCCL on GPU memory. It needs no TensorFlow.

The argument says who holds the memory: `cupy`, or `driver` for the CUDA driver's own calls.
"""

import ctypes
import os
import sys
from ctypes import byref, c_size_t, c_void_p

import numpy as np
from rankwise_plugins.cuda import CudaBackend, driver
from rankwise_plugins.cuda.nccl import NcclTransport
from support.answers import OPS, assert_same, reduced, values_by_rank

from collectives import Buffer
from devices import Status
from devices.mpi import find_communicator
from devices.mpi_team import MpiTeam
from devices.settings import read_settings


class CupyMemory:
    """Inputs are computed on a stream that nothing but the transport waits for."""

    def __init__(self, ordinal):
        import cupy

        cupy.cuda.Device(ordinal).use()
        self._cupy, self._arrays = cupy, {}
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._stream.use()
        self.streams = (self._stream.ptr, 0)

    def put(self, values):
        array = self._cupy.asarray(values) + values.dtype.type(0)
        self._arrays[array.data.ptr] = array
        return array.data.ptr

    def get(self, address, like):
        return self._arrays[address].get()


class DriverMemory:
    streams = (0,)

    def __init__(self, ordinal):
        context = c_void_p()
        driver.call("cuDevicePrimaryCtxRetain", byref(context), driver.device_handle(ordinal))
        driver.call("cuCtxPushCurrent_v2", context)

    def put(self, values):
        address = c_void_p()
        driver.call("cuMemAlloc_v2", byref(address), c_size_t(max(1, values.nbytes)))
        driver.call("cuMemcpyHtoD_v2", address, values.tobytes(), c_size_t(values.nbytes))
        return address.value

    def get(self, address, like):
        raw = ctypes.create_string_buffer(like.nbytes)
        driver.call("cuMemcpyDtoH_v2", raw, c_void_p(address), c_size_t(like.nbytes))
        return np.frombuffer(raw, like.dtype)


settings = read_settings(os.environ)
team = MpiTeam.gather(find_communicator(None, settings), settings)
rank, size = team.rank, team.size
verdict = CudaBackend().probe(requested=True)
assert verdict.status is Status.READY, verdict
team.announce_devices(team.allgather(verdict.devices[rank]))
assert team.own.device.uuid.endswith(driver.uuids()[team.own.device.index])
memory = {"cupy": CupyMemory, "driver": DriverMemory}[sys.argv[1]](team.own.device.index)
nccl = NcclTransport(team)
nccl.connect()


def check(method, own, expected, *arguments):
    for stream in memory.streams:
        result = memory.put(np.zeros_like(expected))
        buffer = Buffer(memory.put(own), result, own.size, own.dtype.name)
        takes_list = method in ("allreduce", "broadcast")
        getattr(nccl, method)([buffer] if takes_list else buffer, *arguments, stream)
        assert_same(memory.get(result, expected), expected, roundings=2)


for counts in ([1000] * size, list(range(1000, 1000 + size))):
    own_run = slice(sum(counts[:rank]), sum(counts[: rank + 1]))
    for dtype in ("int8", "uint8", "int32", "int64", "float16", "float32", "float64"):
        values = values_by_rank(0, size, sum(counts), dtype)
        for op in (op for op in OPS if nccl.supports("allreduce", dtype, op)):
            check("allreduce", values[rank], reduced(values, op), op)
            check("reducescatter", values[rank], reduced(values, op)[own_run], counts, op)
    values = values_by_rank(1, size, sum(counts), "uint8")
    check("broadcast", values[rank], values[-1], size - 1)
    check("allgather", values[0][own_run], values[0], counts)
    received = np.concatenate([each[own_run] for each in values])
    check("alltoall", values[rank], received, counts, [counts[rank]] * size)

nccl.close()
print(f"{nccl.describe()} is right on {team.own.device}")
