"""How the time of a sum on 2 ranks grows with its bytes, and with its number of tensors."""

from harness import MIB, Cases, Job, on_this_machine, read_options
from tables import show

from rankwise.bench.sizes import format_size

options = read_options(__doc__, rounds=1)
sizes = [options.size(mib * MIB) for mib in (40, 80, 160, 320, 640)]
counts = [count // (25 if options.smoke else 1) for count in (125, 250, 500, 1000, 2000)]
modes = {"eager": False, "tf.function": True}

cases: Cases = {format_size(size): {"size": size} for size in sizes}
for mode, traced in modes.items():
    cases |= {
        f"{count} {mode}": {"size": 4096, "tensors": count, "traced": traced} for count in counts
    }
arguments = {"seconds": options.seconds, "cases": cases, "rounds": options.rounds}
results = Job("allreduce", "rankwise", on_this_machine(2), arguments).run()

times = {size: results[format_size(size)]["seconds"] for size in sizes}
show(
    ["One tensor", *map(format_size, sizes)],
    [
        ["ms", *(f"{seconds * 1e3:,.1f}" for seconds in times.values())],
        ["µs per MiB", *(f"{seconds * 1e6 * MIB / size:,.0f}" for size, seconds in times.items())],
    ],
)
show(
    ["Tensors of 4 KiB in one call, µs per tensor", *(f"{count:,}" for count in counts)],
    [
        [mode, *(f"{results[f'{n} {mode}']['seconds'] / n * 1e6:.1f}" for n in counts)]
        for mode in modes
    ],
)
