"""Trains with libraries that reach into Horovod, on the real one and on the layer.

`make test-horovod-libraries` installs them into a folder beside the real Horovod, and starts this.
"""

import os

import pytest
from support.differential import differences, observations
from support.jobs import REPOSITORY

PYTHON = REPOSITORY / ".venv-bench/bin/python"
LIBRARIES = REPOSITORY / ".venv-horovod-libraries"


@pytest.mark.parametrize("script", ["recommenders", "merlin_models", "addons"])
def test_both(script, tmp_path):
    real, layer = (
        observations(script, tmp_path, PYTHON, {"PYTHONPATH": os.pathsep.join(map(str, paths))})
        for paths in ([LIBRARIES], [REPOSITORY / "compat", LIBRARIES])
    )
    failed = [each for by_rank in real.values() for each in by_rank if "error" in each]
    assert real
    assert not failed
    found = differences(real, layer)
    assert not found, "\n".join(found)
