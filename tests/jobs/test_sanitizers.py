"""The native core under AddressSanitizer and UndefinedBehaviorSanitizer."""

import shutil
from pathlib import Path

import pytest
from support.compiling import compiler_library, shared_library
from support.jobs import REPOSITORY, TESTS, run_python, run_script, several_nodes
from support.suites import cases

import collectives

pytestmark = [pytest.mark.once, pytest.mark.slow]

FLAGS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-g1"]


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    """The environment in which `collectives` is a copy with an instrumented core."""
    source = REPOSITORY / "collectives"
    flags = [*FLAGS, "-O1", "-ffp-contract=off", "-fvisibility=hidden", f"-I{source}/include"]
    flags.append(f"-I{source}/native")
    # As one unit, the core compiles several times as fast.
    *included, last = sorted(source.glob("native/**/*.cc"))
    flags += [f"-include{path}" for path in included]
    core = shared_library("libcore.so", [last], flags, [*included, *source.rglob("*.h")])
    site = tmp_path_factory.mktemp("sanitized")
    shutil.copy(core, shutil.copytree(Path(collectives.__file__).parent, site / "collectives"))
    return {
        "PYTHONPATH": str(site),
        # The runtime must find libstdc++ loaded, or it cannot follow exceptions.
        "LD_PRELOAD": f"{compiler_library('libasan.so')} {compiler_library('libstdc++.so')}",
        # Python and TensorFlow leak on purpose, and mix their own operators new and delete.
        "ASAN_OPTIONS": "detect_leaks=0:alloc_dealloc_mismatch=0:new_delete_type_mismatch=0",
        "UCX_MEM_EVENTS": "no",
    }


def test_an_overrun_in_the_core_is_caught(sanitized):
    script = """
        import numpy as np
        import devices
        from collectives import Buffer
        from devices.runtime.lifecycle import active_job

        devices.initialize(pin=False)
        values, too_short = np.ones(4096, np.float32), np.ones(4000, np.float32)
        buffer = Buffer(values.ctypes.data, too_short.ctypes.data, values.size, "float32")
        active_job().transports.host.allreduce([buffer], "sum", 0)
    """
    assert "heap-buffer-overflow" in run_script(None, script, env=sanitized).failed()


def test_the_kernels_of_every_instruction_set(sanitized):
    env = sanitized | {"CXXFLAGS": " ".join(FLAGS)}
    tests = TESTS / "unit" / "test_kernels.py"
    run_python(
        None, "-m", "pytest", "-p", "no:cacheprovider", tests, env=env, deadline=600
    ).succeeded()


@cases("contract", "host", "xla", without=["tracing"])
def test_shared_memory_and_xla(case, sanitized):
    case.run(2, sanitized)


@pytest.mark.exhaustive
@cases("contract")
def test_mpi_and_the_hierarchy(case, sanitized):
    case.run(3, sanitized | several_nodes(2) | {"RANKWISE_HIERARCHICAL_ALLREDUCE": "on"})
