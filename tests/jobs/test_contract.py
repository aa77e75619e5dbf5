"""Runs the contract suite against each way of carrying it."""

import shutil

import pytest
from support.jobs import REPOSITORY, run_python, run_script, several_nodes
from support.suites import cases


@cases("contract", "host", "order")
def test_two_ranks(case):
    assert "mpi (shared memory" in case.run(2)


@pytest.mark.once
@pytest.mark.slow
@cases("contract", "host")
def test_one_rank_needs_no_mpi_library(case):
    assert "1 rank on 1 node" in case.run(None, {"MPI4PY_LIBMPI": "/nowhere"})


@pytest.mark.once
@pytest.mark.slow
@cases("contract", "host", without=["tracing"])
def test_three_ranks(case):
    assert "mpi (shared memory" in case.run(3)


@pytest.mark.once
@pytest.mark.exhaustive
@cases("contract", "host")
def test_four_ranks(case):
    assert "mpi (shared memory" in case.run(4)


@pytest.mark.once
@pytest.mark.exhaustive
@cases("contract/test_adasum.py")
def test_five_ranks(case):
    case.run(5)


@pytest.mark.once
@pytest.mark.exhaustive
@cases("contract", only="many_ranks")
def test_eight_ranks(case):
    case.run(8)


@pytest.mark.once
@pytest.mark.slow
@cases("host")
def test_between_nodes(case):
    output = case.run(3, several_nodes(2) | {"RANKWISE_HIERARCHICAL_ALLREDUCE": "off"})
    assert "3 ranks on 2 nodes, collectives: mpi (MPICH" in output


@pytest.fixture(scope="module")
def example_plugin(tmp_path_factory):
    """A folder in which its wheel is installed."""
    folder = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(REPOSITORY / "examples" / "plugin", folder / "source")
    build = "from setuptools.build_meta import build_wheel; build_wheel('.')"
    run_python(None, "-c", build, cwd=source, fresh=True).succeeded()
    [wheel] = source.glob("*.whl")
    shutil.unpack_archive(wheel, folder / "site", "zip")
    return str(folder / "site")


@pytest.mark.once
@pytest.mark.slow
@cases("contract", without=["tracing"])
def test_the_example_plugin_with_its_transport_written_in_python(case, example_plugin):
    env = {"PYTHONPATH": example_plugin, "RANKWISE_BACKEND": "core", "RANKWISE_SHARE_DEVICES": "1"}
    output = case.run(2, env)
    assert "collectives: pickle" in output
    assert "core:" in output


@pytest.mark.once
@pytest.mark.exhaustive
@cases("contract", without=["tracing"])
def test_the_example_plugin_with_its_table_for_a_library(case, example_plugin):
    env = {"PYTHONPATH": example_plugin, "RANKWISE_TRANSPORT": "toy"}
    assert "collectives: toy" in case.run(3, env)


@pytest.mark.once
@pytest.mark.exhaustive
def test_a_wrong_table_or_library_is_refused(example_plugin):
    script = """
        import ctypes, dataclasses, os, pytest, devices
        from example_ccl import ToyTransport as Toy

        idle, find = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 0), Toy.function
        unpacked = dataclasses.replace(Toy.api, pack_bytes=0)
        for changes, message in [
            ({"api": dataclasses.replace(Toy.api, id_bytes=8)}, "larger than id_bytes=8"),
            ({"api": dataclasses.replace(Toy.api, unused=())}, "List 'Send' in the table's unused"),
            ({"library_ranks": lambda t: [t.team.rank, 1 - t.team.rank]}, "differs between ranks"),
            (
                {"api": unpacked, "function": lambda t, n: idle if n == "Reduce" else find(t, n)},
                "self-test, sum of 23 elements",
            ),
        ]:
            with pytest.MonkeyPatch.context() as patch:
                for name, value in changes.items():
                    patch.setattr(Toy, name, value)
                with pytest.raises(devices.ConfigurationError, match=message):
                    devices.initialize(transport="toy")
    """
    run_script(2, script, env={"PYTHONPATH": example_plugin}).succeeded()


@pytest.mark.once
@pytest.mark.slow
def test_a_table_packs_renumbers_and_synchronizes(example_plugin):
    script = """
        import dataclasses, numpy as np, tensorflow as tf
        import collectives, devices
        from devices.runtime.lifecycle import active_job
        from example_ccl import ToyTransport

        ToyTransport.library_ranks = lambda self: [2, 0, 1]
        ToyTransport.api = dataclasses.replace(ToyTransport.api, pack_bytes=1 << 20)
        rank = devices.initialize(transport="toy").rank
        count_calls = active_job().transports.vendor.library.toyAllReduceCalls

        def calls_for(lengths, wrap=lambda f: f):
            values = [np.arange(n, dtype="float32") + place for place, n in enumerate(lengths)]
            before = count_calls()
            results = wrap(lambda xs: collectives.allreduce(xs, "sum"))([x + rank for x in values])
            for result, value in zip(results, values, strict=True):
                np.testing.assert_array_equal(result, 3 * value + 3)
            return count_calls() - before

        assert calls_for([5] * 214) == calls_for([50_001, 0, 3, 70_000]) == 1
        # Compiled code packs in another place, and must make the same calls as its peers.
        compiled = lambda f: tf.function(f, jit_compile=rank == 1)
        assert calls_for([50_001, 3, 70_000], compiled) == 1
        assert calls_for([150_000, 300_000, 7, 150_000, 9]) == 3

        for rows in (2, 100_000):  # in a pack, and too large for one
            whole = np.arange(3 * rows, dtype="float32")
            own = np.split(whole, 3)[rank]
            np.testing.assert_array_equal(collectives.allgather(own), whole)
            np.testing.assert_array_equal(collectives.reducescatter(whole, "sum"), 3 * own)
        assert collectives.broadcast(float(rank), 1) == 1

        waits = []
        ToyTransport.api = dataclasses.replace(ToyTransport.api, pack_bytes=0)
        ToyTransport.on_device, ToyTransport.synchronize = True, lambda self: waits.append(1)
        on_device = ToyTransport(active_job().team)
        on_device.connect()
        value = np.ones(1, "float32")
        buffer = collectives.Buffer(value.ctypes.data, value.ctypes.data, 1, "float32")
        on_device.allreduce([buffer], "sum", 0)
        assert (value[0], len(waits)) == (3, 2)
    """
    run_script(3, script, env={"PYTHONPATH": example_plugin}).succeeded()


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
