"""Routine steps, on which the ranks agree ahead and between which no Python of ours runs."""

import numpy as np
import pytest
import tensorflow as tf
from support.models import (
    assert_identical_on_all_ranks,
    assert_same_logs,
    assert_trained_as_one,
    calls_so_far,
    compiled,
    dataset,
    keras,
    network,
    samples,
)

from collectives import allgather_object, barrier, broadcast_object
from collectives.ops import objects
from collectives.training import AutoResume, alone, distribute
from collectives.training.fit.loop import Loop
from collectives.training.fit.routine import TracedRoutine
from collectives.training.fit.sync import StepSync


def batches_of(rows_by_rank, rank):
    """This rank's batches, and each step's of all ranks combined."""
    by_rank = [
        [samples(count, 100 * r + i) for i, count in enumerate(rows)]
        for r, rows in enumerate(rows_by_rank)
    ]
    steps = ([own[i] for own in by_rank if i < len(own)] for i in range(max(map(len, by_rank))))
    combined = [tuple(map(np.concatenate, zip(*step, strict=True))) for step in steps]
    return dataset(by_rank[rank]), dataset(combined)


@pytest.mark.parametrize("listens", [False, True])
def test_an_execution_stays_in_one_graph_with_uneven_data_too(listens, rank, size, monkeypatch):
    runs = []

    def run(*arguments, original=TracedRoutine.run):
        runs.append((outcome := original(*arguments)).steps)
        return outcome

    monkeypatch.setattr(TracedRoutine, "run", run)
    rows = [[2] * 10 + [3, 1], *[[2] * 10 + [1, 2, 3, 4, 5, 6, 5, 4, 3, 2]] * (size - 1)]
    own, combined = batches_of(rows, rank)
    reference = compiled(network(0))
    model = distribute(compiled(network(rank), steps_per_execution=4))
    callbacks = [keras.callbacks.TerminateOnNaN()] * listens
    history = model.fit(own, verbose=0, callbacks=callbacks).history
    with alone():
        assert_same_logs(history, reference.fit(combined, verbose=0).history)
    assert_trained_as_one(model, reference)
    # A step stands alone if its graph has just been chosen, as the first and the first uneven do.
    assert runs == [1, 3, 4, 2, 1, 1, 4, 4]


def test_kerass_own_update_is_traced_once(rank, monkeypatch):
    """A second trace would make the first step a third longer."""
    updated = []

    def update_step(self, gradient, variable, *rate, original=keras.optimizers.Adam.update_step):
        updated.append(variable)
        original(self, gradient, variable, *rate)

    monkeypatch.setattr(keras.optimizers.Adam, "update_step", update_step)
    model = distribute(compiled(network(rank), optimizer=keras.optimizers.Adam()))
    model.fit(*samples(4, rank), batch_size=4, verbose=0)
    assert len(updated) == len(model.trainable_variables)


@pytest.mark.parametrize("per_execution", [1, 2])
def test_no_batch_is_fetched_for_the_next_epoch(per_execution, rank, size):
    own, combined = batches_of([[2] * 30] * size, rank)
    reference = compiled(network(0), steps_per_execution=per_execution)
    model = distribute(compiled(network(rank), steps_per_execution=per_execution))
    model.fit(own, epochs=3, steps_per_epoch=5, verbose=0)
    with alone():
        reference.fit(combined, epochs=3, steps_per_epoch=5, verbose=0)
    assert int(model.optimizer.iterations.numpy()) == int(reference.optimizer.iterations.numpy())
    assert_trained_as_one(model, reference)


@pytest.mark.parametrize("per_execution", [1, 2])
def test_logs_may_be_variables_and_numbers(per_execution, rank):
    class Model(keras.Model):
        def test_step(self, data):
            return {"steps": steps.assign_add(1), "variable": steps, "constant": 0.5}

    steps = tf.Variable(0.0)
    model = compiled(network(rank, model_class=Model), steps_per_execution=per_execution)
    logs = distribute(model).evaluate(*samples(8, rank), 2, verbose=0, return_dict=True)
    assert (logs["steps"], logs["variable"], logs["constant"]) == (4, 4, 0.5)


def after_third_step(monkeypatch, action):
    """As a signal handler might, it acts between two steps, and is no callback."""
    calls = []

    def advance(loop, *arguments, original=Loop.advance):
        calls.append(original(loop, *arguments))
        if len(calls) == 3:
            action()
        return calls[-1]

    monkeypatch.setattr(Loop, "advance", advance)


def test_a_rank_that_stops_between_steps_takes_the_one_that_it_agreed_to(rank, monkeypatch):
    model = distribute(compiled(network(rank)))
    after_third_step(monkeypatch, lambda: setattr(model, "stop_training", rank == 1))
    model.fit(*samples(20, rank), 2, epochs=2, verbose=0)
    assert int(model.optimizer.iterations.numpy()) == 4
    assert_identical_on_all_ranks(model.get_weights())


@pytest.mark.parametrize("place", ["between steps", "in the data"])
def test_an_error_ahead_of_an_agreed_step_is_raised_on_all_ranks(place, rank, monkeypatch):
    def fail():
        if rank == 1:
            raise ValueError("the cause")

    def batches():
        for step in range(10):
            if step == 3 and place == "in the data":
                fail()
            yield samples(2, step)

    if place == "between steps":
        after_third_step(monkeypatch, fail)
    specs = tf.TensorSpec([2, 4]), tf.TensorSpec([2, 1])
    model, reference = (
        compiled(network(seed), keras.optimizers.SGD(0.3, weight_decay=0.1)) for seed in (rank, 0)
    )
    with pytest.raises(Exception, match="the cause"):
        distribute(model).fit(
            tf.data.Dataset.from_generator(batches, output_signature=specs), verbose=0
        )
    # The step that was broken off has changed neither the counter nor, by decay, the weights.
    steps = 2 if place == "in the data" else 3
    assert int(model.optimizer.iterations.numpy()) == steps
    with alone():
        reference.fit(dataset([samples(2, step) for step in range(steps)]), verbose=0)
    assert_trained_as_one(model, reference)
    model.fit(*samples(8, rank), 2, verbose=0)
    assert_identical_on_all_ranks(model.get_weights())


@pytest.mark.parametrize(
    ("numbers", "has_carrier", "rounds"),
    [
        ([0, 1, 127, 128, 2**40], True, 1),
        ([1, 2**62], False, 1),
        ([2**62, 2**62], True, 2),  # These do not fit, but the other ranks' do.
    ],
)
def test_numbers_ride_with_a_call_if_they_can(numbers, has_carrier, rounds, rank):
    own, sync = numbers if rank == 1 else [rank] * len(numbers), StepSync(None)
    facts, before = tf.constant(own, tf.int64), calls_so_far()
    sync.post(facts)
    if has_carrier:
        barrier()
    received = sync.collect(facts).numpy().tolist()
    assert calls_so_far() - before == rounds
    assert received == np.concatenate(allgather_object(own)).tolist()


def test_no_object_is_gathered_in_an_epoch_in_which_nothing_differs(rank, tmp_path, monkeypatch):
    """A gather grows with the ranks. Batch statistics and validation data differ as a rule."""
    titles = []

    def gather_bytes(plan, own, original=objects.gather_bytes):
        titles.append(plan.signature.title)
        return original(plan, own)

    monkeypatch.setattr(objects, "gather_bytes", gather_bytes)
    layers = keras.layers.BatchNormalization(), keras.layers.Dense(1)
    model = distribute(compiled(keras.Sequential([keras.Input([4]), *layers])))
    so_far = []
    counting = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: so_far.append(len(titles)))
    callbacks = [counting, AutoResume(broadcast_object(tmp_path))]
    data = {"validation_data": samples(4, rank + 10), "batch_size": 2, "verbose": 0}
    model.fit(*samples(4, rank), epochs=4, callbacks=callbacks, **data)
    assert so_far[1] > 0
    assert titles[so_far[1] : so_far[3]] == []
    assert_identical_on_all_ranks(model.get_weights())
