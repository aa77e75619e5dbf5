"""Prints the simulated times of an allreduce on up to 4,096 ranks, beside those of MPI's own."""

import argparse

from scale.simulation import RABENSEIFNER, RECURSIVE_DOUBLING, Comparison, in_blocks, simulate
from tabulate import tabulate

LAYOUTS = ("8x8", "64x8", "65x8", "512x8", "64x1", "512x1")
# The first size rides with the handshake, and the second takes the route of large tensors.
CHECKED_BYTES = (4, 64 << 10)


def layout(text: str) -> list[int]:
    nodes, ranks_per_node = map(int, text.split("x"))
    return in_blocks(nodes, ranks_per_node)


def cell(comparison: Comparison) -> str:
    ours, theirs = (timing.seconds * 1e6 for timing in comparison)
    form = ".1f" if theirs < 1000 else ",.0f"
    return f"{ours:{form}} / {theirs:{form}} = **{comparison.ratio:.2f}**"


def row(node_of_rank: list[int], mebibytes: list[int]) -> list[str]:
    ranks, nodes = len(node_of_rank), len(set(node_of_rank))
    small = simulate(node_of_rank, RECURSIVE_DOUBLING, CHECKED_BYTES)
    for size, comparison in small.items():
        if any(timing.right_sums != ranks * size // 4 for timing in comparison):
            raise SystemExit(f"A sum of {size} bytes on {ranks} ranks is wrong: {comparison}")
    large = simulate(node_of_rank, RABENSEIFNER, [size << 20 for size in mebibytes], hollow=True)
    return [f"{ranks:,} ranks on {nodes:,} nodes", cell(small[4]), *map(cell, large.values())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--layouts",
        nargs="+",
        type=layout,
        default=[layout(text) for text in LAYOUTS],
        metavar="NODESxRANKS",
        help=f"nodes, and ranks on each (default: {' '.join(LAYOUTS)})",
    )
    parser.add_argument("--mebibytes", nargs="+", type=int, default=[16, 64])
    arguments = parser.parse_args()
    headers = ["Simulated µs, Rankwise / MPI", "4 B, recursive doubling"]
    headers += [f"{size} MiB, Rabenseifner" for size in arguments.mebibytes]
    rows = [row(each, arguments.mebibytes) for each in arguments.layouts]
    print(tabulate(rows, headers, "pipe", colalign=["left"] + ["right"] * (len(headers) - 1)))


if __name__ == "__main__":
    main()
