import ctypes
import re

import pytest
from rankwise_plugins.cuda.nvml import Gpu
from rankwise_plugins.cuda.visibility import visible_gpus
from simulator import rig

from devices import Status

GPUS = [
    Gpu("GPU-aa11"),
    Gpu("GPU-aa22"),
    Gpu("GPU-bb33"),
    Gpu("GPU-cc44", instances=(Gpu("MIG-dd55", old_mig_name="MIG-GPU-cc44/1/0"),)),
]


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        (None, "aa11 aa22 bb33 cc44"),
        ("", ""),
        ("2,1", "bb33 aa22"),
        ("0,2,-1,1", "aa11 bb33"),
        ("1,9,0", "aa22"),
        ("NoDevFiles", ""),
        ("0,1,0", ""),
        ("1gpu2,2ampere", "aa22 bb33"),
        (" 1, 2", "aa22 bb33"),
        ("0,,1", "aa11"),
        ("GPU-bb33,GPU-aa1", "bb33 aa11"),
        ("GPU-b,GPU-aa,GPU-cc", "bb33"),
        ("GPU-b,GPU-ff", "bb33"),
        ("GPU-b,GPU-bb33", ""),
        ("0,GPU-bb33", "aa11"),
        ("GPU-bb33,0", "bb33"),
        ("MIG-dd55", "dd55"),
        ("MIG-GPU-cc44/1/0", "dd55"),
    ],
)
def test_the_mask(mask, expected):
    assert [gpu.bare_uuid for gpu in visible_gpus(GPUS, mask)] == expected.split()


@pytest.fixture
def probe(simulate, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def verdict(devices, **variables):
        backend = simulate("cuda", devices, **variables)
        # This process's library path is fixed, but a loaded library answers to its name.
        ctypes.CDLL(rig.build("libnvidia-ml.so.1", "nvml.cc", links=[rig.simulator()]))
        found = backend.probe(requested=False)
        assert rig.opened() == []
        return found

    return verdict


def uuids(verdict):
    return [device.uuid for device in verdict.devices]


def gpu(card):
    return f"GPU-{rig.uuid_of(card)}"


def test_a_device_is_described(probe):
    verdict = probe("A100,A100", CUDA_VISIBLE_DEVICES="1")
    [device] = verdict.devices
    assert (verdict.status, verdict.limited_by) == (Status.READY, "CUDA_VISIBLE_DEVICES=1")
    assert (device.kind, device.index, device.uuid, device.name) == ("cuda", 0, gpu(1), "A100")
    assert (device.pci_address, device.numa_node) == ("0000:1b:00.0", 1)


def test_prohibited_and_denied_gpus_are_skipped(probe):
    verdict = probe("A:d,A:p,A:x")
    assert [(device.index, device.uuid) for device in verdict.devices] == [(1, gpu(2))]
    assert "exclusive-process" in verdict.unshareable


def test_mig_instances_are_devices(probe):
    assert uuids(probe("A:m,A")) == [*(f"MIG-{rig.uuid_of(0, part)}" for part in (0, 1)), gpu(1)]


@pytest.mark.parametrize(("order", "card"), [("FASTEST_FIRST", 1), ("PCI_BUS_ID", 0)])
def test_indices_of_unlike_gpus_follow_cudas_order(probe, order, card):
    assert uuids(probe("T4,H100:f", CUDA_VISIBLE_DEVICES="0", CUDA_DEVICE_ORDER=order)) == [
        gpu(card)
    ]


@pytest.mark.parametrize(
    ("devices", "variables", "status", "text"),
    [
        ("A", {"CUDA_VISIBLE_DEVICES": ""}, Status.NO_HARDWARE, "hides every GPU"),
        ("A", {"CUDA_VISIBLE_DEVICES": "NoDevFiles"}, Status.NO_HARDWARE, "hides every GPU"),
        ("A", {"CUDA_VISIBLE_DEVICES": "4"}, Status.UNUSABLE, "CUDA_VISIBLE_DEVICES=4 names none"),
        ("A:p", {}, Status.UNUSABLE, "prohibited"),
        ("A", {"SIM_NVML_ERROR": "9"}, Status.NO_DRIVER, "Driver Not Loaded.*nvidia-smi"),
        ("A", {"TF_PLUGGABLE_DEVICE_LIBRARY_PATH": ""}, Status.PLUGIN_MISSING, "`cuda` extra"),
    ],
)
def test_verdicts(probe, devices, variables, status, text):
    verdict = probe(devices, **variables)
    assert verdict.status is status
    assert re.search(text, str(verdict))


def test_no_driver_and_no_card_is_no_hardware(probe, tmp_path):
    probe("A", SIM_NVML_ERROR="9")
    assert type(rig.backend())(tmp_path / "bare").probe(False).status is Status.NO_HARDWARE
