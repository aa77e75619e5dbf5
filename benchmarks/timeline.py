"""What the timeline costs a sum on 2 ranks: before it is started, while on, and once stopped."""

from harness import MIB, Job, in_turns, on_this_machine, read_options
from tables import median_seconds, show

from rankwise.bench.sizes import format_size

options = read_options(__doc__)
cases = {format_size(size): {"size": size} for size in map(options.size, (4, MIB, 16 * MIB))}
job = Job("timeline", "rankwise", on_this_machine(2), {"seconds": options.seconds, "cases": cases})
rounds = [each["timeline"] for each in in_turns({"timeline": job}, options.rounds)]
show(
    ["Timeline, µs", *cases],
    [
        [state, *(f"{median_seconds(rounds, state, case) * 1e6:,.1f}" for case in cases)]
        for state in rounds[0]
    ],
)
