"""Runs the training and XLA suites. `make test-oldest` does so on Keras 2."""

from importlib.metadata import version
from importlib.util import find_spec

import pytest
from support.jobs import TESTS, run_suite

# Tracing on Keras 3 is slow, and each rank repeats it.
RANKS = 3 if version("keras").startswith("2.") else 2


@pytest.mark.parametrize(
    "path", sorted((TESTS / "suites/training").glob("test_*.py")), ids=lambda path: path.stem
)
def test_training(path):
    run_suite(RANKS, path).succeeded()


def test_xla():
    run_suite(3, "xla").succeeded()


@pytest.mark.exhaustive
@pytest.mark.skipif(find_spec("tf_keras") is None, reason="only beside Keras 3")
def test_tf_keras():
    run_suite(2, "training", env={"TF_USE_LEGACY_KERAS": "1"}).succeeded()
