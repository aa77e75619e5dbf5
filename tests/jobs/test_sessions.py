"""TensorFlow 1 Sessions: their suite, their faults, and their devices."""

import re
import socket
import textwrap

import pytest
from simulator import rig
from support.jobs import run_script, several_nodes
from support.suites import cases

HOST = socket.gethostname()

START = """
import os, time, pytest, tensorflow as tf
import collectives, devices
from collectives import allreduce
v1 = tf.compat.v1
v1.disable_eager_execution()
rank = int(os.environ["PMI_RANK"])
"""


def job(ranks, script, env=None):
    return run_script(ranks, START + textwrap.dedent(script), env=env, deadline=180)


@cases("sessions")
def test_two_ranks(case):
    assert "rankwise: warning" not in case.run(2)


@pytest.mark.slow
@pytest.mark.once
@cases("sessions", without=["tracing"])
def test_three_ranks_on_two_nodes(case):
    case.run(3, several_nodes(2) | {"RANKWISE_HIERARCHICAL_ALLREDUCE": "on"})


@pytest.mark.slow
@pytest.mark.once
@cases("sessions")
def test_one_rank(case):
    case.run(None)


def test_stalls_are_reported_once_and_end_the_job():
    script = """
        devices.initialize()
        session = v1.Session()
        sums = {name: allreduce(1, "sum", name=name) for name in ("first", "later", "a", "b")}
        for name in ("first", "later"):  # before and after the Sessions' channel has opened
            collectives.broadcast_object(None)
            time.sleep(4 * rank)
            assert session.run(sums[name]) == 2
        last = collectives.join()
        time.sleep(4 * rank)
        assert session.run(last) == 1
        time.sleep(0.5 * rank)
        with pytest.raises(tf.errors.DeadlineExceededError, match="RANKWISE_TIMEOUT"):
            session.run(sums["ab"[rank]])
        print("caught", flush=True)
        time.sleep(100)
    """
    env = {"RANKWISE_STALL_WARNING": "2", "RANKWISE_TIMEOUT": "7", "RANKWISE_BACKEND": "cpu"}
    output = job(2, script, env).failed()
    for name in ("first", "later", "a"):
        assert output.count(f"warning: allreduce '{name}' has waited 2 s for rank 1.") == 1, output
    assert output.count("warning: join has waited 2 s for rank 1.") == 1, output
    assert "allreduce 'b' has waited" not in output
    assert output.count("error: allreduce 'a' has waited 7 s for rank 1.") == 1
    assert output.count(f"rank 1 ({HOST}): waiting in allreduce 'b'") == 2
    assert output.count("caught") == 2


@pytest.mark.slow
@pytest.mark.once
def test_a_rank_that_leaves_fails_the_others_calls():
    script = """
        def fails(op):
            with pytest.raises(tf.errors.AbortedError, match="'x' cannot finish: rank 1 .* left"):
                session.run(op)
            print("caught", flush=True)

        devices.initialize()
        session = v1.Session()
        unused, used = collectives.new_group([0, 1]), collectives.new_group([0, 1])
        assert session.run([allreduce(1, "sum", group=each) for each in (used, None)]) == [2, 2]
        if rank == 0:
            for group in (unused, used, None):
                fails(allreduce(1, name="x", group=group))
                collectives.broadcast_object(None) if group else None
        else:
            for group in (unused, used):
                group.close()
                collectives.broadcast_object(None)
    """
    output = job(2, script, {"RANKWISE_TIMEOUT": "0"}).failed()
    assert output.count("caught") == 3, output


@pytest.mark.slow
@pytest.mark.once
def test_shutdown_fails_a_run_that_waits_on_another_thread():
    script = """
        from concurrent.futures import ThreadPoolExecutor
        devices.initialize()
        session = v1.Session()
        session.run(allreduce(1))
        waiting = ThreadPoolExecutor().submit(session.run, allreduce(1, name=str(rank)))
        time.sleep(0.5)
        devices.shutdown()
        print("ended with", type(waiting.exception(20)).__mro__[1].__name__, flush=True)
    """
    assert job(2, script).output.count("ended with OpError") == 2


@pytest.mark.slow
@pytest.mark.once
def test_ctrl_c_ends_a_run_whose_names_never_meet():
    script = """
        import signal, sys, threading
        devices.initialize()
        session = v1.Session()
        session.run(allreduce(1))
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(42))
        if rank:
            threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGUSR1]).start()
        time.sleep(0 if rank else 1)
        with pytest.raises(SystemExit if rank else tf.errors.FailedPreconditionError) as raised:
            session.run(allreduce(tf.ones([rank]), name="mismatch"))
        assert not rank or raised.value.code == 42

        threading.Timer(3.5, os.kill, [os.getpid(), signal.SIGINT]).start() if rank else None
        try:
            session.run(allreduce(1, name=str(rank)))
        except KeyboardInterrupt:
            print("caught", "Ctrl-C", flush=True)
            raise
    """
    output = job(2, script, {"RANKWISE_TIMEOUT": "0", "RANKWISE_STALL_WARNING": "1"}).failed()
    assert "caught Ctrl-C" in output
    waits = re.findall(r"warning: allreduce '[01]' has waited (\d) s", output)
    assert len(set(waits)) > 1, "the warning repeats, since no timeout will follow"


ON_DEVICE = """
from simulator import rig

def growing(visible):
    options = v1.GPUOptions(allow_growth=True, visible_device_list=visible)
    config = v1.ConfigProto(allow_soft_placement=True, gpu_options=options)
    if hasattr(config, "pluggable_device_options"):  # which is what the simulated GPU is
        config.pluggable_device_options.CopyFrom(options)
    return config

def check_sums(config, device):
    with tf.Graph().as_default(), v1.Session(config=config) as session:
        with tf.device(device):
            x = v1.placeholder(tf.float32, [64, 64])
            y = allreduce([x * 2.0, 1], "sum", name="y")
            parallel = allreduce(x, "adasum")
            gradient = v1.gradients(y[0] * 3.0, x, colocate_gradients_with_ops=True)[0]
        assert collectives.broadcast_object(rank) == 0
        for step in range(3):
            (total, count), slope = session.run([y, gradient], {x: [[step + rank] * 64] * 64})
            assert (total == 4 * step + 2).all() and count == 2 and (slope == 12).all()
        assert (session.run(parallel, {x: [[2 + 2 * rank] * 64] * 64}) == 3).all()
"""


@pytest.mark.slow
def test_a_session_that_picks_its_own_gpu(tmp_path):
    script = """
        rig.initialize(pin=False)
        check_sums(growing(str(3 - rank)), "/gpu:0")
        assert rig.opened() == [str(3 - rank)]
    """
    output = job(2, ON_DEVICE + textwrap.dedent(script), rig.machine(tmp_path, "cuda")).succeeded()
    assert output.count("go through host memory") == 1


@pytest.mark.slow
def test_a_session_that_sees_all_gpus_and_uses_one(tmp_path):
    script = """
        rig.initialize(pin=False)
        with tf.device(f"/gpu:{rank}"):
            x = v1.placeholder(tf.float32, [2])
            y = x * 2.0
        with tf.device("/cpu:0"):
            rows = tf.IndexedSlices(y, tf.constant([0, 1]))
        fetches = [allreduce(y), allreduce(rows).values, collectives.alltoall(y, [1, 1])[0]]
        graphs = v1.RunMetadata()
        results = v1.Session(config=growing("")).run(
            fetches, {x: [rank, 3]}, v1.RunOptions(output_partition_graphs=True), graphs
        )
        assert [list(each) for each in results] == [[1, 6], [0, 3, 1, 3], [[0, 2], [6, 6]][rank]]
        used = {node.device[-5:] for graph in graphs.partition_graphs for node in graph.node}
        assert used == {"CPU:0", f"GPU:{rank}"}, used
    """
    output = job(2, ON_DEVICE + textwrap.dedent(script), rig.machine(tmp_path, "cuda")).succeeded()
    assert output.count("go through host memory") == 1


@pytest.mark.parametrize("vendor", ["cuda", pytest.param("gaudi", marks=rig.needs_tensorflow_2_15)])
def test_a_pinned_device_uses_the_vendors_transport(vendor, tmp_path):
    script = """
        world = rig.initialize()
        check_sums(None, None)
        launches = rig.count("launches")
        assert launches > 0

        session = v1.Session()
        sums = [allreduce(tf.ones([size]) * 2.0, "sum") for size in (3, 5000)]
        last = collectives.join()
        for total in sums * rank:
            assert set(session.run(total)) == {2}
        assert session.run(last) == 1
        assert rig.count("launches") == launches + 2
        numbers = [tf.constant([3, -2], dtype) for dtype in (tf.float32, tf.bfloat16)]
        others = [allreduce(numbers, op) for op in ("min", "max", "product")]
        for results in session.run(others) if rank else []:
            assert [list(each) for each in results] == [[3, -2]] * 2
        assert session.run(last) == 1
        with pytest.raises(tf.errors.FailedPreconditionError, match="float32 on rank 0; int32"):
            session.run(allreduce(tf.constant([1.0, 1][rank])))
        assert list(session.run(collectives.allgather(tf.ones([rank + 1]) * rank))) == [0, 1, 1]
        assert len(rig.opened()) == 1

        if world.backend == "cuda" and rank == 1:
            with pytest.raises(tf.errors.OpError, match="mapped to multiple"):
                v1.Session(config=v1.ConfigProto())  # whose GPU:0 would be rank 0's
    """
    output = job(2, ON_DEVICE + textwrap.dedent(script), rig.machine(tmp_path, vendor)).succeeded()
    assert "rankwise: warning" not in output
