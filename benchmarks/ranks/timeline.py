"""Times the same sums with the timeline off and on."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import collectives

from .allreduce import measure_case
from .libraries import LIBRARIES
from .together import world


def measure_all(
    library: str, cases: Mapping[str, Mapping[str, Any]], seconds: float
) -> dict[str, Any]:
    started = LIBRARIES[library]()

    def run() -> dict[str, dict[str, float]]:
        return {name: measure_case(started, seconds, **case) for name, case in cases.items()}

    results = {"Never started": run()}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(world.allgather(folder)[0], "timeline.json")
        collectives.start_timeline(str(path))
        results["On"] = run()
        collectives.stop_timeline()
        world.barrier()
        if world.rank == 0 and "allreduce" not in str(json.loads(path.read_text())):
            raise AssertionError("The timeline has recorded no call.")
    results["Stopped"] = run()
    return results
