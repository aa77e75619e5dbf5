import shlex
import socket
import sys

import pytest
from byteps.launcher import launch
from support.jobs import RANKWISE, run
from support.ranks import AWKWARD_WORDS, JOIN, MPICH, column

pytestmark = pytest.mark.once

BPSLAUNCH = RANKWISE.with_name("bpslaunch")
LONE_WORKER = {"DMLC_ROLE": "worker", "DMLC_NUM_WORKER": "1", "DMLC_WORKER_ID": "0"}


@pytest.fixture
def scheduler():
    """The variables that name a scheduler. The test fails if anything connects to it."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        host, port = server.getsockname()
        yield {"DMLC_PS_ROOT_URI": host, "DMLC_PS_ROOT_PORT": str(port), "DMLC_NUM_SERVER": "1"}
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.fixture
def bpslaunch(monkeypatch):
    """Calls it in this process, where it must start nothing, and returns its exit's argument."""

    def call(variables, *command):
        monkeypatch.setattr(launch, "run_job", lambda options: pytest.fail(f"It ran {options}."))
        monkeypatch.setattr(sys, "argv", ["bpslaunch", *command])
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        with pytest.raises(SystemExit) as ending:
            sys.exit(launch.main())
        return ending.value.code

    return call


def test_one_job_with_a_rank_per_entry_no_shell_and_no_scheduler(scheduler):
    source = """
        names = ("BYTEPS_LOCAL_RANK", "BYTEPS_LOCAL_SIZE", "DMLC_WORKER_ID", "PYTHONUNBUFFERED")
        report(variables=[os.environ[name] for name in names], words=sys.argv[1:])
    """
    env = LONE_WORKER | scheduler | {"NVIDIA_VISIBLE_DEVICES": "4,GPU-8f2c,7"}
    env |= {"BYTEPS_FORCE_DISTRIBUTED": "1", "BYTEPS_LOCAL_RANK": "9", "BYTEPS_NUMA_ON": "0"}
    program = MPICH.program(source)
    program[-1] += "import devices; assert devices.initialize(pin=False).size == 3"
    output = run([BPSLAUNCH, *program, *AWKWARD_WORDS], env).succeeded()
    assert sorted(column(output, "variables")) == [[rank, "3", "0", "1"] for rank in "012"]
    assert column(output, "words") == [AWKWARD_WORDS] * 3


def test_a_rank_s_exit_code_is_its_own():
    command = [BPSLAUNCH, "sh", "-c", "exit $((BYTEPS_LOCAL_RANK * 7))"]
    assert run(command, {"NVIDIA_VISIBLE_DEVICES": "0,1", "BYTEPS_NUMA_ON": "0"}).code == 7


@pytest.mark.parametrize(
    ("entries", "ranks"), [(None, 1), ("all", 1), ("", 1), ("3", 1), ("0,1", 2), ("0, 1,2,", 3)]
)
def test_the_number_of_ranks(entries, ranks):
    environ = {} if entries is None else {"NVIDIA_VISIBLE_DEVICES": entries}
    assert launch.plan([sys.executable], environ).hosts == f"localhost:{ranks}"


@pytest.mark.parametrize(("value", "binds"), [("", True), ("1", True), ("0", False)])
def test_binding(value, binds):
    assert launch.plan([sys.executable], {"BYTEPS_NUMA_ON": value}).bind == binds


def test_several_workers_get_a_command_that_rankwise_run_accepts(scheduler, tmp_path):
    env = scheduler | {"DMLC_NUM_WORKER": "2", "NVIDIA_VISIBLE_DEVICES": "0,1,2"}
    output = run([BPSLAUNCH, "touch", "it's run"], LONE_WORKER | env, cwd=tmp_path).failed()
    words = shlex.split(output.splitlines()[-1])
    assert words == ["rankwise", "run", "-n", "6", "-H", "HOST1:3,HOST2:3", "touch", "it's run"]
    assert list(tmp_path.iterdir()) == []
    run([RANKWISE, "run", "--dry-run", *words[2:]], LONE_WORKER | env).succeeded()


@pytest.mark.parametrize(
    ("variables", "options"),
    [
        ({"DMLC_WORKER_ID": "1"}, "-n 4 -H HOST1:2,HOST2:2"),
        (
            {"DMLC_NUM_WORKER": "16", "DMLC_INTERFACE": "eth5"},
            "-n 32 -H 'HOST[1-16]:2' --network-interface eth5",
        ),
        ({"BYTEPS_ENABLE_ASYNC": "1"}, "-n 2 -x BYTEPS_ENABLE_ASYNC=0"),
        (
            {"DMLC_NUM_WORKER": "2", "BYTEPS_ENABLE_ASYNC": "1"},
            "-n 4 -H HOST1:2,HOST2:2 -x BYTEPS_ENABLE_ASYNC=0",
        ),
        (
            {"DMLC_NUM_WORKER": "2", "DMLC_ROLE": "server"},
            "-n 4 -H HOST1:2,HOST2:2 -x DMLC_ROLE=worker",
        ),
    ],
)
def test_refusals_end_with_the_command_to_use(variables, options, bpslaunch):
    message = bpslaunch(variables | {"NVIDIA_VISIBLE_DEVICES": "0,1"}, "python3", "a b.py")
    assert message.endswith(f":\n  rankwise run {options} python3 'a b.py'")
    assert ("only synchronously" in message) == ("BYTEPS_ENABLE_ASYNC" in variables)


@pytest.mark.parametrize("role", ["server", "scheduler"])
def test_a_lone_worker_s_server_and_scheduler_end_at_once(role, bpslaunch, scheduler):
    assert bpslaunch(LONE_WORKER | scheduler | {"DMLC_ROLE": role}, sys.executable) == 0


@pytest.mark.parametrize(
    ("variables", "command", "text"),
    [
        ({"DMLC_NUM_WORKER": "two"}, ["true"], "DMLC_NUM_WORKER='two' is not valid"),
        ({"DMLC_NUM_WORKER": "0"}, ["true"], "Use a whole number, 1 or more"),
        ({"DMLC_WORKER_ID": "-1"}, ["true"], "DMLC_WORKER_ID='-1' is not valid"),
        ({"DMLC_ROLE": "chief"}, ["true"], "Use one of: worker, server, scheduler"),
        ({"BYTEPS_ENABLE_ASYNC": "maybe"}, ["true"], "Use 1 or 0"),
        ({}, [], "No command was given"),
        ({}, ["python train.py > log"], "No shell reads the command"),
        ({}, ["LEVEL=1", "true"], "`env` in front of NAME=VALUE"),
    ],
)
def test_bad_input(variables, command, text, bpslaunch):
    assert text in bpslaunch(variables, *command)


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"},
        {"SM_HOSTS": '["algo-1", "algo-2"]', "SM_CURRENT_HOST": "algo-2"},
    ],
    ids=["srun", "SageMaker"],
)
def test_one_of_several_that_a_launcher_has_started_is_refused(variables):
    command = [BPSLAUNCH, *MPICH.program(JOIN)]
    output = run(command, variables | {"NVIDIA_VISIBLE_DEVICES": "0,1"}).failed()
    assert "each would start a job of its own" in output
