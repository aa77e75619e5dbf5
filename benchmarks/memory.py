"""A rank's resident memory beyond its inputs and results."""

from harness import MIB, Job, on_this_machine, read_options
from tables import show

options = read_options(__doc__)
arguments = {
    "sizes": [options.size(mib * MIB) for mib in (1, 16, 64, 640)],
    "varied_calls": 100 if options.smoke else 10_000,
    "varied_size": options.size(16 * MIB),
}
jobs = {
    "2 ranks": Job("memory", "rankwise", on_this_machine(2), arguments),
    "2+2 ranks, hierarchical": Job(
        "memory",
        "hierarchical",
        on_this_machine(4),
        {**arguments, "varied_calls": 0},
        {"MPIR_CVAR_NUM_CLIQUES": "2"},  # MPICH then treats this machine as two nodes
    ),
}
results = [job.run() for job in jobs.values()]
show(
    ["MiB beyond inputs and results", *jobs],
    [
        [moment, *(f"{each[moment] / MIB:,.0f}" if moment in each else "" for each in results)]
        for moment in results[0]
    ],
)
