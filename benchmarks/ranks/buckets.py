"""Times `DistributedGradientTape` in a tf.function, at each bucket size."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import devices
from collectives.training import DistributedGradientTape

from .libraries import LIBRARIES, tensorflow
from .together import medians_in_turns, seconds_of, sum_samples

tf = tensorflow()


def measure_all(
    library: str,
    megabytes: Sequence[int],
    shapes: Sequence[Sequence[int]],
    seconds: float,
    rounds: int,
) -> dict[str, float]:
    LIBRARIES[library]()
    variables = [tf.Variable(tf.zeros(shape)) for shape in shapes]
    samples = [s._replace(argument=list(map(tf.constant, s.argument))) for s in sum_samples(shapes)]

    def exchange(upstream: list[Any]) -> Any:
        with DistributedGradientTape(tf.GradientTape(), op="sum") as tape:
            values = list(map(tf.identity, variables))
        return tape.gradient(values, variables, upstream)

    def run(bucket: int) -> float:
        devices.shutdown()
        os.environ["RANKWISE_BUCKET_MB"] = str(bucket)
        devices.initialize()
        return seconds_of(tf.function(lambda xs: exchange(xs), autograph=False), samples, seconds)

    return medians_in_turns({str(each): partial(run, each) for each in megabytes}, rounds)
