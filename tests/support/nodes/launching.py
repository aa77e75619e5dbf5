"""Starts those programs. Benchmarks use this too, so it imports neither pytest nor MPI."""

import json
import re
from pathlib import Path

TESTS = Path(__file__).resolve().parents[2]
COUNTER = TESTS / "native" / "counting_mpi.cc"


def layout(*ranks_per_node):
    return [node for node, ranks in enumerate(ranks_per_node) for _ in range(ranks)]


def command(python, program, layouts, counter=None):
    """The argv of a job with as many ranks as the largest layout has."""
    launcher = [python, "-m", "rankwise", "run", "--no-bind", "-n", max(map(len, layouts))]
    # Open MPI's blocking calls would spin on the cores that their peers need.
    variables = [f"PYTHONPATH={TESTS}", "OMPI_MCA_mpi_yield_when_idle=1"]
    variables += [f"LD_PRELOAD={counter}"] if counter else []
    rank = [python, "-m", "mpi4py", "-m", f"support.nodes.{program}", json.dumps(layouts)]
    return list(map(str, [*launcher, "env", *variables, *rank]))


def counts_in(output):
    return list(map(json.loads, re.findall(r"COUNTS (\{.*\})", output)))
