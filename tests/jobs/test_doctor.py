import json
import sys

import pytest
from simulator import rig
from support.jobs import RANKWISE, REPOSITORY, run, run_python, with_entry_points

from devices.runtime import children

CRASH = "import os, signal\nprint('loading a plugin', flush=True)\nsignal.raise_signal(11)\n"

# Each fault strikes one size that a check uses, so the transport is right for anything else.
FAULTY_TRANSPORTS = """
import ctypes, signal, time
import collectives, devices, numpy as np
from example_plugin import PickleTransport

COMPUTED, TRANSPOSED, MATRIX, FIRST_KERNEL = 509 * 515, 3 * 5 * 16 * 32, 24 * 40, 3 * 5 * 4 * 8
seen = {}

def results(buffers, count):
    for each in buffers:
        if each.count * np.dtype(each.dtype).itemsize == 4 * count:
            yield np.frombuffer((ctypes.c_float * count).from_address(each.recv), np.float32)

class Faulty(PickleTransport):
    name = "faulty"

    def connect(self):
        collectives.allreduce = allreduce

    def allreduce(self, buffers, op, stream):
        super().allreduce(buffers, op, stream)
        for values in results(buffers, FIRST_KERNEL):
            values[:] = values.reshape(3, 5, -1).swapaxes(0, 1).ravel()
        for values in results(buffers, TRANSPOSED) if self.team.rank == 1 else ():
            values[:] = values[::-1]

    def broadcast(self, buffers, root, stream):
        super().broadcast(buffers, root, stream)
        for values in results(buffers, COMPUTED):
            values[:] = seen.setdefault("stale", values.copy())
        if self.team.rank == 1 and list(results(buffers, MATRIX)) and "error" not in seen:
            seen["error"] = True
            raise OSError("the cable is loose")

# An error outside the transport, of which the core cannot tell the rank that waits.
def allreduce(values, op, original=collectives.allreduce):
    if devices.rank() == 1 and getattr(values, "shape", None) == (509, 515):
        seen["calls"] = seen.get("calls", 0) + 1
        if seen["calls"] == 4:
            raise MemoryError("the device is full")
    return original(values, op)

class Crashing(PickleTransport):
    name = "crashing"

    def broadcast(self, buffers, root, stream):
        if self.team.rank == 1 and list(results(buffers, COMPUTED)):
            signal.raise_signal(signal.SIGSEGV)
        super().broadcast(buffers, root, stream)

class Stuck(PickleTransport):
    name = "stuck"

    def broadcast(self, buffers, root, stream):
        if list(results(buffers, COMPUTED)):
            if self.team.rank == 1:
                raise OSError("the cable is loose")
            time.sleep(600)
        super().broadcast(buffers, root, stream)
"""

# The simulated driver ignores every request to wait, once the job has started.
SKIPPING_WAITS = """
import devices
from simulator import rig

def initialize(original=devices.initialize):
    original()
    rig.set_value("skip_waits", 1)

devices.initialize = initialize
"""


def doctor(*arguments, ranks=None, **options):
    return run_python(ranks, RANKWISE, "doctor", *arguments, **options)


def faulty(folder, name):
    (folder / "faulty.py").write_text(FAULTY_TRANSPORTS)
    env = with_entry_points(folder, f"[rankwise.transports]\n{name} = faulty:{name.title()}")
    path = f"{env['PYTHONPATH']}:{REPOSITORY}/examples/plugin"
    return {"PYTHONPATH": path, "RANKWISE_TRANSPORT": name}


def first_json(output):
    """The launcher adds a line about a job that has failed."""
    return json.JSONDecoder().raw_decode(output, output.index("{"))[0]


def checks_of(report, outcome):
    return {
        (each["name"], each["mode"]): each["findings"]
        for each in report["checks"]
        if each["outcome"] == outcome
    }


@pytest.fixture
def crashing_tensorflow(tmp_path):
    folder = rig.machines.write(tmp_path / "broken", **{"tensorflow.py": CRASH})
    return {"PYTHONPATH": str(folder)}


def test_every_check_passes_on_the_cpu():
    report = json.loads(doctor("--json", ranks=2).succeeded())
    assert [each["outcome"] for each in report["checks"]] == ["passed"] * 15


@pytest.mark.once
def test_each_fault_fails_its_own_checks_and_hides_no_other(tmp_path):
    report = first_json(doctor("--json", ranks=2, env=faulty(tmp_path, "faulty")).failed())
    assert (report["ok"], report["allreduce_verified"], report["problems"]) == (False, True, [])
    failed = checks_of(report, "failed")
    assert len(failed) + len(checks_of(report, "passed")) == 15

    for mode in ("eager", "tf.function", "XLA"):
        [stale] = failed.pop(("broadcast of computed tensors", mode))
        assert stale["ranks"] == [0, 1]
        assert stale["text"].startswith("In round 2" if mode == "eager" else "In round 1")
        [permuted] = failed.pop(("allreduce of transposed tensors", mode))
        assert permuted["ranks"] == [1]
        assert "their order is wrong" in permuted["text"]
    for mode, programs in (("tf.function", 1), ("XLA", 2)):
        findings = failed.pop(("gradients of a convnet", mode))
        assert [each["ranks"] for each in findings] == [[0, 1]] * programs
        assert all("the first Conv2D kernel has" in each["text"] for each in findings)
    waited, raised = failed.pop(("broadcast of transposed tensors", "eager"))
    assert (waited["ranks"], raised["ranks"]) == ([0], [1])
    assert "the cable is loose" in raised["text"]
    waited, raised = failed.pop(("allreduce of computed tensors", "eager"))
    assert "rank 1" in waited["text"]
    assert raised == {"ranks": [1], "text": "MemoryError: the device is full"}
    assert failed == {}


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.parametrize(
    ("transport", "phrase"),
    [("crashing", "On rank 1: It crashed the process"), ("stuck", "the cable is loose")],
)
def test_a_check_that_ends_a_rank_keeps_the_report(transport, phrase, tmp_path):
    output = doctor("--timeout", 600, ranks=2, env=faulty(tmp_path, transport)).failed()
    assert output.count("Versions") == 1
    assert phrase in output.partition("- broadcast of computed tensors, eager\n")[2], output
    assert [output.count(f"  {each}\n") for each in ("passed", "failed", "not run")] == [2, 1, 12]


@pytest.mark.slow
@pytest.mark.once
def test_a_transfer_that_does_not_wait_for_the_device_is_noticed(tmp_path):
    env = rig.machine(tmp_path, "cuda", "A,A")
    (tmp_path / "site/sitecustomize.py").write_text(SKIPPING_WAITS)
    report = first_json(doctor("--json", ranks=2, env=env).failed())
    assert set(checks_of(report, "failed")) >= {
        (f"{collective} of computed tensors", mode)
        for collective in ("allreduce", "broadcast")
        for mode in ("eager", "tf.function")
    }


@pytest.mark.slow
@pytest.mark.once
def test_the_preview_comes_true_on_a_simulated_gpu(own_machine, tmp_path):
    timeline = tmp_path / "timeline.json"
    timeline.write_text("of a real job")
    env = rig.machine(tmp_path, "cuda")
    env |= {"CUDA_VISIBLE_DEVICES": "3,1", "RANKWISE_TIMELINE": str(timeline)}
    alone = json.loads(doctor("-n", 2, "--json", env=env).succeeded())
    # The preview includes the cores, which the job gets only if no other job holds them.
    command = [*own_machine, RANKWISE, "run", "-n", 2, RANKWISE, "doctor", "--json"]
    job = json.loads(run(command, env).succeeded())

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
    assert (len(alone["checks"]), len(checks_of(job, "passed"))) == (1, 10)
    skipped = checks_of(job, "skipped")
    assert [mode for _, mode in skipped] == ["XLA"] * 5
    assert all("cannot compile for this device" in each["text"] for [each] in skipped.values())
    assert timeline.read_text() == "of a real job"


@rig.needs_tensorflow_2_15
@pytest.mark.parametrize(
    ("vendor", "ranks", "phrases"),
    [
        (
            "gaudi",
            2,
            [
                "habana-tensorflow",
                "hccl, stays on the device",
                "10 checks passed, and 5",
                "hccl, which XLA cannot call",
            ],
        ),
        ("xpu", None, ["pip install ./plugins/xpu/shim", "run against the real library, on a CPU"]),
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
    for name in ("horovod", "rankwise-horovod", "byteps", "rankwise-byteps"):
        rig.machines.add_distribution(tmp_path / "broken", name, "0.28.1")
    command = [sys.executable, "-m", "rankwise"]  # which imports from the current folder
    outcome = run([*command, "doctor", "-n", 2], env=env, cwd=tmp_path)
    assert outcome.code == 1
    problems = outcome.output.partition("\nProblems\n")[2]
    assert f"{tmp_path}/devices.py shadows Rankwise's `devices` package" in problems
    assert "Importing TensorFlow crashed the process: Segmentation fault" in problems
    assert "Horovod and rankwise-horovod are both installed" in problems
    assert "`pip uninstall byteps rankwise-byteps`" in problems
    assert "| loading a plugin" in problems
    assert "pip install mpich" in problems
    assert "ready, chosen" in outcome.output
    assert "Traceback" not in outcome.output

    assert "devices.py shadows" in run([*command, "run", "true"], cwd=tmp_path).failed()


@pytest.mark.once
def test_one_rank_needs_no_mpi_and_leaves_no_timeline(tmp_path):
    env = {"MPI4PY_LIBMPI": "/nowhere", "RANKWISE_TIMELINE": "timeline.json"}
    report = json.loads(doctor("--json", env=env, cwd=tmp_path, fresh=True).succeeded())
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
    output = doctor(env=env, fresh=True).failed()
    assert "torchrun" in output.rpartition("Problems" if rank == 0 else "On rank 1: ")[2]
    assert ("Versions" in output) == (rank == 0)


@pytest.mark.once
def test_a_child_of_a_rank_does_not_take_its_place(crashing_tensorflow):
    parent = json.dumps({"pid": 1, "rank": 1, "size": 2})
    env = crashing_tensorflow | {"PMI_RANK": "1", "PMI_SIZE": "2", children._MARKER: parent}
    output = doctor(env=env, fresh=True).failed()
    assert "Versions" in output
    assert "A rank of a running job started this process" in output
