import json
import sys

import pytest
from simulator import rig
from support.jobs import RANKWISE, run

from devices import workers

CRASH = "import os, signal\nprint('loading a plugin', flush=True)\nsignal.raise_signal(11)\n"


def doctor(*arguments, ranks=None, **options):
    launcher = [RANKWISE, "run", "-n", ranks] if ranks else []
    return run([*launcher, RANKWISE, "doctor", *arguments], **options)


@pytest.fixture
def crashing_tensorflow(tmp_path):
    folder = rig.machines.write(tmp_path / "broken", **{"tensorflow.py": CRASH})
    return {"PYTHONPATH": str(folder)}


@pytest.mark.slow
@pytest.mark.once
def test_the_preview_comes_true_on_a_simulated_gpu(tmp_path):
    timeline = tmp_path / "timeline.json"
    timeline.write_text("of a real job")
    env = rig.machine(tmp_path, "cuda")
    env |= {"CUDA_VISIBLE_DEVICES": "3,1", "RANKWISE_TIMELINE": str(timeline)}
    alone = json.loads(doctor("-n", 2, "--json", env=env).succeeded())
    job = json.loads(doctor("--json", ranks=2, env=env).succeeded())

    assert alone["preview"] == job["ranks"]
    uuids = [rank["device"]["uuid"] for rank in job["ranks"]]
    assert uuids == [f"GPU-{rig.uuid_of(card)}" for card in (3, 1)]
    assert (alone["launcher"], "MPICH" in job["launcher"]) == (None, True)
    for report in (alone, job):
        assert (report["ok"], report["allreduce_verified"], report["warnings"]) == (True, True, [])
        assert {"Python", "TensorFlow", "Keras", "MPI", "nccl"} <= set(report["versions"])
        assert report["routes"]["float32"].startswith("nccl")
        assert "as a float32 sum" in report["routes"]["float16"]
        assert report["routes"]["int32"].startswith("mpi")
        levels = {each["part"]: each["level"] for each in report["evidence"]}
        assert levels["cuda backend"] == levels["nccl transport"] == "run against a simulator"
    assert "stays on the device" in job["routes"]["float32"]
    assert timeline.read_text() == "of a real job"


@rig.needs_tensorflow_2_15
@pytest.mark.parametrize(
    ("vendor", "ranks", "phrases"),
    [
        ("gaudi", 2, ["habana-tensorflow", "hccl, stays on the device", "over 2 ranks gave the"]),
        ("xpu", None, ["oneccl cannot be loaded", "run against the real library, on a CPU"]),
    ],
)
def test_intels_simulated_devices(vendor, ranks, phrases, tmp_path):
    env = rig.machine(tmp_path, vendor, "A,A")
    use_its_sysfs = "import devices; from simulator import rig; devices.register(rig.backend())"
    (tmp_path / "site/sitecustomize.py").write_text(use_its_sysfs)
    output = doctor(ranks=ranks, env=env).succeeded()
    assert [vendor, "ready,", "chosen"] in [line.split() for line in output.splitlines()]
    assert [phrase for phrase in phrases if phrase not in output] == []


@pytest.mark.once
def test_it_survives_everything_being_broken_at_once(tmp_path, crashing_tensorflow):
    (tmp_path / "devices.py").write_text("raise RuntimeError('my own devices')")
    env = crashing_tensorflow | {"MPI4PY_LIBMPI": "/nowhere"}
    for name in ("horovod", "rankwise-horovod"):
        rig.machines.add_distribution(tmp_path / "broken", name, "0.28.1")
    command = [sys.executable, "-m", "rankwise"]  # which imports from the current folder
    outcome = run([*command, "doctor", "-n", 2], env=env, cwd=tmp_path)
    assert outcome.code == 1
    problems = outcome.output.partition("\nProblems\n")[2]
    assert f"{tmp_path}/devices.py shadows Rankwise's `devices` package" in problems
    assert "Importing TensorFlow crashed the process: Segmentation fault" in problems
    assert "Horovod and rankwise-horovod are both installed" in problems
    assert "| loading a plugin" in problems
    assert "pip install mpich" in problems
    assert "ready, chosen" in outcome.output
    assert "Traceback" not in outcome.output

    assert "devices.py shadows" in run([*command, "run", "true"], cwd=tmp_path).failed()


@pytest.mark.once
def test_one_rank_needs_no_mpi_and_leaves_no_timeline(tmp_path):
    env = {"MPI4PY_LIBMPI": "/nowhere", "RANKWISE_TIMELINE": "timeline.json"}
    report = json.loads(doctor("--json", env=env, cwd=tmp_path).succeeded())
    assert list(tmp_path.iterdir()) == []
    assert report["versions"]["MPI"] == "none"
    assert "`rankwise run` would fail" in report["warnings"][0]


@pytest.mark.slow
@pytest.mark.once
def test_a_crash_on_one_rank_is_told_once_by_the_first(crashing_tensorflow):
    broken = f'[ "$PMI_RANK" = 0 ] || export PYTHONPATH={crashing_tensorflow["PYTHONPATH"]}'
    rank = ["sh", "-c", f"{broken}; exec {RANKWISE} doctor"]
    output = run([RANKWISE, "run", "-n", 2, *rank]).failed()
    assert output.count("Importing TensorFlow crashed") == 1
    assert "On rank 1: Importing TensorFlow crashed" in output
    assert "on rank 0; none on rank 1" in output
    assert output.count("A job would not start.") == 1


@pytest.mark.once
@pytest.mark.parametrize("rank", [0, 1])
def test_a_launcher_that_mpi_does_not_know(rank, crashing_tensorflow):
    env = crashing_tensorflow | {"RANK": str(rank), "WORLD_SIZE": "2"}
    output = doctor(env=env).failed()
    assert "torchrun" in output.rpartition("Problems" if rank == 0 else "On rank 1: ")[2]
    assert ("Versions" in output) == (rank == 0)


@pytest.mark.once
def test_a_child_of_a_rank_does_not_take_its_place(crashing_tensorflow):
    parent = json.dumps({"pid": 1, "rank": 1, "size": 2})
    env = crashing_tensorflow | {"PMI_RANK": "1", "PMI_SIZE": "2", workers._MARKER: parent}
    output = doctor(env=env).failed()
    assert "Versions" in output
    assert "A rank of a running job started this process" in output
