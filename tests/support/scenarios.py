"""Runs the core's scenarios, which `native/threads/scenarios.cc` has, without Python in them."""

from .compiling import program, shared_library
from .jobs import REPOSITORY, TESTS

COLLECTIVES = REPOSITORY / "collectives"
THREADS = TESTS / "native" / "threads"
SCENARIOS = (
    *("shared_memory", "mpi", "unequal_nodes", "hierarchy", "vendor", "stalled_handshake"),
    *("aborted_transfer", "session", "lent_tensors", "large_nodes"),
)


def runner(core, flags):
    """The command, less a scratch folder and a scenario. `core` has sources or objects."""
    flags = [*flags, "-fvisibility=hidden", f"-I{COLLECTIVES}/include", f"-I{COLLECTIVES}/native"]
    # As one unit, the sources compile several times as fast.
    parts = [f"-include{path}" if path.suffix == ".cc" else path for path in core]
    depends = [*core, *COLLECTIVES.rglob("*.h"), *THREADS.glob("*.h")]
    library = shared_library("libthreads.so", [THREADS / "scenarios.cc"], [*flags, *parts], depends)
    return [program("run_ranks", [THREADS / "run_ranks.cc"], [*flags, "-ldl"]), library]
