"""Calls from several threads are right, or refused."""

import threading
from concurrent.futures import Future

import pytest
import tensorflow as tf

import collectives
from collectives import allreduce


def start(name, function):
    outcome = Future()

    def run():
        try:
            outcome.set_result(function())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name=name).start()
    return outcome


def test_one_worker_thread(call, size):
    assert start("worker", lambda: call(lambda: allreduce(1.0, "sum"))).result(60) == size


def test_threads_that_take_turns_in_different_orders(peers, call, rank):
    for name in ["loss", "accuracy"][:: 1 if rank else -1]:
        outcome = start(name, lambda: call(lambda: allreduce(1.0)))
        with pytest.raises(tf.errors.FailedPreconditionError, match=r"thread: '\w+' on rank 0"):
            outcome.result(60)


def test_a_named_call_may_come_from_any_thread(rank, size):
    assert start(f"of {rank}", lambda: allreduce(1, "sum", name="count")).result(60) == size


def test_a_group_per_thread(size):
    def work(group, base):
        return [int(allreduce(base + step, "sum", group=group)) for step in range(200)]

    groups = {base: collectives.new_group(range(size)) for base in (0, 1000)}
    outcomes = {base: start(str(base), lambda b=base: work(groups[b], b)) for base in groups}
    for base, outcome in outcomes.items():
        assert outcome.result(60) == [size * (base + step) for step in range(200)]
        groups[base].close()


def test_two_functions_at_once(peers, size):
    entered, may_leave = threading.Event(), threading.Event()

    @tf.function
    def slow():
        return allreduce(
            tf.py_function(lambda: (entered.set(), may_leave.wait(60))[1], [], "int32")
        )

    first = start("first", slow)
    assert entered.wait(60)
    with pytest.raises(tf.errors.FailedPreconditionError, match="one thread at a time"):
        tf.function(lambda: allreduce(5))()
    may_leave.set()
    assert first.result(60) == 1
