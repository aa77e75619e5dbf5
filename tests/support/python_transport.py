"""A transport written wholly in Python, as a third party's could be. It lacks things on purpose."""

import ctypes

import numpy as np

from collectives import Transport
from support.answers import numpy_dtype

UFUNCS = {"sum": np.add, "min": np.minimum, "max": np.maximum}


def view(address, count, dtype):
    size = count * numpy_dtype(dtype).itemsize
    memory = (ctypes.c_char * size).from_address(address) if size else bytearray()
    return np.frombuffer(memory, numpy_dtype(dtype))


class PythonTransport(Transport):
    name = "python"

    def connect(self):
        pass

    def supports(self, operation, dtype, op):
        return dtype not in ("int8", "float64") and op in (None, *UFUNCS)

    def allreduce(self, buffers, op, stream):
        for buffer in buffers:
            self._fill(buffer, UFUNCS[op].reduce(self._everyones(buffer)))

    def reducescatter(self, buffer, counts, op, stream):
        self._fill(buffer, self._own_run(UFUNCS[op].reduce(self._everyones(buffer)), counts))

    def broadcast(self, buffers, root, stream):
        for buffer in buffers:
            self._fill(buffer, self._everyones(buffer)[root])

    def allgather(self, buffer, counts, stream):
        self._fill(buffer, np.concatenate(self._everyones(buffer)))

    def alltoall(self, buffer, send_counts, recv_counts, stream):
        runs = map(self._own_run, self._everyones(buffer), self.team.allgather(send_counts))
        self._fill(buffer, np.concatenate(list(runs)))

    def close(self):
        pass

    def _everyones(self, buffer):
        return self.team.allgather(view(buffer.send, buffer.count, buffer.dtype))

    def _own_run(self, values, counts):
        return np.split(values, np.cumsum(counts))[self.team.rank]

    def _fill(self, buffer, values):
        view(buffer.recv, len(values), buffer.dtype)[:] = values
