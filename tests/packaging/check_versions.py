"""What `make test-versions` runs: the tests that lean most on TensorFlow's and Keras's insides."""

import platform
import re
from importlib.metadata import version

from support.jobs import REPOSITORY, run_suite

SELECTION = {
    "contract": [
        "test_kinds_of_value",
        "test_random_nests",
        "test_sparse_stays_sparse",
        "test_disagreement",
        "test_inside_cond_and_while_loop",
        "test_second_order",
        "test_allgather_of_every_dtype",
        "test_alltoall_with_splits_that_are_computed",
    ],
    "xla": [
        "test_broadcast_barrier_and_options",
        "test_calls_keep_their_order_and_unused_ones_run",
        "test_control_flow",
        "test_disagreement_is_an_error",
    ],
    "training": [
        "test_uneven_shards",
        "test_synchronized_batch_norm_is_exact",
        "test_mixed_precision_that_compile_adds",
        "test_save_load_and_continue_equals_an_uninterrupted_run",
        "test_every_way_of_driving_the_optimizer_reduces_and_its_state_stays",
        "test_accumulation_exchanges_and_updates_once",
    ],
}


def test_a_selection_on_two_ranks(capsys):
    for suite, names in SELECTION.items():
        paths = (REPOSITORY / "tests/suites" / suite).glob("test_*.py")
        defined = re.findall(r"def (\w+)", "".join(path.read_text() for path in paths))
        assert set(names) <= set(defined)

    select = " or ".join(name for names in SELECTION.values() for name in names)
    output = run_suite(2, *SELECTION, select=select).succeeded()
    versions = ", ".join(f"{name} {version(name)}" for name in ("tensorflow-cpu", "keras", "numpy"))
    summary = re.search(r"\d+ passed.*", output)[0]
    with capsys.disabled():
        print(f"\nPython {platform.python_version()}, {versions}: {summary}")
