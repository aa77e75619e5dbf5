"""A real Slurm, with one node on each of the two hosts."""

import os
import shlex

import pytest
from support.jobs import REPOSITORY
from support.ranks import BYTEPS, JOIN, MPICH, SUM, column

from rankwise.run.allocations import allocated_hosts

pytestmark = pytest.mark.once

# It leaves data all over the heap, as importing TensorFlow does.
USED_HEAP = "blocks = [os.urandom(3000) for _ in range(8000)]; del blocks[::2]"


def test_srun_on_one_node(submit):
    output = submit("srun", "--mpi=pmi2", "-N1", "-n2", *MPICH.program(SUM)).succeeded()
    assert column(output, "rank", "size", "nodes") == [(0, 2, 1), (1, 2, 1)]


@pytest.mark.parametrize(
    ("name", "plugin"),
    [
        ("mpich-wheel", "pmi2"),
        ("intel-mpi", "pmi2"),
        ("debian-open-mpi", "pmix"),
        ("open-mpi-wheel", "pmix"),
    ],
)
def test_srun_on_two_nodes(submit, installed, name, plugin):
    srun = ["srun", f"--mpi={plugin}", "-N2", "-n3", "--distribution=cyclic"]
    source = f"{USED_HEAP}{JOIN}print('provider', os.environ.get('FI_PROVIDER'))"
    output = submit(*srun, *installed(name).program(source)).succeeded()
    assert ("provider ^sockets" in output) == (name == "mpich-wheel")
    assert column(output, "size", "nodes", "launcher") == [(3, 2, "Slurm's srun")] * 3
    assert column(output, "local_rank", "launchers_local_rank") == [(0, 0), (0, 0), (1, 1)]


def test_a_byteps_script_finds_its_variables_under_srun(submit):
    srun = ["srun", "--mpi=pmi2", "-N2", "-n3", "--distribution=cyclic"]
    output = submit(*srun, *MPICH.program(BYTEPS)).succeeded()
    assert column(output, "variables") == [
        ["worker", "2", "0", "2", "0"],
        ["worker", "2", "1", "1", "0"],
        ["worker", "2", "0", "2", "1"],
    ]


@pytest.mark.parametrize(
    ("name", "plugin", "fix"),
    [
        ("mpich-wheel", "none", "pmi2"),
        ("mpich-wheel", "pmix", "pmi2"),
        ("intel-mpi", "none", "pmi2"),
        ("debian-open-mpi", "none", "pmix"),
        ("debian-open-mpi", "pmi2", "pmix"),
        ("open-mpi-wheel", "none", "pmix"),
        ("open-mpi-wheel", "pmi2", "pmix"),
    ],
)
def test_the_wrong_plugin_is_an_error_in_every_task(submit, installed, name, plugin, fix):
    mpi = installed(name)
    output = submit("srun", f"--mpi={plugin}", "-N1", "-n2", *mpi.program(JOIN)).failed()
    assert output.count(f"2 processes were started by Slurm's srun, but {mpi.library}") == 2, output
    assert f"Use `srun --mpi={fix}`" in output
    assert "REPORT" not in output


def test_a_lone_process_in_a_batch_job_is_fine(submit, tmp_path):
    script = shlex.join(map(str, MPICH.program(JOIN)))
    sbatch = ["sbatch", "--wait", "-N2", "-n4", "--output=log", f"--wrap={script}"]
    submit(*sbatch, cwd=tmp_path).succeeded()
    assert column((tmp_path / "log").read_text(), "size", "launcher") == [(1, None)]


def test_a_lone_process_in_an_interactive_shell_is_fine(submit, tmp_path):
    (tmp_path / "train.py").write_text(MPICH.program(JOIN)[-1])
    typed = shlex.quote(f"{MPICH.python} train.py > log 2>&1; exit")
    srun = "srun --mpi=pmi2 -N1 -n2 --pty bash --norc"
    on_terminal = f"echo {typed} | script --quiet --return --command '{srun}' /dev/null"
    submit("sh", "-c", on_terminal, env={"HISTFILE": ""}, cwd=tmp_path, deadline=60).succeeded()
    assert column((tmp_path / "log").read_text(), "size", "launcher") == [(1, None)]


def test_rankwise_run_takes_the_hosts_of_the_allocation(mpi, hosts, submit):
    first, second = (host.name for host in hosts)
    for tasks, options, expected in [
        ("--ntasks=3", [], [first, first, second]),
        ("--ntasks-per-node=1", ["-n", 4], [first, first, second, second]),
    ]:
        source = JOIN + "assert ('CUDA_VISIBLE_DEVICES' in os.environ) == (world.node_rank == 0)"
        command = ["salloc", "-N2", tasks, *mpi.run(*options, *mpi.program(source))]
        output = submit(*command, env={"CUDA_VISIBLE_DEVICES": "1"}).succeeded()
        assert column(output, "host", "size") == [(host, len(expected)) for host in expected]


def test_a_step_that_slurm_refuses_ends_the_job(submit):
    command = MPICH.run("--start-timeout", 0, "true")
    salloc = ["salloc", "-N2", "--gpus-per-node=1", "env", "SLURM_GPUS_PER_NODE=4"]
    assert "srun: error: Unable to create step" in submit(*salloc, *command, deadline=60).failed()


def test_rankwise_run_on_the_one_node_of_a_step(mpi, submit):
    output = submit("srun", "-N1", "-n1", *mpi.run("-n", 2, *mpi.program(JOIN))).succeeded()
    assert column(output, "size", "nodes") == [(2, 1)] * 2


def test_rankwise_run_in_every_task_is_refused(submit):
    output = submit("srun", "-N1", "-n2", *MPICH.run("true")).failed()
    assert output.count("one of several processes that Slurm's srun started") == 2


def test_the_example_job_script(submit, tmp_path):
    """Less the GPUs and cores that these nodes lack."""
    lines = (REPOSITORY / "examples/clusters/slurm.sbatch").read_text().splitlines(keepends=True)
    script = tmp_path / "job"
    script.write_text("".join(line for line in lines if "-gpus-per-node" not in line))
    (tmp_path / "train.py").write_text(MPICH.program(JOIN)[-1])
    sbatch = ["sbatch", "--wait", "--ntasks-per-node=2", "--cpus-per-task=1", "--output=log"]
    path = {"PATH": f"{MPICH.python.parent}{os.pathsep}{os.environ['PATH']}"}
    submit(*sbatch, script, "train.py", env=path, cwd=tmp_path).succeeded()
    assert column((tmp_path / "log").read_text(), "size", "nodes") == [(4, 2)] * 4


def test_node_lists_are_expanded_as_slurm_expands_them(submit):
    nodes = "n[7,1-3],a,p[08-11,099-101],q[01-100],s[0-1,9-010],r[1-2]c[01-02],10.0.0.[8-10]"
    names = submit("scontrol", "show", "hostnames", nodes).succeeded().split()
    assert [host.name for host in allocated_hosts({"SLURM_JOB_NODELIST": nodes}).hosts] == names


@pytest.mark.exhaustive  # Slurm starts such a job only when it next backfills
def test_a_heterogeneous_job_is_refused_with_a_fix_that_works(submit, tmp_path):
    refused = shlex.join(map(str, MPICH.run("true")))
    fix = shlex.join(map(str, ["srun", "--het-group=0-1", "--mpi=pmi2", *MPICH.program(JOIN)]))
    (tmp_path / "job").write_text(f"#!/bin/sh\n! {refused} && {fix}\n")
    sbatch = ["sbatch", "--wait", "--output=log", "-N1", "-n1", ":", "-N1", "-n2", "job"]
    submit(*sbatch, cwd=tmp_path).succeeded()
    log = (tmp_path / "log").read_text()
    assert "`srun --het-group=0-1`" in log
    assert column(log, "size", "nodes") == [(3, 2)] * 3
