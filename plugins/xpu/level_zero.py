"""A script that prints Level Zero's GPUs as JSON. The driver applies `ZE_AFFINITY_MASK` itself."""

import ctypes
import json
import struct
from ctypes import byref, c_uint32, c_void_p
from typing import Any
from uuid import UUID

_GPUS_ONLY = 1
_GPU_TYPE = 1
_INTEGRATED_FLAG = 1
# The type tag and size of ze_device_properties_t, and of ze_pci_ext_properties_t.
_DEVICE_PROPERTIES = 3, 368
_PCI_PROPERTIES = 0x10008, 48


def list_gpus() -> list[dict[str, Any]]:
    loader = ctypes.CDLL("libze_loader.so.1")

    def call(name: str, *arguments: object) -> None:
        if result := loader[name](*arguments):
            raise OSError(f"{name} failed with {result & 0xFFFFFFFF:#x}")

    def handles(name: str, *parent: c_void_p) -> list[c_void_p]:
        count = c_uint32()
        call(name, *parent, byref(count), None)
        found = (c_void_p * count.value)()
        call(name, *parent, byref(count), found)
        return [c_void_p(handle) for handle in found[: count.value]]

    def query(name: str, device: c_void_p, tag: int, size: int) -> bytes:
        properties = ctypes.create_string_buffer(struct.pack("I", tag), size)
        call(name, device, properties)
        return properties.raw

    def describe(device: c_void_p) -> dict[str, Any]:
        properties = query("zeDeviceGetProperties", device, *_DEVICE_PROPERTIES)
        kind, _, _, flags = struct.unpack_from("4I", properties, 16)
        try:
            pci = query("zeDevicePciGetPropertiesExt", device, *_PCI_PROPERTIES)
            address = "{:04x}:{:02x}:{:02x}.{:x}".format(*struct.unpack_from("4I", pci, 16))
        except (OSError, AttributeError):  # an optional extension
            address = None
        return {
            "is_gpu": kind == _GPU_TYPE,
            "is_integrated": bool(flags & _INTEGRATED_FLAG),
            "uuid": str(UUID(bytes=properties[96:112])),
            "name": properties[112:].partition(b"\0")[0].decode(errors="replace"),
            "pci_address": address,
            "tiles": list(map(describe, handles("zeDeviceGetSubDevices", device))),
        }

    call("zeInit", _GPUS_ONLY)
    devices = [each for driver in handles("zeDriverGet") for each in handles("zeDeviceGet", driver)]
    return [gpu for gpu in map(describe, devices) if gpu["is_gpu"]]


if __name__ == "__main__":
    print(json.dumps(list_gpus()))
