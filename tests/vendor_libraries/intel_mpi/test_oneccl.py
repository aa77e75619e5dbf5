"""Real oneCCL with CPU ranks, on the Intel MPI that the `oneccl` extra brings."""

import sys
from pathlib import Path

from support.jobs import TESTS, run_script, run_suite

ONECCL = {"RANKWISE_TRANSPORT": "oneccl", "LD_LIBRARY_PATH": ""}


def test_rankwise_run_finds_intels_mpiexec():
    script = """
        from rankwise.run.mpiexec import find_mpiexec

        print(*find_mpiexec())
    """
    output = run_script(None, script, env={"PATH": "/nowhere"}).succeeded()
    assert f"{Path(sys.prefix, 'bin/mpiexec.hydra')} Intel MPI" in output


def test_contract():
    suites = "contract", TESTS / "vendor_libraries/suite"
    output = run_suite(2, *suites, env=ONECCL, deadline=400).succeeded()
    assert "2 ranks on 1 node, collectives: oneccl 2021.17" in output
