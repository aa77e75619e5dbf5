"""Times a script's first lines. Nothing heavy may be imported before they run."""

from time import monotonic


def measure_all(library: str) -> dict[str, float]:
    start = monotonic()
    import tensorflow as tf

    ends = {"Importing TensorFlow": monotonic()}
    import collectives
    import devices

    size = devices.initialize().size
    ends["Importing Rankwise and `initialize()`, with MPI's start"] = monotonic()
    total = collectives.allreduce(tf.constant(1.0), "sum")
    ends["The first tensor and its allreduce"] = monotonic()

    from .together import check_right, world

    check_right(int(total != size))
    # The ranks share a clock. A step ends when the last rank has done it.
    moments = [max(each) for each in zip(*world.allgather([start, *ends.values()]), strict=True)]
    return {step: moments[index + 1] - moments[index] for index, step in enumerate(ends)}
