"""A whole Rankwise plugin: a backend whose devices are CPU cores, and a transport in Python.

pip install ./examples/plugin
RANKWISE_BACKEND=core rankwise run -n 2 python examples/mnist.py
"""

import ctypes
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from collectives import Buffer, Transport
from devices import Backend, Device, Seat, Status, Verdict


class CoreBackend(Backend):
    name = "core"
    transports = ("pickle",)

    def probe(self, requested: bool) -> Verdict:
        if not requested:
            return Verdict(Status.NO_HARDWARE, "It is used only when asked for by name.")
        cores = sorted(os.sched_getaffinity(0))
        devices = (Device(self.name, core, tf_name="/device:CPU:0") for core in cores)
        return Verdict(Status.READY, devices=tuple(devices))

    def pin(self, seat: Seat) -> Device:
        os.sched_setaffinity(0, {seat.device.index})  # TensorFlow's threads will inherit this
        return seat.device


class PickleTransport(Transport):
    """Every rank gathers everything and keeps what it needs. Simple, and slow."""

    name = "pickle"

    def connect(self) -> None:
        """`team` is connected already."""

    def supports(self, operation: str, dtype: str, op: str | None) -> bool:
        # Rankwise builds means, scales and half precision on this sum, and sends the rest by MPI.
        return op is None or (op == "sum" and dtype in ("float32", "int64", "uint8"))

    def allreduce(self, buffers: Sequence[Buffer], op: str, stream: int) -> None:
        for buffer in buffers:
            _store(buffer, sum(self._everyones(buffer)))

    def reducescatter(self, buffer: Buffer, counts: Sequence[int], op: str, stream: int) -> None:
        _store(buffer, self._own_run(sum(self._everyones(buffer)), counts))

    def broadcast(self, buffers: Sequence[Buffer], root: int, stream: int) -> None:
        for buffer in buffers:
            _store(buffer, self._everyones(buffer)[root])

    def allgather(self, buffer: Buffer, counts: Sequence[int], stream: int) -> None:
        _store(buffer, np.concatenate(self._everyones(buffer)))

    def alltoall(
        self, buffer: Buffer, send_counts: Sequence[int], recv_counts: Sequence[int], stream: int
    ) -> None:
        runs = map(self._own_run, self._everyones(buffer), self.team.allgather(send_counts))
        _store(buffer, np.concatenate(list(runs)))

    def close(self) -> None:
        """It holds nothing."""

    def _everyones(self, buffer: Buffer) -> list[Any]:
        size = buffer.count * np.dtype(buffer.dtype).itemsize
        return self.team.allgather(np.frombuffer(ctypes.string_at(buffer.send, size), buffer.dtype))

    def _own_run(self, values: Any, counts: Sequence[int]) -> Any:
        return np.split(values, np.cumsum(counts))[self.team.rank]


def _store(buffer: Buffer, values: Any) -> None:
    ctypes.memmove(buffer.recv, values.tobytes(), values.nbytes)
