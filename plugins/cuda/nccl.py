"""NCCL, on tensors that stay on the GPU."""

import ctypes
import time
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p
from functools import cache
from typing import Any

from devices import ConfigurationError

from ..ccl import CclTransport, Dialect
from ..installed import find_file
from . import driver

OLDEST_VERSION = 21400  # the first with non-blocking communicators, which can be aborted
IN_PROGRESS = 7
CONFIG_MAGIC = 0xCAFEBEEF
_NON_BLOCKING_STREAM = 1
_FINALIZE_SECONDS = 10

# In the order of `NcclCalls::Runtime`.
_DRIVER_FUNCTIONS = (
    "cuCtxPushCurrent_v2",
    "cuCtxPopCurrent_v2",
    "cuCtxSynchronize",
    "cuEventCreate",
    "cuEventDestroy_v2",
    "cuEventRecord",
    "cuEventQuery",
    "cuStreamWaitEvent",
    "cuGetErrorName",
    "cuMemcpyDtoHAsync_v2",
    "cuMemcpyHtoDAsync_v2",
)


class Config(ctypes.Structure):
    """`ncclConfig_t` as of 2.14. Later releases copy only `size` bytes over their defaults."""

    _fields_ = (("size", c_size_t), ("magic", c_uint), ("version", c_uint), ("blocking", c_int))


@cache
def load_nccl() -> ctypes.CDLL:
    """The wheel's if there is one, as TensorFlow itself prefers, and else the system's."""
    try:
        return ctypes.CDLL(str(find_file("nvidia/nccl/lib/libnccl.so.2") or "libnccl.so.2"))
    except OSError as error:
        raise ConfigurationError(
            f"{error}. Install Rankwise's `cuda` extra, or put NCCL on LD_LIBRARY_PATH."
        ) from None


class NcclTransport(CclTransport):
    name = "nccl"
    on_device = True
    copies = True
    xla_platform = "CUDA"
    dialect = Dialect(
        prefix="nccl",
        id_bytes=128,
        dtypes={
            "int8": 0,
            "uint8": 1,
            "int32": 2,
            "int64": 4,
            "float16": 6,
            "float32": 7,
            "float64": 8,
            "bfloat16": 9,
        },
        ops={"sum": 0, "product": 1, "max": 2, "min": 3, "mean": 4},
    )

    def load(self) -> ctypes.CDLL:
        device = self.own_device("cuda")
        if str(device.uuid).startswith("MIG-"):
            raise ConfigurationError("NCCL does not support MIG instances. Use whole GPUs.")
        library = load_nccl()
        version = c_int()
        library.ncclGetVersion(byref(version))
        self.version = version.value
        if self.version < OLDEST_VERSION:
            raise ConfigurationError(f"Its version code is {self.version}. Install 2.14 or newer.")
        self._context, self._stream = _context_and_stream(device.index)
        return library

    def describe(self) -> str:
        return f"nccl {self.version // 10000}.{self.version // 100 % 100}.{self.version % 100}"

    def join(self, unique_id: Any) -> None:
        config = Config(ctypes.sizeof(Config), CONFIG_MAGIC, OLDEST_VERSION, blocking=0)
        arguments = byref(self.comm), self.team.size, unique_id, self.team.rank, byref(config)
        with _current(self._context):
            state = self.function("CommInitRankConfig")(*arguments)
            while state in (0, IN_PROGRESS) and (state := self._state()) == IN_PROGRESS:
                if self.is_abandoned.wait(0.005):
                    break
            try:
                self.check("CommInitRankConfig", state)
            except ConfigurationError as error:
                self.function("CommAbort")(self.comm)
                raise ConfigurationError(f"{error} NCCL_DEBUG=WARN shows more.") from None

    def runtime(self) -> list[Any]:
        functions = (driver.library()[name] for name in _DRIVER_FUNCTIONS)
        return [self._context, self._stream, *functions]

    def leave(self) -> None:
        with _current(self._context):
            state = self.function("CommFinalize")(self.comm)
            deadline = time.monotonic() + _FINALIZE_SECONDS
            while state == IN_PROGRESS and time.monotonic() < deadline:
                time.sleep(0.001)
                state = self._state()
            self.function("CommAbort" if state else "CommDestroy")(self.comm)

    def _state(self) -> int:
        state = c_int()
        return int(self.function("CommGetAsyncError")(self.comm, byref(state)) or state.value)


@cache
def _context_and_stream(ordinal: int) -> tuple[c_void_p, c_void_p]:
    """The context that TensorFlow uses too, and one stream for the life of the process.

    All groups share the stream, because NCCL can deadlock if two communicators run at once.
    """
    context, stream = c_void_p(), c_void_p()
    driver.call("cuDevicePrimaryCtxRetain", byref(context), driver.device_handle(ordinal))
    with _current(context):
        driver.call("cuStreamCreate", byref(stream), _NON_BLOCKING_STREAM)
    return context, stream


@contextmanager
def _current(context: c_void_p) -> Iterator[None]:
    driver.call("cuCtxPushCurrent_v2", context)
    try:
        yield
    finally:
        driver.call("cuCtxPopCurrent_v2", byref(c_void_p()))
