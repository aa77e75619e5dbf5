"""Runs the training and XLA suites. `make test-oldest` does so on Keras 2."""

from importlib.util import find_spec

import pytest
from support.jobs import run_suite


def test_three_ranks():
    run_suite(3, "training", "xla", deadline=1500).succeeded()


@pytest.mark.skipif(find_spec("tf_keras") is None, reason="only beside Keras 3")
def test_tf_keras():
    run_suite(2, "training", env={"TF_USE_LEGACY_KERAS": "1"}).succeeded()
