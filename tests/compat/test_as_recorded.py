"""The layer gives the values, dtypes, gradients and errors that the real Horovod gave."""

import pytest
from support.differential import SCRIPT_NAMES, differences, observations, recorded

MARKS = {
    "eager": [],
    "adasum-2": [pytest.mark.slow, pytest.mark.once],
    "adasum-4": [pytest.mark.exhaustive],
}


@pytest.mark.parametrize(
    "script", [pytest.param(name, marks=MARKS.get(name, pytest.mark.slow)) for name in SCRIPT_NAMES]
)
def test_the_layer(script, tmp_path):
    found = differences(recorded(script), observations(script, tmp_path))
    assert not found, "\n".join(found)


def test_the_comparison_notices_each_kind_of_difference():
    def tensor(kind, value):
        return {"case": [{"tensor": kind, "values": [value]}]}

    expected = tensor("float32[1]", 1.0)
    assert not differences(expected, tensor("float32[1]", 1.000001))
    for other in (
        tensor("float32[1]", 1.001),
        tensor("float64[1]", 1.0),
        tensor("float32[]", 1.0),
        {"case": [{"error": "ValueError"}]},
        {"case": expected["case"] * 2},
        {},
    ):
        assert differences(expected, other)
