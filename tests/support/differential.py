"""Runs the scripts in `compat/differential`, and compares what two Horovods made of them."""

import json
import math
from pathlib import Path

from support.jobs import MPIEXEC, PYTHON, TESTS, run

SCRIPTS = TESTS / "compat" / "differential"
# A name such as "adasum-2" stands for that script on so many ranks.
SCRIPT_NAMES = ("eager", "training", "session", "adasum-2", "adasum-4")
RANKS = 3

# Sums are taken in another order, and Rankwise adds float16 in float32.
_TOLERANCES = {"float16": 3e-3, "float32": 2e-5, "float64": 1e-12}


def observations(script, folder, python=None, env=None):
    """For each case, what each rank saw."""
    path = folder / f"{script}.json"
    mpiexec = Path(python).with_name("mpiexec") if python else MPIEXEC
    stem, _, ranks = script.partition("-")
    command = [mpiexec, "-n", ranks or RANKS, python or PYTHON, SCRIPTS / f"{stem}.py", path]
    run(command, env={"RANKWISE_TIMEOUT": "120", **(env or {})}, deadline=600).succeeded()
    return json.loads(path.read_text())


def recorded(script):
    """What the real Horovod 0.28.1 saw. `make test-horovod` checks that, and can renew it."""
    return json.loads((SCRIPTS / f"{script}.json").read_text())


def record(script, seen):
    lines = [
        f"{json.dumps(name)}: {json.dumps(_without_texts(each))}" for name, each in seen.items()
    ]
    (SCRIPTS / f"{script}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def differences(expected, found):
    return [
        f"{name}\n  Horovod: {expected.get(name)}\n  found:   {found.get(name)}"
        for name in expected | found
        if name not in expected or name not in found or not _alike(expected[name], found[name])
    ]


def _alike(expected, found, tolerance=_TOLERANCES["float32"]):
    if type(expected) is not type(found):
        return False
    if isinstance(expected, dict):
        tolerance = _TOLERANCES.get(expected.get("tensor", "").partition("[")[0], tolerance)
        keys = expected.keys() - {"message"}
        return keys == found.keys() - {"message"} and all(
            _alike(expected[key], found[key], tolerance) for key in keys
        )
    if isinstance(expected, list):
        pairs = zip(expected, found, strict=False)
        return len(expected) == len(found) and all(_alike(*pair, tolerance) for pair in pairs)
    if isinstance(expected, float):
        return math.isclose(expected, found, rel_tol=tolerance, abs_tol=tolerance)
    return expected == found


def _without_texts(outcomes):
    """The words of an error are shown beside a difference, but never compared or kept."""
    return [{"error": o["error"]} if isinstance(o, dict) and "error" in o else o for o in outcomes]
