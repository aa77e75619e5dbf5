"""The core's threads under ThreadSanitizer. `native/threads/scenarios.cc` has the work."""

import platform
from collections.abc import Callable
from pathlib import Path

import pytest
from support.jobs import Outcome, run
from support.scenarios import COLLECTIVES, SCENARIOS, runner

pytestmark = [pytest.mark.once, pytest.mark.slow]

# TensorFlow is not instrumented, so it stays out of the process, with the code that calls it.
FOLDERS = ("base", "host", "device", "core", "tf1")

Scenario = Callable[[str], Outcome]


@pytest.fixture
def run_scenario(tmp_path: Path) -> Scenario:
    core = sorted(path for name in FOLDERS for path in COLLECTIVES.glob(f"native/{name}/**/*.cc"))
    # The sanitizer cannot see the locks with which glibc frees thread-local storage that it has
    # allocated on demand. With this model there is none.
    flags = ["-fsanitize=thread", "-Og", "-g1", "-ftls-model=initial-exec"]
    # Older runtimes cannot start with the address randomisation of newer kernels.
    command = ["setarch", platform.machine(), "--addr-no-randomize", *runner(core, flags), tmp_path]
    return lambda scenario: run([*command, scenario], env={"TSAN_OPTIONS": "halt_on_error=1"})


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_no_race(run_scenario: Scenario, scenario: str) -> None:
    assert run_scenario(scenario).succeeded() == ""


def test_a_race_with_the_core_is_reported(run_scenario: Scenario) -> None:
    output = run_scenario("race").failed()
    assert "ThreadSanitizer: data race" in output
    assert "rankwise::HostCollectives::allreduce" in output
