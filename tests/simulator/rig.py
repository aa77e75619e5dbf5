"""Builds the simulator, and sets up machines for jobs to run on."""

import ctypes
import os
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest
from support.compiling import shared_library
from support.jobs import REPOSITORY

from . import machines

HERE = Path(__file__).parent
TENSORFLOW = Path(find_spec("tensorflow").origin).parent
DEVICE_TYPES = {"cuda": "GPU", "gaudi": "HPU", "xpu": "XPU"}

needs_tensorflow_2_15 = pytest.mark.skipif(
    version("tensorflow-cpu") != "2.15.0",
    reason="Intel's TensorFlow plugins need 2.15.0: `make test-oldest` runs this",
)


def build(name, *sources, links=(), flags=()):
    flags = ["-O2", f"-I{REPOSITORY}/collectives/native", f"-Wl,-soname,{name}", *flags]
    for library in links:
        flags += [library, f"-Wl,-rpath,{library.parent}"]
    return shared_library(name, [HERE / each for each in sources], flags, HERE.glob("*.h"))


def simulator():
    return build("libsimulator.so", "device.cc", "network.cc")


def tensorflow_plugin():
    return build(
        "libsimulated_device.so",
        *("tensorflow_plugin.cc", "tensorflow_kernels.cc"),
        links=[simulator(), TENSORFLOW / "libtensorflow_framework.so.2"],
        flags=[f"-I{TENSORFLOW}/include", f"-DTENSORFLOW={version('tensorflow-cpu')}"],
    )


def machine(folder, vendor, devices="A,A,A,A", hide_stream=False):
    """The environment of a job on a machine with these devices, as `device.h` writes them."""
    site = machines.write(folder / "site")
    env = {
        "SIM_VENDOR": vendor,
        "SIM_FOLDER": str(folder),
        "SIM_DEVICES": devices,
        "SIM_DEVICE_TYPE": DEVICE_TYPES[vendor],
        "SIM_LIBRARY": str(simulator()),
        "PYTHONPATH": str(site),
    }
    cards = devices.split(",")
    if vendor == "cuda":
        cuda = build("libcuda.so.1", "cuda.cc", links=[simulator()])
        nvml = build("libnvidia-ml.so.1", "nvml.cc", links=[simulator()])
        nccl = build("libnccl.so.2", "nccl.cc", links=[simulator(), cuda])
        (machines.write(site / "nvidia/nccl/lib") / nccl.name).symlink_to(nccl)
        env["LD_LIBRARY_PATH"] = f"{cuda.parent}:{nvml.parent}"
        if hide_stream:
            env["LD_PRELOAD"] = str(build("libhidden_stream.so", "hidden_stream.cc"))
        for card in range(len(cards)):
            machines.add_nvidia_gpu(folder, card)
    elif vendor == "gaudi":
        bridge = build("libsynapse_helpers.so.2.15.0", "hccl.cc", links=[simulator()])
        (site / "habana_frameworks").symlink_to(HERE / "habana_frameworks")
        machines.add_distribution(site, "habana-tensorflow", "1.14.0.493")
        for card in range(len(cards)):
            machines.add_gaudi(folder, card, module=len(cards) - 1 - card)
        return env | {
            "SIM_BRIDGE_FOLDER": str(bridge.parent),
            "SIM_PLUGIN": str(tensorflow_plugin()),
        }
    else:
        loader = build("libze_loader.so.1", "level_zero.cc", links=[simulator()])
        env["LD_LIBRARY_PATH"] = str(loader.parent)
        machines.write(site / "tensorflow-plugins", **{"libitex_gpu.so": ""})
        for card, description in enumerate(cards):
            machines.add_intel_gpu(folder, card, integrated="i" in description.partition(":")[2])
    # TensorFlow also loads plugins from beside itself, but not from `site`.
    return env | {"TF_PLUGGABLE_DEVICE_LIBRARY_PATH": str(tensorflow_plugin())}


# The rest is for the ranks of such a job.


def backend():
    """The product's backend for this machine, reading the machine's own sysfs."""
    from devices import registry

    return type(registry.backends()[os.environ["SIM_VENDOR"]])(Path(os.environ["SIM_FOLDER"]))


def initialize(**arguments):
    import devices

    devices.register(backend())
    return devices.initialize(**arguments)


def _library():
    library = ctypes.CDLL(os.environ["SIM_LIBRARY"])
    library.sim_get.restype, library.sim_opened.restype = ctypes.c_int64, ctypes.c_char_p
    return library


def peek(name):
    return _library().sim_get(name.encode())


def count(name):
    """A counter, once the device has finished its work."""
    _library().sim_synchronize()
    return peek(name)


def set_value(name, number):
    _library().sim_set(name.encode(), ctypes.c_int64(number))


def opened():
    """The devices that this process has opened: `2` for a card, `2.1` for a tile or instance."""
    units = (bytes.fromhex(uuid[:4]) for uuid in _library().sim_opened().decode().split())
    return [f"{card - 0xA0}" + (f".{part - 1}" if part else "") for card, part in units]


def uuid_of(card, part=-1):
    return f"{0xA0 + card:02x}{part + 1:02x}0000-0000-0000-0000-000000000000"
