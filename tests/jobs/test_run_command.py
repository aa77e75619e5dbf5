import json
import sys

import pytest
from support.jobs import RANKWISE, run, run_python, run_script

pytestmark = pytest.mark.once


def test_arguments_arrive_untouched():
    arguments = ["a b", "$HOME", "'\"", "-n", "7", ":", "", "--help"]
    script = "import json, os, sys; os.write(1, (json.dumps(sys.argv[1:]) + '\\n').encode())"
    for passed in (arguments, [each for each in arguments if each != ":"]):
        lines = run_python(2, "-c", script, *passed).succeeded().splitlines()
        assert list(map(json.loads, lines)) == [passed] * 2


def test_the_exit_code_is_the_ranks():
    assert run_script(2, "raise SystemExit(5)").code == 5


@pytest.mark.parametrize(
    ("arguments", "env", "message"),
    [
        (["-n", "0", "true"], {}, "0 is not in the range"),
        (["-n", "2"], {}, "Missing argument"),
        (["-n", "2", "train.py"], {}, "put `python` in front"),
        (["-n", "2", sys.executable], {"RANKWISE_BACKEND": "cdua"}, "cdua is not valid"),
        (["-n", "2", sys.executable], {"MPI4PY_LIBMPI": "/nowhere"}, "pip install mpich"),
    ],
)
def test_bad_input(arguments, env, message):
    output = run([RANKWISE, "run", *arguments], env=env).failed()
    assert message in output
    assert "Traceback" not in output
