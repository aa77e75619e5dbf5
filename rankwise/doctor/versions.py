"""The versions of what a job loads. The two `load_` functions belong in a child process."""

import os
import platform
import re
import sys
from collections.abc import Collection
from contextlib import suppress
from fnmatch import fnmatchcase
from importlib.metadata import distributions
from pathlib import Path

from devices import Backend, ConfigurationError
from devices.internal import load_library
from devices.tensorflow_devices import import_tensorflow

from ..run.mpiexec import find_mpiexec

_PACKAGES = ("rankwise*", "mpi4py", "numpy", "horovod", "byteps", "impi-rt")


def installed_versions(
    backends: Collection[Backend] = (), modules: Path = Path("/sys/module")
) -> dict[str, str]:
    patterns = [*_PACKAGES, *(name for each in backends for name in each.packages)]
    found: dict[str, str] = {}
    for package in distributions():
        name = re.sub(r"[_.]", "-", package.metadata["Name"] or "").lower()
        if any(fnmatchcase(name, each) for each in patterns):
            found.setdefault(name, package.version)
    for name in (name for each in backends for name in each.kernel_modules):
        with suppress(OSError):
            found[f"{name} driver"] = (modules / name / "version").read_text().strip()
    return {
        "System": platform.platform(),
        "Python": f"{platform.python_version()} ({sys.executable})",
        **dict(sorted(found.items())),
    }


def load_tensorflow() -> dict[str, str]:
    tf = import_tensorflow()
    try:
        keras = sys.modules[tf.keras.Model.__module__.partition(".")[0]]
        keras_version = f"{keras.__version__} ({keras.__name__})"
    except (ImportError, AttributeError) as error:  # collectives work without it
        legacy = os.environ.get("TF_USE_LEGACY_KERAS")
        keras_version = f"cannot be imported{f' (TF_USE_LEGACY_KERAS={legacy})' if legacy else ''}"
        keras_version += f": {error}"
    versions = {"TensorFlow": tf.__version__, "Keras": keras_version}
    build = tf.sysconfig.get_build_info()
    if libraries := [key for key in build if key.endswith("_version") and build[key]]:
        words = (f"{key.removesuffix('_version')} {build[key]}" for key in libraries)
        versions["TensorFlow built for"] = ", ".join(words)
    return versions


def load_mpi() -> tuple[dict[str, str], str]:
    """The versions, and what would keep `rankwise run` from working. It does not start MPI."""
    versions = {}
    try:
        versions["mpiexec"], obstacle = str(find_mpiexec().path), ""
    except ConfigurationError as error:
        obstacle = str(error)
    if "mpi4py.MPI" not in sys.modules:
        return {"MPI": "none"}, obstacle
    library = load_library()
    origin = f"the `{library.wheel}` package" if library.wheel else [*library.paths, "linked"][0]
    return {"MPI": f"{library} ({origin})", **versions}, obstacle
