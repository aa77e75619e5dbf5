"""HCCL, on tensors that stay on the card."""

import ctypes
import threading
from collections import Counter
from collections.abc import Sequence
from ctypes import byref, c_void_p
from pathlib import Path
from typing import Any

from collectives.ccl import ApiTable, CclTransport
from devices import Team
from devices.tensorflow_devices import import_tensorflow

_DEVICE = 0  # a process has one card
_DEVICE_TO_DEVICE = 3

# In the order of `HcclCalls::Runtime`.
_RUNTIME_FUNCTIONS = (
    "hcclxSetDevice",
    "hcclxPrepareStream",
    "hcclxLockDeviceAddress",
    "hcclxUnlockDeviceAddress",
    "hcclxSubmitEvents",
    "hcclxMemcpySync",
    "hcclxMalloc",
    "hcclxFree",
    "hcclxStreamSynchronize",
    "synMemCopyAsyncMultiple",
    "synEventCreate",
    "synEventRecord",
    "synStreamWaitEvent",
    "synEventDestroy",
)


class _Card:
    """The opened device and its two streams, which all communicators of the process share."""

    def __init__(self) -> None:
        self.collective_stream, self.copy_stream = c_void_p(), c_void_p()
        self._users = 0
        self._lock = threading.Lock()

    def join(self, hccl: CclTransport) -> None:
        """Opens the device for its first user, and makes it current on this thread."""
        with self._lock:
            if not self._users:
                hccl.call("xOpenDevice", _DEVICE)
            self._users += 1
        hccl.call("xSetDevice", _DEVICE)

    def acquire_streams(self, hccl: CclTransport) -> None:
        with self._lock:
            hccl.call("xSetDevice", _DEVICE)
            if not self.collective_stream:
                hccl.call("xAcquireCollectiveStream", _DEVICE, byref(self.collective_stream))
            if not self.copy_stream:
                stream = byref(self.copy_stream)
                hccl.call("xAcquireCopyStream", _DEVICE, stream, _DEVICE_TO_DEVICE)

    def leave(self, hccl: CclTransport) -> None:
        """Destroys the user's communicator. The last user keeps to Habana's order of shutdown."""
        with self._lock:
            self._users -= 1
            if not self._users and self.collective_stream:
                hccl.call("xReleaseCollectiveStream", self.collective_stream)
                self.collective_stream = c_void_p()
            if hccl.comm:
                hccl.call("CommDestroy", hccl.comm)
            if not self._users:
                if self.copy_stream:
                    hccl.call("xReleaseCopyStream", self.copy_stream)
                    self.copy_stream = c_void_p()
                hccl.call("xCloseDevice", _DEVICE)


_card = _Card()


class HcclTransport(CclTransport):
    name = "hccl"
    evidence = "run against a simulator", "Never on a card, or with the real library."
    on_device = True
    copies = True
    calls_library = Path(__file__).with_name("libcalls.so")
    api = ApiTable(
        prefix="hccl",
        id_bytes=1032,
        # Habana's own collectives for TensorFlow take only these. The bridge may move an op with
        # any other to the CPU.
        dtypes={"float32": 7, "bfloat16": 9},
        ops={"sum": 0, "min": 2, "max": 3},  # NCCL has min and max the other way round
        move_dtype="bfloat16",
        unused=("CommGetAsyncError", "GetLastError"),  # The first always reports success.
        pack_bytes=128 << 20,  # A group would run its collectives one by one.
        group_calls=1024,
    )

    @staticmethod
    def obstacle_between_nodes(team: Team) -> str | None:
        sizes = sorted(set(Counter(member.node for member in team.members).values()))
        if len(sizes) == 1:
            return None
        return (
            f"HCCL needs equally many ranks on each server, and these have {sizes[0]} to "
            f"{sizes[-1]}."
        )

    def load(self) -> ctypes.CDLL:
        """Loads the bridge's own HCCL, since the stand-alone one would acquire the card again."""
        device = self.own_device("gaudi")
        from habana_frameworks.tensorflow import sysconfig

        tf = import_tensorflow()
        with tf.device(device.tf_name):  # makes the bridge acquire the card
            tf.identity(tf.constant(0.0))
        library = ctypes.CDLL(str(Path(sysconfig.get_lib_dir(), "libsynapse_helpers.so.2.15.0")))
        self._bridge_functions = [library[name] for name in _RUNTIME_FUNCTIONS]
        return library

    def library_ranks(self) -> Sequence[int]:
        """HCCL finds a rank's server by dividing its number, so each server's must be a block."""
        members = list(self.team.members)
        in_blocks = sorted(range(len(members)), key=lambda place: members[place].node)
        return sorted(range(len(members)), key=in_blocks.__getitem__)

    def init_comm(self, unique_id: Any) -> None:
        _card.join(self)
        try:
            super().init_comm(unique_id)
        except Exception:
            self.comm = c_void_p()
            _card.leave(self)
            raise

    def runtime(self) -> list[Any]:
        _card.acquire_streams(self)
        return [_DEVICE, _card.collective_stream, _card.copy_stream, *self._bridge_functions]

    def destroy_comm(self) -> None:
        _card.leave(self)
