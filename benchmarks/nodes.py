"""Allreduce and broadcast between two hosts, against mpi4py and against the wire time."""

from statistics import median

from harness import KIB, LINK_BYTES_PER_SECOND, MIB, Cases, Job, in_turns, read_options, two_hosts
from tables import median_seconds, microsecond_rows, ratio_row, show

from rankwise.bench.sizes import format_size

options = read_options(__doc__, rounds=5)
largest = options.size(64 * MIB)


def cases_of(operation: str, *sizes: int) -> Cases:
    return {
        f"{operation} {format_size(size)}": {
            "size": size,
            "is_broadcast": operation == "broadcast",
            "batch": 20 if size < MIB else 1,
        }
        for size in sizes
    }


cases = cases_of("allreduce", 4, 64 * KIB, MIB, largest) | cases_of("broadcast", MIB, largest)
contenders = ("rankwise", "mpi4py")
# They share a job, so that each turn is next to the other's, on the same cores.
turns = {f"{name} {case}": cases[case] | {"library": name} for case in cases for name in contenders}
with two_hosts(rate=None) as per_host:
    arguments = {"seconds": options.seconds, "cases": turns, "rounds": 3}
    job = Job("allreduce", "rankwise", per_host(1), arguments)
    results = [job.run() for _ in range(options.rounds)]
rounds = [
    {name: {case: each[f"{name} {case}"] for case in cases} for name in contenders}
    for each in results
]
speed = ratio_row("Share of mpi4py's speed", rounds, ["mpi4py"], "rankwise", list(cases), ".2f")
show(
    ["1+1 ranks, unlimited link, µs", *cases],
    [*microsecond_rows(rounds, contenders, list(cases)), speed],
)

cases = cases_of("allreduce", largest) | cases_of("broadcast", largest)
with two_hosts() as per_host:
    arguments = {"seconds": options.seconds, "cases": cases}
    jobs = {f"{n}+{n}": Job("allreduce", "rankwise", per_host(n), arguments) for n in (1, 2)}
    rounds = in_turns(jobs, 1)  # the link sets the pace, and it does not drift
show(
    ["1 Gbit/s link", "Ranks", "Copies sent per host", "Time over wire time"],
    [
        [
            case,
            layout,
            f"{median(each[layout][case]['sent_bytes'] for each in rounds) / largest:.2f}",
            f"{median_seconds(rounds, layout, case) * LINK_BYTES_PER_SECOND / largest:.2f}",
        ]
        for case in cases
        for layout in jobs
    ],
)
