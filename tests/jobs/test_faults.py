"""A rank that is late, gone or failing must not leave the job hanging."""

import pytest
from support.jobs import run_script, several_nodes

pytestmark = pytest.mark.once

START = """
import sys, time
import collectives, devices
rank = devices.initialize().rank
collectives.barrier()
"""
LAYOUTS = pytest.mark.parametrize("env", [{}, several_nodes(2)], ids=["shared memory", "MPI"])


@LAYOUTS
def test_an_exception_on_one_rank_ends_the_job(env):
    script = START + "1 / rank\ncollectives.allreduce(1.0)"
    assert "ZeroDivisionError" in run_script(2, script, env=env).failed()


def test_a_rank_that_exits_early_is_named():
    script = START + "if rank: collectives.allreduce(1.0, name='loss')"
    assert "allreduce 'loss' cannot finish: rank 0 left" in run_script(2, script).failed()


def test_a_late_rank_is_reported_once_and_the_job_goes_on():
    script = START + (
        "time.sleep(4 * (rank == 0))\n"
        "assert collectives.allreduce(1, 'sum', name='late') == 3\n"
        "time.sleep(4 * (rank == 0))\n"
        "collectives.barrier(timeout=60, name='expected')"
    )
    output = run_script(3, script, env={"RANKWISE_STALL_WARNING": "2"}).succeeded()
    assert output.count("has waited 2 s in allreduce 'late' for rank 0") == 1
    assert "'expected'" not in output


@LAYOUTS
def test_a_timeout_ends_the_job_even_if_the_script_catches_it(env):
    script = START + (
        "time.sleep(600 * rank)\n"
        "for _ in range(2):\n"
        "    try: collectives.barrier(timeout=0.5)\n"
        "    except Exception as error: print(type(error).__name__, error)"
    )
    output = run_script(2, script, env=env).failed()
    assert "DeadlineExceededError" in output
    assert "Rank 0 has waited 0.5 s in barrier" in output
    assert "This group has failed" in output


def test_a_second_thread_gets_an_error_and_no_mixed_data():
    script = START + (
        "import pytest, threading, tensorflow as tf\n"
        "results = []\n"
        "first = threading.Thread(target=lambda: results.append(collectives.allreduce(1, 'sum')))\n"
        "time.sleep(3 * rank)\n"
        "first.start()\n"
        "if rank == 0:\n"
        "    time.sleep(1)\n"
        "    with pytest.raises(tf.errors.FailedPreconditionError, match='from one thread'):\n"
        "        collectives.allreduce(100, 'sum')\n"
        "first.join()\n"
        "assert results == [2]"
    )
    run_script(2, script).succeeded()
