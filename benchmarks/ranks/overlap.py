"""Times a training step's parts alone and together, with exchange and backward pass matched."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import collectives
from collectives.training import DistributedGradientTape
from rankwise.bench.timing import Sample

from .libraries import LIBRARIES, tensorflow
from .together import medians_in_turns, seconds_of, sum_samples, world

LAYERS = 16
TRIAL_BATCH = 256

tf = tensorflow()


def measure_all(library: str, width: int, rounds: int) -> dict[str, Any]:
    LIBRARIES[library]()
    # They cost as much as any other weights, and every gradient is known.
    kernels = [tf.Variable(tf.eye(width)) for _ in range(LAYERS)]

    def forward(inputs: Any) -> list[Any]:
        for kernel in kernels:
            inputs = inputs @ kernel
        return [inputs]

    def gradients(wrap: Callable[[Any], Any], inputs: Any) -> Any:
        with wrap(tf.GradientTape()) as tape:
            loss = tf.reduce_sum(forward(inputs)[0])
        return tape.gradient(loss, kernels)

    def timer(function: Callable[[Any], Any], samples: list[Sample]) -> Callable[[], float]:
        traced = tf.function(lambda values: function(values), autograph=False)
        placed = [
            s._replace(argument=tf.nest.map_structure(tf.constant, s.argument)) for s in samples
        ]
        return partial(seconds_of, traced, placed, 0)

    def timers(batch: int) -> dict[str, Callable[[], float]]:
        inputs = {k: np.full((batch, width), k * (world.rank + 1), np.float32) for k in (1, 2)}

        def with_gradients(factor: int) -> list[Sample]:
            return [
                Sample(x, [np.full((width, width), k * factor * batch, np.float32)] * LAYERS)
                for k, x in inputs.items()
            ]

        summed = partial(gradients, partial(DistributedGradientTape, op="sum"))
        return {
            "forward": timer(forward, [Sample(x, [x]) for x in inputs.values()]),
            "local step": timer(partial(gradients, lambda t: t), with_gradients(world.rank + 1)),
            "step": timer(summed, with_gradients(sum(range(world.size + 1)))),
        }

    exchange = timer(partial(collectives.allreduce, op="sum"), sum_samples([[width] * 2] * LAYERS))
    trial = timers(TRIAL_BATCH)
    local_step = trial["local step"]()
    backward = max(local_step - trial["forward"](), local_step / 2)  # it is twice the work
    batch = max(1, round(TRIAL_BATCH * exchange() / backward))
    seconds = medians_in_turns({**timers(batch), "exchange": exchange}, rounds)
    return {"batch": batch, "seconds": seconds}
