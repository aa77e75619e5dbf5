"""How BytePS scripts start. `suites/horovod/test_byteps.py` has their collectives."""

from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
from byteps import _variables
from support.jobs import run_python, run_script
from support.ranks import BYTEPS, MPICH, column

PROGRAM = MPICH.program(BYTEPS)[1:]


@pytest.mark.once
def test_the_variables_under_rankwise_run_and_a_pause():
    then = """
import pytest, devices, tensorflow as tf
assert bps.get_pushpull_speed() == (0, -5.0)
rank = bps.rank()
step = tf.function(lambda: bps.push_pull(float(rank)), autograph=False)
assert step() == 0.5
bps.suspend()
with pytest.raises(ValueError, match=r"Call bps.init"):
    bps.push_pull(1.0)
with pytest.raises(devices.ConfigurationError, match="would change the job, where they are 1 and"):
    bps.resume(2, 2, rank)
with pytest.raises(ValueError, match="BytePS is suspended"):
    bps.rank()
bps.resume(1, 2, rank)
assert step() == 0.5
assert bps.push_pull(float(rank)) == 0.5 and devices.current().backend == "cpu"
assert "RANKWISE_BACKEND" not in os.environ
"""
    env = {"BYTEPS_TRACE_ON": "1", "BYTEPS_LOCAL_RANK": "0"}
    output = run_python(2, PROGRAM[0], PROGRAM[1] + then, env=env).succeeded()
    assert column(output, "variables") == [["worker", "1", "0", "2", rank] for rank in "01"]
    assert "BytePS settings are accepted, but have no effect here: BYTEPS_TRACE_ON." in output


@pytest.mark.once
def test_the_variables_under_mpiexec_on_unequal_hosts():
    left_over = {"DMLC_NUM_WORKER": "2", "DMLC_WORKER_ID": "0"}
    assert column(run_python((2, 1), *PROGRAM, env=left_over).succeeded(), "variables") == [
        ["worker", "2", "0", "2", "0"],
        ["worker", "2", "0", "2", "1"],
        ["worker", "2", "1", "1", "0"],
    ]


@pytest.mark.once
def test_a_rank_that_fails_between_the_import_and_init_ends_the_job():
    script = """
        import os
        import byteps.tensorflow as bps
        assert os.environ["BYTEPS_LOCAL_RANK"] == "0", "not the first"
        bps.init()
    """
    output = run_script(2, script, env={"RANKWISE_GRACE_PERIOD": "0.5"}, deadline=90).failed()
    assert "not the first" in output


@pytest.mark.once
def test_a_script_that_is_started_by_hand_never_trains_alone():
    script = """
        import os, pytest, devices
        import byteps.tensorflow as bps

        assert os.environ["DMLC_NUM_WORKER"] == "2"
        with pytest.raises(devices.ConfigurationError, match="run -n 8 -H HOST1:4,HOST2:4"):
            bps.init()
        with pytest.raises(ValueError, match="BytePS has not been initialized"):
            bps.size()

        os.environ.update(DMLC_NUM_WORKER="1", BYTEPS_LOCAL_SIZE="1")
        bps.init()
        assert (bps.size(), os.environ["DMLC_ROLE"]) == (1, "worker")
        bps.shutdown()

        for name, value, text in [
            ("BYTEPS_LOCAL_RANK", "1", "would train apart.* command:\\n  rankwise run -n 2 "),
            ("DMLC_ROLE", "scheduler", "no servers and no scheduler"),
            ("BYTEPS_ENABLE_ASYNC", "1", "only synchronously"),
        ]:
            os.environ[name] = value
            with pytest.raises(devices.ConfigurationError, match=text):
                bps.init()
    """
    run_script(None, script, env={"DMLC_NUM_WORKER": "2", "BYTEPS_LOCAL_SIZE": "4"}).succeeded()


@pytest.mark.once
@pytest.mark.parametrize(
    ("variables", "hosts", "is_whole"),
    [
        ("", [1], True),
        ("DMLC_NUM_WORKER=2", [1], False),
        ("DMLC_WORKER_ID=1", [1], False),
        ("BYTEPS_LOCAL_SIZE=2", [1], False),
        ("BYTEPS_GLOBAL_RANK=1", [1], False),
        ("DMLC_NUM_WORKER=2", [4], False),  # Each worker has started a job of its own.
        ("DMLC_NUM_WORKER=2 BYTEPS_LOCAL_SIZE=4", [4], False),
        ("DMLC_NUM_WORKER=2", [4, 4], True),
        ("DMLC_NUM_WORKER=1", [4, 4], True),
        ("DMLC_NUM_WORKER=2 BYTEPS_LOCAL_SIZE=4", [4, 1], True),
        ("DMLC_NUM_WORKER=4 DMLC_WORKER_ID=3 BYTEPS_LOCAL_SIZE=1", [4], True),
    ],
)
def test_which_jobs_are_whole(variables, hosts, is_whole):
    request = _variables.read(dict(each.split("=") for each in variables.split()))
    context = SimpleNamespace(size=sum(hosts), node_count=len(hosts), local_size=hosts[0])
    assert request.is_met_by(context) == is_whole


@pytest.mark.skipif(find_spec("tensorpack") is None, reason="only beside TensorFlow 2.15")
def test_tensorpack_s_two_trainers_reach_the_same_weights():
    script = Path(__file__).with_name("patterns") / "tensorpack_trainers.py"
    assert run_python(2, script, deadline=400).succeeded().count("trained alike") == 2
