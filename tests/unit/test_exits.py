import sys

import pytest
from support.jobs import MPIEXEC, run


@pytest.mark.once
@pytest.mark.parametrize("call", ["exit(3)", "quit(code=3)"])
def test_the_built_in_ways_to_exit_end_the_job(call):
    script = (
        f"import time, devices\ntime.sleep(600) if devices.initialize(pin=False).rank else {call}"
    )
    outcome = run([MPIEXEC, "-n", 2, sys.executable, "-c", script], deadline=60)
    assert "called sys.exit(3), which ends the job" in outcome.output
    assert outcome.code == 3
