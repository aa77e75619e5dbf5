"""The core on a simulated cluster. Simulated times are the same in every run, on any machine."""

import pytest
from scale.simulation import (
    BYTES_PER_SECOND,
    LATENCY,
    NODE_LATENCY,
    RABENSEIFNER,
    RECURSIVE_DOUBLING,
    SEND_OVERHEAD,
    in_blocks,
    simulate,
)

pytestmark = pytest.mark.once

# These ride with the handshake, are hierarchical, and end inside a slice.
SIZES = (4, 4000, 16 << 10, 100_004)


@pytest.mark.parametrize(
    ("node_of_rank", "sizes"),
    [
        pytest.param(in_blocks(47, 1), SIZES, id="47 nodes of 1"),
        pytest.param(in_blocks(13, 8), SIZES, id="13 nodes of 8"),
        pytest.param([rank % 11 for rank in range(40)], SIZES, id="unequal nodes, round robin"),
        pytest.param(in_blocks(7, 2), [(5 << 20) + 4], id="more chunks than are under way"),
        pytest.param(in_blocks(251, 8)[:-5], [4, 16 << 10], id="2,003 ranks"),
    ],
)
def test_every_rank_gets_every_sum(node_of_rank, sizes):
    for size, comparison in simulate(node_of_rank, RECURSIVE_DOUBLING, sizes).items():
        assert comparison.rankwise.right_sums == len(node_of_rank) * size // 4, size


def test_a_hollow_job_takes_as_long_as_a_real_one_but_gets_no_sum():
    size = 3 << 20
    real, hollow = (
        simulate(in_blocks(5, 2), RABENSEIFNER, [size], hollow)[size] for hollow in (False, True)
    )
    assert [timing.seconds for timing in hollow] == [timing.seconds for timing in real]
    assert [timing.right_sums for timing in real] == [10 * size // 4] * 2
    assert [timing.right_sums for timing in hollow] == [0, 0]


@pytest.mark.parametrize(("node_rounds", "network_rounds"), [(0, 6), (3, 3)])
def test_64_ranks_keep_up_with_mpi_whose_times_are_the_textbooks(node_rounds, network_rounds):
    nodes, size = 2**network_rounds, 16 << 20
    node_of_rank = in_blocks(nodes, 2**node_rounds)
    rounds = node_rounds * (NODE_LATENCY + SEND_OVERHEAD)
    rounds += network_rounds * (LATENCY + SEND_OVERHEAD)
    wire = 2 * (nodes - 1) / nodes * size / BYTES_PER_SECOND

    small = simulate(node_of_rank, RECURSIVE_DOUBLING, [4])[4]
    assert small.mpi.seconds == pytest.approx(rounds, rel=0.01)
    assert network_rounds * LATENCY < small.rankwise.seconds < 2 * small.mpi.seconds

    large = simulate(node_of_rank, RABENSEIFNER, [size], hollow=True)[size]
    assert large.mpi.seconds == pytest.approx(2 * rounds + wire, rel=0.001)
    assert wire < large.rankwise.seconds < 1.2 * large.mpi.seconds
