"""Finds the mpiexec that belongs to the MPI library which mpi4py loads."""

import re
import shutil
from pathlib import Path
from typing import NamedTuple

from devices import ConfigurationError


class Mpiexec(NamedTuple):
    path: Path
    vendor: str


def find_mpiexec() -> Mpiexec:
    """Another MPI's mpiexec would start every process as rank 0 of 1."""
    import mpi4py

    mpi4py.rc.initialize = False
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise ConfigurationError(
            "No MPI library can be loaded. Load your cluster's MPI module, or run "
            f"`pip install mpich`. mpi4py says: {error}"
        ) from None

    vendor = MPI.get_vendor()[0]
    # Distributions that ship several MPIs tell their launchers apart by a suffix.
    names = ["mpiexec.openmpi" if vendor == "Open MPI" else "mpiexec.hydra", "mpiexec"]
    folders = [parent / "bin" for library in _loaded_libraries() for parent in library.parents[1:4]]
    for folder in [*folders, None]:
        for name in names:
            if found := shutil.which(name, path=folder):
                return Mpiexec(Path(found), vendor)
    raise ConfigurationError(
        f"mpi4py loads {vendor}, but its mpiexec is neither beside that library nor on PATH. "
        "Add its folder to PATH, or start the job with your scheduler's launcher."
    )


def _loaded_libraries() -> list[Path]:
    paths = re.findall(r" (/.*/libmpi[^/]*)$", Path("/proc/self/maps").read_text(), re.MULTILINE)
    return [Path(path) for path in dict.fromkeys(paths)]
