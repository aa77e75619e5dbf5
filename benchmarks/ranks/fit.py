"""Times blocks of steps within one epoch of Keras's `fit`."""

import queue
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
from networks import convnet

from .libraries import LIBRARIES, Library, tensorflow
from .together import check_trained_together, pause, world

tf = tensorflow()
keras = tf.keras


def dense_network() -> Any:
    hidden = [keras.layers.Dense(2048, activation="relu") for _ in range(2)]
    return keras.Sequential([keras.Input((784,)), *hidden, keras.layers.Dense(10, "softmax")])


def measure_all(library: str, blocks: int, steps: int) -> dict[str, list[float]]:
    """Per case, the time of a step in each block."""
    started = LIBRARIES[library]()
    results = {}
    for name, network, rows in (("Dense", dense_network, 32), ("Convnet", convnet, 128)):
        for is_busy in (False, True):
            seconds = _step_seconds(started, network(), rows, is_busy, blocks, steps)
            results[name + ", busy thread" * is_busy] = seconds
    return results


def _step_seconds(
    library: Library, model: Any, rows: int, is_busy: bool, blocks: int, steps: int
) -> list[float]:
    generator = np.random.default_rng(world.rank)
    images = generator.random((rows, *model.input_shape[1:]), np.float32)
    batch = images, generator.integers(0, 10, rows)
    callbacks = library.compile(model, keras.optimizers.SGD(), "sparse_categorical_crossentropy")
    starts: list[float] = []
    ends: list[float] = []
    is_timed = threading.Event()

    def after_step(number: int, logs: object) -> None:
        if number % (1 + steps) == 0:  # this one was traced, or found the caches cold
            is_timed.set()
            starts.append(time.perf_counter())
        elif number % (1 + steps) == steps:
            ends.append(time.perf_counter())
            is_timed.clear()
            pause()

    clock = keras.callbacks.LambdaCallback(on_batch_end=after_step)
    before = model.get_weights()
    in_memory = tf.data.Dataset.from_tensors(batch).repeat()
    feed = _fed_by_thread(batch, in_memory, is_timed) if is_busy else nullcontext(in_memory)
    untuned = tf.data.Options()
    untuned.autotune.enabled = False  # there is nothing to tune, and its thread is slow to end
    with feed as data:
        pause()
        total = (1 + blocks) * (1 + steps)  # the first block warms up
        data = data.with_options(untuned)
        model.fit(data, steps_per_epoch=total, callbacks=[*callbacks, clock], verbose=0)
    if type(library) is not Library:
        check_trained_together(before, model.get_weights())
    slowest = np.max(world.allgather(np.subtract(ends, starts)[1:]), axis=0)
    return [float(block) / steps for block in slowest]


@contextmanager
def _fed_by_thread(batch: Any, like: Any, is_busy: threading.Event) -> Iterator[Any]:
    """While `is_busy`, it never stops running Python, as a thread that augments images would."""
    batches: queue.Queue[Any] = queue.Queue(maxsize=8)
    is_done = threading.Event()

    def feed() -> None:
        while not is_done.is_set():
            if is_busy.wait(0.01):  # tracing beside it would take a minute
                sum(number * number for number in range(1000))
            if not batches.full():
                batches.put(batch)

    def take() -> Iterator[Any]:
        while True:
            yield batches.get()

    feeder = threading.Thread(target=feed)
    feeder.start()
    try:
        yield tf.data.Dataset.from_generator(take, output_signature=like.element_spec)
    finally:
        is_done.set()
        feeder.join()
