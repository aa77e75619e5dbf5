"""The interface behind which a communication library moves bytes. It knows no TensorFlow."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Sequence
from ctypes import POINTER, c_int32, c_size_t, c_void_p
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple

from devices import Team
from devices.errors import describe_exception

# The numbers and layouts of include/rankwise_transport.h.
DTYPES = {
    "int8": 6,
    "uint8": 4,
    "int32": 3,
    "int64": 9,
    "float16": 19,
    "bfloat16": 14,
    "float32": 1,
    "float64": 2,
}
DTYPE_NAMES = {number: name for name, number in DTYPES.items()}
REDUCE_OPS = ("sum", "mean", "min", "max", "product")
METHODS = ("allreduce", "reducescatter", "broadcast", "allgather", "alltoall")
COPIES = ("to_host", "from_host")
ERROR_BYTES = 1024


class _CBuffer(ctypes.Structure):
    _fields_ = (("send", c_void_p), ("recv", c_void_p), ("count", c_size_t), ("dtype", c_int32))


class _CTransfer(ctypes.Structure):
    _fields_ = (
        ("buffers", POINTER(_CBuffer)),
        ("buffer_count", c_size_t),
        ("send_counts", POINTER(c_size_t)),
        ("recv_counts", POINTER(c_size_t)),
        ("op", c_int32),
        ("root", c_int32),
        ("stream", c_void_p),
        ("pending", c_void_p),
    )


_CMethod = ctypes.CFUNCTYPE(ctypes.c_int, c_void_p, POINTER(_CTransfer), c_void_p)


class Table(ctypes.Structure):
    """A `rankwise::TransportTable`: the operations as C function pointers."""

    _fields_ = (
        ("self", c_void_p),
        *((name, _CMethod) for name in (*METHODS, *COPIES)),
        ("wait", c_void_p),
    )


def call_native(function: Any, *arguments: object) -> None:
    """Calls a C function that returns non-zero on failure and takes an error buffer last."""
    error = ctypes.create_string_buffer(ERROR_BYTES)
    if function(*arguments, error):
        raise RuntimeError(error.value.decode(errors="replace"))


def address_of_function(function: Any) -> int:
    return ctypes.cast(function, c_void_p).value or 0


class Buffer(NamedTuple):
    """One tensor's memory. Operations that only move data see it as `uint8`."""

    send: int
    recv: int
    count: int  # type: ignore[assignment]
    """Elements at `send`. It may be 0, and the addresses then mean nothing."""
    dtype: str


class Transport(ABC):
    """One library's collectives for one team.

    The constructor does what each rank can do alone, such as loading the library, and `connect`
    does the rest. If either raises on any rank, all ranks close the transport.

    Before an operation is called, the ranks have agreed on its arguments. It returns when the
    result is complete. `stream` is the vendor's stream on which the inputs are being produced, or
    0 if that is not known; host transports ignore it. Ranks are counted within the team.
    """

    name: ClassVar[str]
    on_device: ClassVar[bool] = False
    """Whether addresses are in the memory of `team.own.device`, and not the host's."""
    copies: ClassVar[bool] = False
    """Whether it has `to_host` and `from_host`, which the hierarchy needs on a device."""
    xla_platform: ClassVar[str | None] = None
    """XLA's name for that device, if compiled code may call the transport with its stream."""

    def __init__(self, team: Team) -> None:
        self.team = team

    @abstractmethod
    def connect(self) -> None:
        """Runs on all ranks at once. `team.together` shares a step's results and failures."""

    @abstractmethod
    def supports(self, operation: str, dtype: str, op: str | None) -> bool:
        """The same answer on every rank. What is not supported is emulated, or goes through MPI.

        A `mean` must not overflow where its true value fits, and truncates integers toward zero.
        """

    @abstractmethod
    def allreduce(self, buffers: Sequence[Buffer], op: str, stream: int) -> None: ...

    @abstractmethod
    def reducescatter(self, buffer: Buffer, counts: Sequence[int], op: str, stream: int) -> None:
        """Rank r receives the reduction of the r-th run of `counts[r]` elements."""

    @abstractmethod
    def broadcast(self, buffers: Sequence[Buffer], root: int, stream: int) -> None:
        """Fills `recv` on every rank, the root too."""

    @abstractmethod
    def allgather(self, buffer: Buffer, counts: Sequence[int], stream: int) -> None:
        """`send` may be this rank's own place in `recv`."""

    @abstractmethod
    def alltoall(
        self, buffer: Buffer, send_counts: Sequence[int], recv_counts: Sequence[int], stream: int
    ) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Frees everything without waiting for peers, also if `connect` failed or never ran."""

    def to_host(self, buffers: Sequence[Buffer]) -> None:
        """Copies results of this transport from `send`, on the device, to `recv`."""
        raise NotImplementedError

    def from_host(self, buffers: Sequence[Buffer]) -> None:
        """Copies from `send` to `recv`, on the device."""
        raise NotImplementedError

    def describe(self) -> str:
        """A few words for the placement table and `collectives.route`."""
        return self.name

    @cached_property
    def table(self) -> Table:
        """What the core calls. This one calls back into the methods above, taking the GIL."""
        methods = (_CMethod(partial(self._serve, name)) for name in (*METHODS, *COPIES))
        return Table(None, *methods)

    def _dispatch(self, method: str, transfer: _CTransfer) -> None:
        buffers = [
            Buffer(each.send or 0, each.recv or 0, each.count, DTYPE_NAMES[each.dtype])
            for each in (transfer.buffers[: transfer.buffer_count] if transfer.buffers else ())
        ]
        op, stream, ranks = REDUCE_OPS[transfer.op], transfer.stream or 0, self.team.size
        if method in COPIES:
            getattr(self, method)(buffers)
        elif method in ("allreduce", "broadcast"):
            getattr(self, method)(buffers, op if method == "allreduce" else transfer.root, stream)
        else:
            tables = [each for each in (transfer.send_counts, transfer.recv_counts) if each]
            for row, buffer in enumerate(buffers):
                counts = [table[row * ranks : (row + 1) * ranks] for table in tables]
                getattr(self, method)(buffer, *counts, *[op] * (method == "reducescatter"), stream)

    def _serve(self, method: str, _: int, pointer: Any, error: int) -> int:
        try:
            self._dispatch(method, pointer.contents)
        except BaseException as failure:  # ctypes would print it and report success
            text = describe_exception(failure).encode()[: ERROR_BYTES - 1] + b"\0"
            ctypes.memmove(error, text, len(text))
            return 1
        return 0


class NativeTransport(Transport):
    """A transport written in C++. Its `connect` sets `table`, and these methods call through it."""

    def allreduce(self, buffers: Sequence[Buffer], op: str, stream: int) -> None:
        self._call("allreduce", buffers, stream, op=REDUCE_OPS.index(op))

    def reducescatter(self, buffer: Buffer, counts: Sequence[int], op: str, stream: int) -> None:
        self._call(
            "reducescatter", [buffer], stream, send_counts=_array(counts), op=REDUCE_OPS.index(op)
        )

    def broadcast(self, buffers: Sequence[Buffer], root: int, stream: int) -> None:
        self._call("broadcast", buffers, stream, root=root)

    def allgather(self, buffer: Buffer, counts: Sequence[int], stream: int) -> None:
        self._call("allgather", [buffer], stream, recv_counts=_array(counts))

    def alltoall(
        self, buffer: Buffer, send_counts: Sequence[int], recv_counts: Sequence[int], stream: int
    ) -> None:
        counts = {"send_counts": _array(send_counts), "recv_counts": _array(recv_counts)}
        self._call("alltoall", [buffer], stream, **counts)

    def to_host(self, buffers: Sequence[Buffer]) -> None:
        self._call("to_host", buffers, 0)

    def from_host(self, buffers: Sequence[Buffer]) -> None:
        self._call("from_host", buffers, 0)

    def _call(self, method: str, buffers: Sequence[Buffer], stream: int, **fields: object) -> None:
        structs = [_CBuffer(*each[:3], DTYPES[each.dtype]) for each in buffers]
        array = (_CBuffer * len(structs))(*structs)
        transfer = _CTransfer(array, len(buffers), stream=stream, **fields)
        call_native(getattr(self.table, method), self.table.self, transfer)


def _array(counts: Sequence[int]) -> "ctypes.Array[c_size_t]":
    return (c_size_t * len(counts))(*counts)
