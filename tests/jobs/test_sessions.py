"""TensorFlow 1 Sessions: their suite, their faults, and their devices."""

from support.jobs import run_suite


def test_two_ranks():
    assert "rankwise: warning" not in run_suite(2, "sessions", deadline=300).succeeded()
