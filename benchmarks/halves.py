"""The time per element of a sum on 2 ranks, in float16 and bfloat16 beside float32."""

from harness import KIB, MIB, Job, on_this_machine, read_options
from tables import show

options = read_options(__doc__)
counts = sorted({options.size(count) for count in (16 * KIB, 256 * KIB, 4 * MIB, 16 * MIB)})
widths = {"float32": 4, "float16": 2, "bfloat16": 2}
cases = {
    f"{count} {dtype}": {"size": count * width, "dtype": dtype}
    for count in counts
    for dtype, width in widths.items()
}
arguments = {"seconds": options.seconds, "cases": cases, "rounds": options.rounds}
results = Job("allreduce", "rankwise", on_this_machine(2), arguments).run()
show(
    ["ns per element", *(f"{count:,}" for count in counts)],
    [
        [dtype, *(f"{results[f'{n} {dtype}']['seconds'] / n * 1e9:.3f}" for n in counts)]
        for dtype in widths
    ],
)
