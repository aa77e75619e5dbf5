"""The contract, and training, on the simulated accelerator. No hardware is involved.

The simulated XPU needs the real oneCCL, so it is in tests/vendor_libraries.
"""

import pytest
from simulator import rig
from support.jobs import TESTS, run_python, run_suite

VENDORS = [
    "cuda",
    pytest.param("gaudi", marks=rig.needs_tensorflow_2_15),
]


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("vendor", VENDORS)
def test_contract_and_fit(vendor, ranks, tmp_path):
    env = rig.machine(tmp_path, vendor, "A:x,A:x,A:x,A:x")
    output = run_suite(ranks, "device", "contract", env=env).succeeded()
    assert "rankwise: warning" not in output
    assert ("growth does not apply" in output) == (vendor == "gaudi")


def test_cuda_when_tensorflow_keeps_its_stream(tmp_path):
    env = rig.machine(tmp_path, "cuda", hide_stream=True)
    run_suite(
        2, "device", "contract/test_allreduce.py", "contract/test_other_operations.py", env=env
    ).succeeded()


def test_the_check_for_real_gpus_works_on_the_simulator(tmp_path):
    script = TESTS / "hardware" / "nccl_rank.py"
    output = run_python(3, script, "driver", env=rig.machine(tmp_path, "cuda")).succeeded()
    assert output.count("is right on") == 3
