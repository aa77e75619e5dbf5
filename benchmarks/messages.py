"""The most messages that a rank sends in a call, on MPICH and Open MPI, as the nodes grow."""

import sys
from importlib import import_module

from harness import REPOSITORY, output_of, read_options
from tables import show

sys.path.append(str(REPOSITORY / "tests"))
launching = import_module("support.nodes.launching")
counter = import_module("support.compiling").shared_library(
    "counting_mpi.so", [launching.COUNTER], ["-ldl"]
)

options = read_options(__doc__)
sizes = (4,) if options.smoke else (12, 24, 48)
layouts = [
    launching.layout(*[each] * (size // each)) for each in (1, 4) for size in sizes if size > each
]
pythons = {"MPICH": sys.executable, "Open MPI": REPOSITORY / ".venv-openmpi/bin/python"}
calls = {"Handshake": "handshake", "4 B allreduce": "small", "4 MiB allreduce": "large"}

rows = []
for library, python in pythons.items():
    output = output_of(launching.command(python, "counts", layouts, counter), {})
    for job in launching.counts_in(output):
        ranks = job["ranks"]
        rows.append(
            [
                library,
                f"{len(ranks)} on {len(set(job['nodes']))}",
                str(sum(each["handshake"]["messages"] > 0 for each in ranks)),
                *(str(max(each[call]["messages"] for each in ranks)) for call in calls.values()),
                *(
                    f"{max(each['memory'][size] for each in ranks) >> 10:,}"
                    for size in ("small", "large")
                ),
            ]
        )
show(
    [
        "MPI",
        "Ranks on nodes",
        "Ranks that send in a handshake",
        *calls,
        "KiB after small calls",
        "KiB after large ones",
    ],
    rows,
)
