"""How much of the exchange hides behind backpropagation, between two hosts of one rank each."""

from harness import Job, read_options, two_hosts
from tables import show

options = read_options(__doc__)
arguments = {"width": 128 if options.smoke else 1024, "rounds": options.rounds}
with two_hosts() as per_host:
    result = Job("overlap", "rankwise", per_host(1), arguments).run()

seconds = result["seconds"]
hidden = (seconds["local step"] + seconds["exchange"] - seconds["step"]) / seconds["exchange"]
times = {
    "Backward pass alone, ms": seconds["local step"] - seconds["forward"],
    "Exchange alone, ms": seconds["exchange"],
    "Step without exchange, ms": seconds["local step"],
    "Step with exchange, ms": seconds["step"],
}
rows = [[name, f"{value * 1e3:,.0f}"] for name, value in times.items()]
show(
    ["1 Gbit/s link", f"batch {result['batch']}"],
    [*rows, ["**Share of the exchange that is hidden**", f"**{hidden:.0%}**"]],
)
