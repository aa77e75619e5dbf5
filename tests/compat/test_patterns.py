"""Scripts of the kinds that people have, run as they are. The accelerators are simulated."""

import json
import textwrap
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest
from simulator import rig
from support.jobs import MPIEXEC, PYTHON, REPOSITORY, run, run_python, run_script

PATTERNS = Path(__file__).with_name("patterns")
HOROVODRUN = MPIEXEC.with_name("horovodrun")
MPIRUN = MPIEXEC.with_name("mpirun")
DEADLINE = 400


def on_simulator(ranks, env, script, argument, checks, first=""):
    """Runs the line `first`, `script` as the main program, and `checks`, in the same process."""
    source = f"""
        import runpy, sys
        import collectives, devices
        from simulator import rig
        devices.register(rig.backend())
        rig.leave_self_tests_uncounted("launches", "reduced_bytes")
        {first}
        sys.argv[1:] = [{str(argument)!r}]
        runpy.run_path({str(PATTERNS / script)!r}, run_name="__main__")
        world = devices.current()
    """
    program = textwrap.dedent(source) + textwrap.dedent(checks)
    return run_script(ranks, program, env=env, deadline=DEADLINE).succeeded()


@pytest.mark.parametrize(
    "first", ["", pytest.param("import byteps.tensorflow", marks=pytest.mark.exhaustive)]
)
def test_the_transport_follows_the_gpu_that_the_script_left_visible(first, tmp_path):
    checks = """
        assert (world.transport, world.device.index) == ("nccl", world.rank)
        assert rig.opened() == [str(world.rank)]
        assert rig.count("allocated_bytes") < 256 << 20
        assert rig.count("launches") == 1 + (world.rank < 2), "the gradient, and the set's sum"
    """
    machine = rig.machine(tmp_path, "cuda")
    output = on_simulator(3, machine, "own_pinning.py", "visible", checks, first)
    assert "rankwise: warning" not in output


@pytest.mark.slow
@pytest.mark.parametrize(("way", "transport"), [("config", "mpi"), ("config and visible", "nccl")])
def test_pinning_through_a_session_config(way, transport, tmp_path):
    checks = f"""
        assert (world.transport, rig.opened()) == ({transport!r}, [str(world.rank)])
        assert rig.count("reduced_bytes") == {8 if transport == "nccl" else 0}
        assert rig.count("allocated_bytes") < 256 << 20
    """
    output = on_simulator(2, rig.machine(tmp_path, "cuda"), "own_pinning.py", way, checks)
    assert output.count("rankwise: warning") == (transport == "mpi")


@pytest.mark.slow
def test_two_gpus_per_rank_in_turn_and_no_pinning(tmp_path):
    checks = """
        import horovod.tensorflow as hvd, tensorflow as tf
        from support.models import network, samples
        assert world.transport == "mpi"

        model = network(0)
        model.compile(hvd.DistributedOptimizer(tf.keras.optimizers.SGD()), "mse")
        model._jit_compile = True  # as Keras 3 sets it beside a real GPU
        model.fit(*samples(4, world.rank), verbose=0)
        collectives.training.check_replicas(model.trainable_variables)
    """
    output = on_simulator(2, rig.machine(tmp_path, "cuda"), "own_pinning.py", "scopes", checks)
    assert output.count("has not left exactly one accelerator visible") == 1
    assert output.count("XLA compilation is turned off") == 1


@rig.needs_tensorflow_2_15
def test_gaudi(tmp_path):
    env = rig.machine(tmp_path, "gaudi") | {"HOROVOD_HIERARCHICAL_ALLREDUCE": "1"}
    checks = """
        assert (world.backend, world.transport) == ("gaudi", "hccl")
        assert len(rig.opened()) == 1 and rig.count("reduced_bytes") == 4
    """
    on_simulator(2, env, "gaudi.py", tmp_path, checks)


@pytest.mark.parametrize(
    ("launcher", "ranks", "variants", "env"),
    [
        pytest.param(
            [HOROVODRUN, "-np", 4, "-H", "localhost:4"],
            4,
            ["plain"],
            {},
            id="horovodrun",
            marks=[pytest.mark.once, pytest.mark.slow],
        ),
        pytest.param(
            [MPIRUN, "-np", 2],
            2,
            ["mixed", "xla", "mixed+xla"],
            {},
            id="mpirun",
            marks=pytest.mark.slow,
        ),
        pytest.param([], 1, ["plain"], {}, id="no launcher"),
        pytest.param(
            [MPIRUN, "-np", 2],
            2,
            ["mixed+xla"],
            {"TF_USE_LEGACY_KERAS": "1"},
            id="tf_keras",
            marks=[
                pytest.mark.slow,
                pytest.mark.skipif(find_spec("tf_keras") is None, reason="only beside Keras 3"),
            ],
        ),
    ],
)
def test_keras_mnist(launcher, ranks, variants, env, tmp_path):
    command = [*launcher, PYTHON, PATTERNS / "keras_mnist.py", *variants]
    env = env | {"PYTHONPATH": str(REPOSITORY / "examples")}
    output = run(command, env=env, cwd=tmp_path, deadline=DEADLINE).succeeded()

    assert output.count("Epoch 2: warm-up has ended") == len(variants)
    for variant in variants:
        reports = [json.loads(path.read_text()) for path in tmp_path.glob(f"{variant}.*.json")]
        assert reports == [reports[0]] * ranks
        assert reports[0]["accuracy"] > 0.8
        assert reports[0]["last rate"] == pytest.approx(0.005 * ranks)
        assert reports[0]["is compiled"] == ("xla" in variant)
        assert len(list(tmp_path.glob(f"{variant}-?.keras"))) == 3


@pytest.mark.slow
def test_a_traced_step_that_broadcasts_after_its_first_batch():
    output = run_python(2, PATTERNS / "custom_step.py", deadline=DEADLINE).succeeded()
    assert output.count("trained alike") == 2


def test_tensorflow_1_graphs():
    output = run_python(2, PATTERNS / "tf1_graphs.py", deadline=DEADLINE).succeeded()
    assert output.count("sessions passed") == 2
    has_estimator = version("tensorflow-cpu").startswith("2.15.")
    assert output.count("Estimator and Keras passed") == 2 * has_estimator
