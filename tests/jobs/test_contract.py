"""Runs the contract suite against each way of carrying it."""

import shutil

import pytest
from support.jobs import REPOSITORY, run_python, run_script, run_suite, several_nodes


@pytest.mark.once
@pytest.mark.slow
def test_one_rank_needs_no_mpi_library():
    output = run_suite(None, "contract", "host", env={"MPI4PY_LIBMPI": "/nowhere"}).succeeded()
    assert "1 rank on 1 node" in output


@pytest.mark.parametrize(
    "ranks",
    [
        2,
        pytest.param(3, marks=[pytest.mark.once, pytest.mark.slow]),
        pytest.param(4, marks=[pytest.mark.once, pytest.mark.exhaustive]),
    ],
)
def test_shared_memory(ranks):
    suites = ["contract", "host"] + ["order"] * (ranks == 2)
    assert "mpi (shared memory" in run_suite(ranks, *suites).succeeded()


@pytest.mark.slow
@pytest.mark.once
def test_between_nodes():
    env = several_nodes(2) | {"RANKWISE_HIERARCHICAL_ALLREDUCE": "off"}
    output = run_suite(3, "host", env=env).succeeded()
    assert "3 ranks on 2 nodes, collectives: mpi (MPICH" in output


@pytest.mark.once
@pytest.mark.slow
def test_the_example_plugin_with_its_transport_written_in_python(tmp_path):
    source = shutil.copytree(REPOSITORY / "examples" / "plugin", tmp_path / "source")
    build = "from setuptools.build_meta import build_wheel; build_wheel('.')"
    run_python(None, "-c", build, cwd=source).succeeded()
    [wheel] = source.glob("*.whl")
    shutil.unpack_archive(wheel, tmp_path / "site", "zip")

    env = {"PYTHONPATH": str(tmp_path / "site"), "RANKWISE_BACKEND": "core"}
    output = run_suite(2, "contract", env=env | {"RANKWISE_SHARE_DEVICES": "1"}).succeeded()
    assert "collectives: pickle" in output
    assert "core:" in output


@pytest.mark.once
@pytest.mark.exhaustive
def test_eight_ranks():
    run_suite(8, "contract", select="lengths_that_end or same_bits or random_shapes").succeeded()


@pytest.mark.once
@pytest.mark.slow
@pytest.mark.parametrize("env", [{}, several_nodes(2)], ids=["shared memory", "MPI"])
def test_tensors_over_2_gib(env):
    script = """
        import numpy as np, tensorflow as tf
        import collectives, devices

        rank = devices.initialize().rank
        PERIOD, REPEATS = 251, 2**31 // 251 + 4001  # a prime, so that a wrong offset shows
        row = np.arange(PERIOD, dtype=np.uint8)
        value = tf.reshape(tf.tile((row + rank)[None], [REPEATS, 1]), [-1])

        def check(result, expected, repeats=REPEATS):
            rows = np.asarray(memoryview(result)).reshape(repeats, PERIOD)
            for start in range(0, repeats, 2**18):
                assert (rows[start : start + 2**18] == expected).all()

        check(collectives.allreduce(value, "sum"), row + row + 1)
        check(collectives.broadcast(value, 1), row + 1)
        check(collectives.allgather(value if rank else value[:0]), row + 1)
        result, _ = collectives.alltoall(value, [0, value.shape[0]][:: 1 - 2 * rank])
        check(result, row + 1 - rank)
        del result
        value = tf.reshape(value, [REPEATS, PERIOD])
        check(collectives.reducescatter(value, "max"), row + 1, (REPEATS + 1 - rank) // 2)
    """
    run_script(2, script, env=env, deadline=400).succeeded()
