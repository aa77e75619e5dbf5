"""The time that `initialize()` adds to importing TensorFlow, on 2 ranks."""

from statistics import median

from harness import Job, in_turns, on_this_machine, read_options
from tables import show

options = read_options(__doc__)
rounds = in_turns({"start": Job("startup", "rankwise", on_this_machine(2))}, options.rounds)
steps = rounds[0]["start"]
show(
    ["Starting", "s"],
    [[step, f"{median(each['start'][step] for each in rounds):.2f}"] for step in steps],
)
