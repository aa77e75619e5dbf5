"""What a steady step of `fit` asks of the driver, and the program that XLA makes of it."""

import os
import re
import runpy
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from simulator import rig
from support import hlo
from support.jobs import REPOSITORY

import collectives
import devices
from collectives.graph.xla_module import TOKEN
from collectives.training import distribute
from collectives.training.fit.routine import TracedRoutine
from collectives.training.gradients.buckets import buckets_of

keras = tf.keras
WIDTH, LAYERS, STEPS = 512, 4, 6
HOST_WAITS = ("cuCtxSynchronize", "cuStreamSynchronize", "cuEventSynchronize", "copies_to_host")


def deep_model(jit_compile):
    layers = [keras.layers.Dense(WIDTH, "tanh") for _ in range(LAYERS)]
    model = keras.Sequential([keras.Input([WIDTH]), *layers])
    model.compile(keras.optimizers.SGD(0.5), "mse", jit_compile=jit_compile)
    return model


def fit(model, after_step=None):
    data = np.full([8 * STEPS, WIDTH], devices.current().rank, np.float32)

    class Watcher(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            after_step(batch)

    model.fit(data, data, batch_size=8, verbose=0, callbacks=[Watcher()] if after_step else [])


def counts_per_step(model, names):
    counts = []
    fit(model, lambda _: counts.append(list(map(rig.count, names))))
    steady = np.diff(counts[1:], axis=0)
    assert (steady == steady[0]).all(), steady
    return dict(zip(names, steady[0].tolist(), strict=True))


def steps_that_return_before_their_transfers(model, monkeypatch):
    """Not always all. Keras uploads the batch size for its loss, which may come last and wait."""
    is_early = []

    def run(*arguments, original=TracedRoutine.run):
        release = threading.Timer(2, rig.set_value, ["hold_transfers", 0])
        rig.set_value("hold_transfers", 1)
        release.start()
        outcome = original(*arguments)
        release.cancel()
        is_early.append(rig.peek("hold_transfers"))
        rig.set_value("hold_transfers", 0)
        return outcome

    monkeypatch.setattr(TracedRoutine, "run", run)
    fit(model, lambda _: None)
    return sum(map(bool, is_early))


@pytest.fixture
def compiled_step():
    """Gives the schedule of the training step that the test has compiled."""
    folder = Path(os.environ["SIM_FOLDER"], "hlo")
    earlier = set(folder.glob("*"))
    collectives.barrier()

    def read():
        collectives.barrier()  # all ranks write the same files
        paths = set(folder.glob("*gpu_after_optimizations.txt")) - earlier
        return hlo.schedule(max((path.read_text() for path in paths), key=len))

    return read


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_steady_step(jit_compile, compiled_step, monkeypatch):
    plain = counts_per_step(deep_model(jit_compile), HOST_WAITS)
    model = distribute(deep_model(jit_compile))
    counts = counts_per_step(model, (*HOST_WAITS, "ncclGroupEnd", "reduced_bytes"))

    assert len(buckets_of(model.trainable_variables, None)) == LAYERS
    # The callback is told the combined loss, whose sum and count travel in a group of their own.
    values = model.count_params() + 2
    assert counts == plain | {"ncclGroupEnd": LAYERS + 1, "reduced_bytes": 4 * values}
    assert counts["cuCtxSynchronize"] == 0
    assert steps_that_return_before_their_transfers(model, monkeypatch) > 0
    if jit_compile:
        check_overlap(compiled_step())


@pytest.mark.parametrize("jit_compile", [False, True])
def test_only_gradients_travel_if_no_callback_is_told_of_batches(jit_compile, monkeypatch):
    counts = []

    def run(*arguments, original=TracedRoutine.run):
        logs = original(*arguments)
        counts.append(list(map(rig.count, ("ncclGroupEnd", "reduced_bytes"))))
        return logs

    monkeypatch.setattr(TracedRoutine, "run", run)
    model = distribute(deep_model(jit_compile))
    fit(model)
    assert np.diff(counts, axis=0).tolist() == [[LAYERS, 4 * model.count_params()]] * (STEPS - 1)


# Plain Keras 2 has the GPU count an execution's steps, and the stand-in computes nothing.
@pytest.mark.parametrize("per_execution", [1, pytest.param(4, marks=pytest.mark.once)])
def test_the_host_waits_no_more_often_than_in_plain_keras(per_execution):
    def waits(model):
        def count(steps):
            before = np.array(list(map(rig.count, HOST_WAITS)))
            model.fit(data, steps_per_epoch=steps, verbose=0)
            return list(map(rig.count, HOST_WAITS)) - before

        model.compile("sgd", "mse", jit_compile=False, steps_per_execution=per_execution)
        count(4)
        return dict(zip(HOST_WAITS, (count(12) - count(4)).tolist(), strict=True))

    batch = np.full((2, 4), devices.rank(), "float32")
    data = tf.data.Dataset.from_tensors((batch, batch)).repeat()
    plain, model = (keras.Sequential([keras.Input([4]), keras.layers.Dense(4)]) for _ in range(2))
    expected = waits(plain)
    model.compile("sgd", "mse")
    counts = waits(distribute(model))
    assert all(counts[name] <= expected[name] for name in HOST_WAITS), (counts, expected)


def check_overlap(program):
    token = {TOKEN.shape}
    calls = [each for each in program.values() if each.is_collective and {*each.shapes} != token]
    starts, dones = calls[:LAYERS], calls[LAYERS:]
    letters = "".join(
        "s" if each in starts else "d" if each in dones else "m" * each.is_matrix_product
        for each in program.values()
    )
    assert re.fullmatch("m+s" * LAYERS + "d" * LAYERS, letters)
    # An older XLA copies the weights that it updates, with or without Rankwise.
    copies = [each for each in program.values() if "copy" in each.name]
    sources = [program[each.operands[0]] for each in copies if (WIDTH, WIDTH) in each.shapes]
    assert {each.opcode for each in sources} <= {"parameter"}


def test_a_learning_rate_that_one_rank_changes_reaches_all(rank):
    """The step has no copy of the rate on the host, and must notice all the same."""
    model = distribute(deep_model(jit_compile=False))
    rates = []

    def change(batch):
        rates.append(float(model.optimizer.learning_rate.numpy()))
        if (rank, batch) in ((1, 2), (0, 3)):
            model.optimizer.learning_rate.assign(2.0**-batch)

    fit(model, change)
    assert rates == [0.5, 0.5, 0.5, 0.25, 0.125, 0.125]


class HostNumber(int):
    """Keras 2 compares a dataset's length on the GPU, whose kernels the stand-in does not run."""

    def numpy(self):
        return np.int64(self)


def test_the_mnist_example(compiled_step, monkeypatch, capsys, rank, size):
    monkeypatch.syspath_prepend(REPOSITORY / "examples")
    monkeypatch.setattr(sys, "argv", ["mnist.py", "--epochs", "1"])
    if keras.Model().jit_compile is None:  # Keras 2, which compiles only if it is told to
        monkeypatch.setattr(keras.Model, "jit_compile", property(lambda _: True, lambda *_: None))
        monkeypatch.setattr(
            tf.compat.v2.data.experimental,
            "cardinality",
            lambda data: HostNumber(data.cardinality()),
        )
    names = ("device_synchronizations", "reduced_bytes")
    before = list(map(rig.count, names))
    script = runpy.run_path(str(REPOSITORY / "examples" / "mnist.py"))
    synchronizations, reduced_bytes = np.subtract(list(map(rig.count, names)), before)

    model, steps = script["model"], -(-len(script["train"][1]) // (32 * size))
    assert (devices.current().transport, model.jit_compile) == ("nccl", True)
    assert ("Held-out accuracy" in capsys.readouterr().out) == (rank == 0)
    assert synchronizations == 0
    assert reduced_bytes // (4 * model.count_params()) == steps

    program = compiled_step()
    calls = [each for each in program.values() if each.is_collective]
    assert {(3, 3, 1, 16), (3, 3, 16, 32)} < {shape for each in calls for shape in each.shapes}
    assert not all(each.is_row_major for each in program.values()), "cuDNN has other layouts"
    for call in calls:
        assert all(each.is_row_major for each in [call, *map(program.get, call.operands)])
