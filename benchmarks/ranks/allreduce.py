"""Times sums and broadcasts through one library, and counts what they put on the network."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from rankwise.bench.cases import Case, samples_of

from .libraries import LIBRARIES, Library, tensorflow
from .together import medians_in_turns, seconds_of, sum_samples, world


def measure_all(
    library: str, cases: Mapping[str, Mapping[str, Any]], seconds: float, rounds: int = 1
) -> dict[str, dict[str, float]]:
    """Each case holds arguments of `measure_case`, and may name another `library` of the job."""
    start = cache(lambda name: LIBRARIES[name]())
    start(library)
    results: dict[str, dict[str, float]] = {}

    def run(name: str) -> float:
        arguments = dict(cases[name])
        results[name] = measure_case(start(arguments.pop("library", library)), seconds, **arguments)
        return results[name]["seconds"]

    medians = medians_in_turns({name: partial(run, name) for name in cases}, rounds)
    return {name: results[name] | {"seconds": medians[name]} for name in cases}


def measure_case(
    library: Library,
    seconds: float,
    size: int = 0,
    tensors: int = 1,
    shapes: Sequence[Sequence[int]] = (),
    dtype: str = "float32",
    traced: bool = False,
    compression: str | None = None,
    batch: int = 1,
    is_broadcast: bool = False,
) -> dict[str, float]:
    """`tensors` of `size` bytes each, or ones of these `shapes`, in one call.

    A `batch` of calls is timed as one, where ranks leave a barrier too far apart for a single call.
    """
    kind = np.dtype(tensorflow().bfloat16.as_numpy_dtype if dtype == "bfloat16" else dtype)
    if is_broadcast:
        case = Case("broadcast", kind, size // kind.itemsize)
        samples = [
            s._replace(argument=[s.argument]) for s in samples_of(case, world.rank, world.size)
        ]
        collective = _on_each(library.broadcast(samples[0].argument[0]))
    else:
        samples = sum_samples(shapes or [[size // kind.itemsize]] * tensors, kind)
        collective = library.allreduce(samples[0].argument, compression)
    if traced:
        collective = tensorflow().function(collective, autograph=False)
    samples = [s._replace(argument=list(map(library.convert, s.argument))) for s in samples]
    calls = 0

    def call(values: list[Any]) -> list[Any]:
        nonlocal calls
        calls += batch
        for _ in range(batch - 1):
            collective(values)
        return collective(values)

    sent_before = _sent_bytes()
    median = seconds_of(call, samples, seconds)
    sent = max(world.allgather(_sent_bytes() - sent_before))
    return {"seconds": median / batch, "sent_bytes": sent / calls}


def _on_each(function: Callable[[Any], Any]) -> Callable[[list[Any]], list[Any]]:
    return lambda values: list(map(function, values))


def _sent_bytes() -> int:
    """By this host, headers included."""
    lines = (line.split(":") for line in Path("/proc/net/dev").read_text().splitlines()[2:])
    return sum(int(counters.split()[8]) for name, counters in lines if name.strip() != "lo")
