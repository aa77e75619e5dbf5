"""Runs the same scripts on the real Horovod and on the layer. `make test-horovod` starts it.

The interpreter has the real one installed, so PYTHONPATH alone decides which is imported.
"""

import os

import pytest
from support.differential import SCRIPT_NAMES, differences, observations, record, recorded
from support.jobs import REPOSITORY, run

PYTHON = REPOSITORY / ".venv-bench/bin/python"
LAYER = {"PYTHONPATH": str(REPOSITORY / "compat")}


def test_each_side_imports_its_own_horovod():
    command = [PYTHON, "-c", "import horovod; print(horovod.__version__, horovod.__file__)"]
    assert f"0.28.1 {PYTHON.parents[1]}" in run(command).succeeded()
    output = run(command, env=LAYER).succeeded()
    assert f"0.28.1 {REPOSITORY}/compat" in output
    assert "Horovod 0.28.1 is installed in" in output


@pytest.mark.parametrize("script", SCRIPT_NAMES)
def test_both(script, tmp_path):
    real = observations(script, tmp_path, PYTHON, {"HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": "120"})
    if os.environ.get("RECORD"):
        record(script, real)
    found = differences(real, observations(script, tmp_path, PYTHON, LAYER))
    assert not found, "\n".join(found)
    assert not differences(recorded(script), real), "Renew it with `make test-horovod RECORD=1`."
