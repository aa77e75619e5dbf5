import pytest
from simulator import rig


@pytest.fixture
def simulate(tmp_path, monkeypatch):
    """Puts this process on a simulated machine, and returns the product's backend for it."""

    def enter(vendor, devices, **variables):
        env = rig.machine(tmp_path, vendor, devices) | variables
        monkeypatch.syspath_prepend(env.pop("PYTHONPATH"))
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        return rig.backend()

    return enter


@pytest.fixture
def tensorflow_version(tmp_path, monkeypatch):
    def install(version):
        rig.machines.add_distribution(tmp_path / version, "tensorflow", version)
        monkeypatch.syspath_prepend(tmp_path / version)

    install("2.15.0")
    return install
