"""The host collectives on ranks that pose as many nodes: their answers, messages and memory."""

import math
import sys

import pytest
from support.compiling import shared_library
from support.jobs import run
from support.nodes.launching import COUNTER, command, counts_in, layout
from support.ranks import MPICH, OPEN_MPI_WHEEL

pytestmark = pytest.mark.once

LARGE_BYTES, CHUNKS = 4 << 20, 4


def singles(*counts):
    return [layout(*[1] * count) for count in counts]


@pytest.mark.parametrize(
    "layouts",
    [
        pytest.param([*singles(5), [0, 1, 0, 2, 1]], id="few"),
        pytest.param(
            [*singles(2, 3, 4, 6, 7, 8, 9, 13), layout(3, 1, 2, 2, 1, 3, 1), layout(4, 4, 4)],
            marks=pytest.mark.exhaustive,
            id="many",
        ),
    ],
)
def test_answers(layouts):
    output = run(command(sys.executable, "answers", layouts), deadline=600).succeeded()
    assert output.count("Checked [") == len(layouts)


@pytest.mark.parametrize(
    ("mpi", "layouts"),
    [
        pytest.param(MPICH, [*singles(2, 8), layout(3, 1, 2, 1, 1)], id="quick"),
        *(
            pytest.param(
                mpi,
                [
                    *singles(12, 24, 48),
                    *(layout(*[3, 5] * (n // 8), *[4] * (n % 8 // 4)) for n in (12, 24, 48)),
                ],
                marks=pytest.mark.exhaustive,
                id=mpi.library,
            )
            for mpi in (MPICH, OPEN_MPI_WHEEL)
        ),
    ],
)
def test_messages_grow_with_the_logarithm_of_the_nodes(mpi, layouts):
    if not mpi.python.exists():
        pytest.skip(f"{mpi.python} is missing. Run `make cluster-tools`.")
    counter = shared_library("counting_mpi.so", [COUNTER], ["-ldl"])
    output = run(command(mpi.python, "counts", layouts, counter), deadline=900).succeeded()
    jobs = counts_in(output)
    assert [job["nodes"] for job in jobs] == layouts
    for job in jobs:
        for rank, counts in enumerate(job["ranks"]):
            check_counts(job["nodes"], rank, counts)


def check_counts(nodes, rank, counts):
    count, is_leader = len(set(nodes)), nodes.index(nodes[rank]) == rank
    # Where nodes are left over from two or three times a power of two, their hosts serve them too.
    is_regular = count >> (count.bit_length() - 2) << (count.bit_length() - 2) == count
    rounds = math.ceil(math.log2(count)) * (1 if is_regular else 2)
    for name in ("handshake", "small", "equal facts", "broadcast"):
        assert is_leader <= counts[name]["messages"] <= is_leader * rounds
        assert counts[name]["bytes"] <= 128 * counts[name]["messages"]
        assert counts[name]["collectives"] == (is_leader and name == "broadcast")
    assert counts["large"]["messages"] <= (1 + 2 * CHUNKS) * rounds
    assert counts["large"]["bytes"] < (2 if is_regular else 3) * LARGE_BYTES
    assert counts["large"]["collectives"] == 0
    assert counts["memory"]["small"] < 256 << 10
    assert counts["memory"]["large"] < 16 << 20
