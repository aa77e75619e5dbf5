"""What distribution adds to a step of Keras's `fit` on 2 ranks, over two unconnected ones."""

from typing import Any

from harness import HOROVODS, Job, in_turns, on_this_machine, read_options
from tables import microsecond_rows, plain_seconds, show, speedup_rows

options = read_options(__doc__)
connected = ["rankwise", *HOROVODS]
arguments = {"blocks": 2, "steps": 2} if options.smoke else {"blocks": 5, "steps": 10}
rounds = in_turns(
    {name: Job("fit", name, on_this_machine(2), arguments) for name in ["unconnected", *connected]},
    options.rounds,
)


def added(results: dict[str, Any], job: str, case: str) -> float:
    return plain_seconds(results, job, case) - plain_seconds(results, "unconnected", case)


cases = list(rounds[0]["rankwise"])
show(["A step, µs", *cases], microsecond_rows(rounds, ["unconnected", *connected], cases))
show(
    ["Added to a step, µs", *cases],
    microsecond_rows(rounds, connected, cases, added)
    + speedup_rows(rounds, "rankwise", cases, seconds=added),
)
