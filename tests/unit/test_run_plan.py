"""What `rankwise run` would execute. The hosts here do not exist, and nothing is started."""

import os
import re
import socket
import subprocess
import sys
from ipaddress import IPv4Address
from pathlib import Path
from unittest import mock

import pytest

import devices
from devices import ConfigurationError
from devices.hardware import registry
from rankwise.run import network, probe
from rankwise.run.mpiexec import Mpiexec, starter
from rankwise.run.options import RunOptions
from rankwise.run.plan import plan_launch
from rankwise.run.rank.config import RankConfig

TWO_HOSTS = "localhost:1,far.invalid:1"
VENDORS = ("MPICH", "Intel MPI", "Open MPI")
SLURM = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "a.invalid,b.invalid", "SLURM_NTASKS": "4"}


class Cards(devices.Backend):
    name, priority, pin = "cards", 999, None
    variable_prefixes, device_masks = ("CARDS_",), ("CARDS_MASK",)

    def probe(self, requested):
        visible = os.environ.get("CARDS", "0,1,2").split(",")
        found = tuple(devices.Device(self.name, int(index)) for index in visible)
        return devices.Verdict(devices.Status.READY, devices=found)

    def launch_environment(self, memory_growth):
        return {"CARDS_ALLOCATOR": "growing"}

    def network_environment(self, interfaces):
        return {"CARDS_NETWORK": "+".join(interfaces)}


@pytest.fixture(autouse=True)
def _three_cards(monkeypatch):
    """A new Python would know no such cards, and take time. test_run_probe.py tests the child."""

    def look_here(question, variables):
        with mock.patch.dict(os.environ, variables, clear=True):
            return probe.look(question)

    monkeypatch.setattr(probe, "look_from_child", look_here)
    monkeypatch.setattr(registry, "_registered", {"cards": Cards()})


def plan(environ=None, vendor="MPICH", command=(sys.executable,), **options):
    return plan_launch(RunOptions(command, **options), environ or {}, Mpiexec(Path("m"), vendor))


def after(option, planned):
    return planned.arguments[planned.arguments.index(option) + 1]


def host_file(planned):
    return planned.arguments[
        planned.arguments.index(starter.__file__) + 2 : planned.arguments.index("--")
    ]


def forwarded(environ, **options):
    return environ.keys() & after("-genvlist", plan(environ, hosts=TWO_HOSTS, **options)).split(",")


def rank_config(planned):
    return RankConfig.from_arguments(planned.arguments[planned.arguments.index("-c") + 2 :])


def test_one_rank_per_accelerator():
    assert after("-n", plan()) == "3"
    assert after("-n", plan(exports=["CARDS=0,2"])) == "2"
    assert after("-n", plan(backend="cpu")) == "1"
    listed = after("-hosts", plan(hosts="localhost,far.invalid"))
    assert listed == f"{socket.gethostname()}:3,far.invalid:3"


def test_a_login_node_needs_neither_the_hardware_nor_the_program():
    planned = plan(hosts="far.invalid:8", backend="gaudi", command=["only-there"])
    assert (after("-n", planned), planned.environment["RANKWISE_BACKEND"]) == ("8", "gaudi")


def test_what_other_hosts_get():
    names = ["PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "HOROVOD_X", "HCCL_X", "CUDA_DEVICE_ORDER"]
    names += ["BYTEPS_ENABLE_ASYNC"]
    names += ["ITEX_X", "CARDS_X"]
    masks = {"CUDA_VISIBLE_DEVICES": "1", "HLS_MODULE_ID": "2", "CARDS_MASK": "3"}
    others = ["ZE_AFFINITY_MASK", "AWS_SECRET_ACCESS_KEY", "_RANKWISE_X", "PMI_FD"]
    environ = dict.fromkeys(names + others, "secret") | masks
    expected = {*names, "ZE_AFFINITY_MASK", "PYTHONUNBUFFERED", "CARDS_ALLOCATOR"}

    hydra = plan(environ, hosts=TWO_HOSTS, exports=["ZE_AFFINITY_MASK"])
    assert set(after("-genvlist", hydra).split(",")) == expected
    assert set(hydra.environment) == expected | {"AWS_SECRET_ACCESS_KEY"}
    assert rank_config(hydra).masks_by_host == {socket.gethostname(): masks}
    assert "secret" not in " ".join(hydra.arguments), "anyone can read a command line"

    words = plan(environ, "Open MPI", hosts=TWO_HOSTS, exports=["ZE_AFFINITY_MASK"]).arguments
    assert {words[i + 1] for i, word in enumerate(words) if word == "-x"} == expected
    assert plan(environ).environment.items() >= masks.items()


CREDENTIALS = {
    **dict.fromkeys(
        [
            *("NVIDIA_API_KEY", "NVIDIA_APIKEY", "NVIDIA_API_KEY_2", "NVIDIA_NGC_KEY"),
            *("HABANA_ARTIFACTORY_PASSWORD", "PYTHON_GITLAB_PRIVATE_TOKEN"),
            *("HOROVOD_SECRET_KEY", "KERAS_CREDENTIALS", "ONEAPI_AUTH_TOKEN"),
            *("TF_TOKEN_app_terraform_io", "TF_VAR_password", "TF_VAR_db", "TF_CLI_ARGS_init"),
            *("TF_HTTP_USERNAME", "TF_ENCRYPTION", "TF_CLOUD_ORGANIZATION"),
            *("TF_REATTACH_PROVIDERS", "TF_LOG", "TF_WORKSPACE"),
        ],
        "x",
    ),
    "PYTHON_INDEX": "https://me:x@index.invalid/simple",
}
SETTINGS = dict.fromkeys(
    [
        *("NCCL_IB_PKEY", "UCX_IB_PKEY", "FI_CXI_PROV_KEY_CACHE", "HOROVOD_MAX_TOKENS"),
        *("TF_CPP_MIN_LOG_LEVEL", "TF_CUDNN_WORKSPACE_LIMIT_IN_MB"),
        *("TF_ENABLE_ONEDNN_OPTS", "TF_CONFIG", "ITEX_LAYOUT_PASS"),
        *("NVIDIA_TF32_OVERRIDE", "HBN_TF_GRAPH_DUMP", "LOG_LEVEL_ALL", "ENABLE_CONSOLE"),
    ],
    "http://host.invalid:80/a@b",
)


def test_credentials_go_to_other_hosts_only_when_asked_for():
    assert forwarded(CREDENTIALS | SETTINGS) == SETTINGS.keys()
    assert forwarded(CREDENTIALS, exports=["TF_VAR_db"]) == {"TF_VAR_db"}
    assert forwarded(CREDENTIALS, forward_all=True) == CREDENTIALS.keys()


def test_forward_all_leaves_out_what_describes_this_host():
    own = [
        *("HOSTNAME", "OLDPWD", "SHLVL", "BASH_FUNC_module%%", "SSH_AUTH_SOCK", "DISPLAY"),
        *("XDG_RUNTIME_DIR", "USER", "SLURMD_NODENAME", "SLURM_NODEID", "SLURM_CPUS_ON_NODE"),
        *("PBS_NODENUM", "CUDA_VISIBLE_DEVICES", "CARDS_MASK", "ROCR_VISIBLE_DEVICES"),
        *("NVIDIA_DRIVER_CAPABILITIES", "_HOROVOD_SECRET_KEY"),
    ]
    shared = {"DATA_DIR", "SEED", "HOME", "SLURM_ARRAY_TASK_ID", "http_proxy"}
    assert forwarded(dict.fromkeys([*own, *shared], "1"), forward_all=True) == shared


@pytest.mark.parametrize("vendor", VENDORS)
def test_one_machine_uses_loopback_unless_the_user_chooses_a_network(vendor):
    def is_confined(environ=None, **options):
        variables = plan(environ, vendor, **options).environment
        return "loopback" in variables.get("LD_PRELOAD", "")

    variables = plan({"UCX_NET_DEVICES": "own", "LD_PRELOAD": "own.so"}, vendor).environment
    expected = {"NCCL_SOCKET_IFNAME": "=lo", "HCCL_SOCKET_IFNAME": "lo", "CCL_KVS_IFACE": "lo"}
    expected |= {"CARDS_NETWORK": "lo", "FI_TCP_IFACE": "lo", "UCX_NET_DEVICES": "own"}
    assert variables.items() >= expected.items()
    assert variables["LD_PRELOAD"].startswith("own.so:")
    assert is_confined(hosts="localhost:2")
    assert is_confined(network_interfaces=["127.0.0.0/8"])
    assert not is_confined(hosts=TWO_HOSTS)
    assert not is_confined(mpi_args="-hostfile hosts")
    assert not is_confined({"I_MPI_HYDRA_IFACE": "ib0"})


@pytest.mark.parametrize(
    ("given", "per_node"),
    [
        ({"SLURM_GPUS_PER_TASK": "1", "SLURM_GPU_BIND": "closest"}, "2"),
        ({"SLURM_GPUS_PER_TASK": "a100:2", "SRUN_CPUS_PER_TASK": "8"}, "a100:4"),
        ({"SLURM_TRES_PER_TASK": "cpu:8,gres/gpu:1"}, "2"),
        ({"SLURM_TRES_PER_TASK": "cpu=8,gres/gpu:h100=3"}, "h100:6"),
        ({"SLURM_TRES_PER_TASK": "cpu=8"}, None),
    ],
)
def test_a_daemon_gets_the_gpus_of_all_tasks_on_its_node(given, per_node):
    variables = plan(SLURM | {"SLURM_TASKS_PER_NODE": "2(x2)"} | given).environment
    assert variables.get("SLURM_GPUS_PER_NODE") == per_node
    assert given.keys().isdisjoint(variables)


def test_uneven_gpus_per_task_need_a_newer_slurm():
    environ = SLURM | {"SLURM_TASKS_PER_NODE": "3,1", "SLURM_GPUS_PER_TASK": "1"}
    with pytest.raises(ConfigurationError, match="Allocate with --ntasks-per-node"):
        plan(environ)
    environ["HYDRA_LAUNCHER_EXTRA_ARGS"] = "--external-launcher"
    assert plan(environ).environment.items() >= environ.items()
    assert plan(environ, ssh_port=22).environment["HYDRA_LAUNCHER_EXTRA_ARGS"] == "-p 22"


def test_a_leading_tilde_is_the_home_folder(tmp_path):
    (tmp_path / "hosts").write_text("far.invalid")
    paths = {"hostfile": Path("~/hosts"), "ssh_identity_file": Path("~/hosts")}
    planned = plan({"HOME": str(tmp_path)}, output_directory=Path("~/logs"), **paths)
    assert planned.environment["HYDRA_LAUNCHER_EXTRA_ARGS"] == f"-i {tmp_path}/hosts"
    assert rank_config(planned).output_directory == f"{tmp_path}/logs"
    planned = plan(output_directory=Path("~no such user"))
    assert rank_config(planned).output_directory == f"{Path.cwd()}/~no such user"


@pytest.mark.parametrize(
    ("vendor", "variable"), [("Intel MPI", "I_MPI_PIN"), ("MVAPICH", "MV2_ENABLE_AFFINITY")]
)
def test_the_librarys_own_binding_is_off_unless_the_user_asks_for_it(vendor, variable):
    planned = plan(vendor=vendor)
    assert (planned.environment[variable], rank_config(planned).bind) == ("0", True)
    planned = plan({variable: "1"}, vendor)
    assert (planned.environment[variable], rank_config(planned).bind) == ("1", False)
    assert variable not in plan(vendor=vendor, mpi_args="-bind-to core").environment


@pytest.mark.parametrize("mpi_args", ["--bind-to socket", "-bind-to=core", "--map-by node:PE=4"])
def test_binding_in_mpi_args_replaces_ours(mpi_args):
    planned = plan(vendor="Open MPI", mpi_args=mpi_args)
    assert "none" not in planned.arguments
    assert mpi_args.split()[0] in planned.arguments
    assert not rank_config(planned).bind


def test_a_scheduler_needs_no_ssh():
    environ = {"SSHD_PORT": " 3022 "}
    assert plan(environ, hosts=TWO_HOSTS).environment["HYDRA_LAUNCHER_EXTRA_ARGS"] == "-p 3022"
    environ |= {"LSB_JOBID": "7", "LSB_MCPU_HOSTS": "localhost 1 far.invalid 1"}
    assert "-launcher" not in plan(environ).arguments
    assert "-launcher" not in plan(environ, hosts="far.invalid").arguments
    for options in ({"ssh_port": 22}, {"hosts": "me@far.invalid"}, {"hosts": "far-ib.invalid"}):
        assert after("-launcher", plan(environ, **options)) == "ssh"


def test_intel_mpi_is_told_the_schedulers_launcher(tmp_path):
    def launcher(environ):
        return plan(environ, "Intel MPI").environment.get("I_MPI_HYDRA_BOOTSTRAP")

    (file := tmp_path / "hosts").write_text("far.invalid 2 all.q@far.invalid UNDEFINED\n")
    assert launcher({"PE_HOSTFILE": str(file)}) == "sge"
    file.write_text("far.invalid\n")
    assert launcher({"PBS_NODEFILE": str(file)}) is None


def test_intel_mpi_has_its_own_way_to_count_ranks_per_host():
    even = plan(vendor="Intel MPI", hosts="a.invalid:2,b.invalid:2")
    assert (after("-hosts", even), after("-ppn", even)) == ("a.invalid,b.invalid", "2")
    uneven = plan(vendor="Intel MPI", hosts="me@a.invalid:3,[fd00::1]:2")
    assert host_file(uneven) == ["me@a.invalid:3", "fd00::1", "fd00::1"]


def test_users_and_ipv6_addresses():
    assert host_file(plan(hosts="me@a.invalid:2,b.invalid")) == [
        "a.invalid:2 user=me",
        "b.invalid:1",
    ]
    assert after("--host", plan(vendor="Open MPI", hosts="a.b@c.invalid")) == "a.b@c.invalid:1"
    assert host_file(plan(vendor="Open MPI", hosts="me@[fd00::1]:2")) == ["me@fd00::1 slots=2"]
    with pytest.raises(ConfigurationError, match=r"cannot read the user of a\.b@fd00::1"):
        plan(vendor="Open MPI", hosts="a.b@[fd00::1]:2")


@pytest.mark.parametrize("vendor", VENDORS)
def test_thousands_of_long_names_fit_into_a_command(vendor):
    names = [f"pi-worker-{i}.pi.default.svc.invalid" for i in range(4000)]
    hosts = ",".join(f"{name}:{1 + i % 2}" for i, name in enumerate(names))
    planned = plan(vendor=vendor, hosts=hosts)
    listed = re.findall(r"pi-worker[^:]+:\d", " ".join(planned.arguments))
    assert listed == [f"{host.name}:{host.slots}" for host in planned.hosts]
    given = hosts.split(",")
    assert listed == (given[::2] + given[1::2] if vendor == "MPICH" else given)
    subprocess.run(["true", *planned.supervised_arguments], env=planned.environment, check=True)


def test_a_command_past_the_kernels_limit_is_refused():
    with pytest.raises(ConfigurationError, match="raise `ulimit -s`"):
        plan(command=[sys.executable, "x" * os.sysconf("SC_ARG_MAX")])


def test_a_long_command_is_split_below_the_kernels_limit():
    command = [sys.executable, *(f"shard-{i}.tfrecord" for i in range(20_000))]
    planned = plan(command=command)
    assert max(map(len, planned.arguments)) < 128 << 10
    assert rank_config(planned).command == command


def test_which_interface_setting_wins():
    environ = {"HOROVOD_GLOO_IFACE": "127.1.2.3/8", "NCCL_SOCKET_IFNAME": "ib"}
    given = rank_config(plan(environ))
    assert (given.interfaces, given.kept_variables) == (["127.0.0.0/8"], ["NCCL_SOCKET_IFNAME"])
    given = rank_config(plan(environ, network_interfaces=["lo, eth9"], exports=["CCL_KVS_IFACE=a"]))
    assert (given.interfaces, given.kept_variables) == (["lo", "eth9"], ["CCL_KVS_IFACE"])


@pytest.mark.parametrize(
    ("interfaces", "passed"),
    [
        ("lo", True),
        ("127.0.0.0/8,10.0.0.0/8", True),
        ("lo,eth9", False),
        ("127.0.0.0/8,eth9", False),
    ],
)
def test_open_mpis_daemons_get_no_name_that_a_host_may_lack(interfaces, passed):
    planned = plan(vendor="Open MPI", hosts=TWO_HOSTS, network_interfaces=[interfaces])
    assert planned.environment.get("PRTE_MCA_oob_tcp_if_include") == (
        interfaces if passed else None
    )


def test_interfaces_of_a_host(tmp_path):
    present = {"eth1": "10.0.1.5", "eth10": "10.0.2.5", "ib0": "192.168.0.5"}
    present = {name: IPv4Address(address) for name, address in present.items()}
    names = network.match_interfaces(["ib0", "10.0.1.0/24", "eth1", "eth2"], present)
    assert names == ["ib0", "eth1"]
    for port, state in (("mlx5_0/ports/1", "4: ACTIVE"), ("mlx5_1/ports/1", "1: DOWN")):
        (folder := tmp_path / "sys/class/infiniband" / port).mkdir(parents=True)
        (folder / "state").write_text(state)
    variables = network.interface_variables(names, tmp_path)
    assert variables["UCX_NET_DEVICES"] == "ib0,eth1,mlx5_0:1"
    assert variables["NCCL_SOCKET_IFNAME"] == "=ib0,eth1"
    assert (variables["HCCL_SOCKET_IFNAME"], variables["CCL_KVS_IFACE"]) == ("ib0,eth1", "ib0")
    assert variables["CARDS_NETWORK"] == "ib0+eth1"


def test_one_process_per_host_must_name_the_hosts():
    launched = {"RANK": "0", "WORLD_SIZE": "2"}
    with pytest.raises(ConfigurationError, match="each would start a job of its own"):
        plan(launched)
    with pytest.raises(ConfigurationError, match="each would start a job of its own"):
        plan(launched, hosts="localhost:2")
    assert after("-n", plan(launched, hosts=TWO_HOSTS)) == "2"


def test_a_ranks_child_may_start_a_job_of_its_own():
    launched = {"PMI_RANK": "1", "PMI_SIZE": "2", "PMI_FD": "6"}
    with pytest.raises(ConfigurationError, match="each would start a job of its own"):
        plan(launched)
    marks = {"_RANKWISE_PARENT": "{}", "MPI4PY_RC_INITIALIZE": "0"}
    assert {"PMI_RANK", "PMI_FD", *marks}.isdisjoint(plan(launched | marks).environment)


@pytest.mark.parametrize(
    ("environ", "options", "message"),
    [
        ({}, {"command": []}, "No command"),
        ({}, {"ranks": 0}, "-n 0 is not valid"),
        ({}, {"hosts": "a", "hostfile": Path("b")}, "only one of them"),
        ({}, {"hosts": "-oProxyCommand=x"}, "is not a host name"),
        ({}, {"hosts": "[fd00::1]:2"}, "the mpiexec of MPICH cannot read"),
        ({}, {"ranks": 1_000_000}, "the limit is"),
        ({}, {"hosts": ""}, "names no host"),
        ({}, {"exports": ["UNSET"]}, "-x UNSET=VALUE"),
        ({}, {"exports": ["A,B"]}, "once for each"),
        ({}, {"exports": ["_RANKWISE_X=1"]}, "only a rank sets"),
        ({}, {"exports": ["RANKWISE_TIMEOUT=soon"]}, "number of seconds"),
        ({}, {"backend": "cdua", "hosts": "far.invalid"}, "Did you mean 'cuda'"),
        ({}, {"mpi_args": "'open"}, "No closing quotation"),
        ({}, {"network_interfaces": ["10.0.0.0/40"]}, "nor an IPv4 range"),
        ({}, {"network_interfaces": ["absent0"]}, r"Choose from: lo \(127.0.0.1\)"),
        ({}, {"hosts": TWO_HOSTS, "ssh_identity_file": Path("/nowhere")}, "does not exist"),
        ({}, {"start_timeout": float("nan")}, "--start-timeout nan is not valid"),
        ({"SSHD_PORT": "22 -v"}, {"hosts": TWO_HOSTS}, "SSHD_PORT=22 -v is not valid"),
    ],
)
def test_bad_input(environ, options, message):
    with pytest.raises(ConfigurationError, match=message):
        plan(environ, **options)
