"""What started this process, going by its environment."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Launcher:
    name: str
    rank_variable: str
    size_variable: str | None
    """None where the launcher does not say how many processes it started."""
    fix: str = "Start the job with `rankwise run`, or with the mpiexec of that library."
    first_rank: int = 0


@dataclass(frozen=True)
class Launch:
    launcher: Launcher
    fewest_processes: int
    """How many it started, as far as this process can tell."""


# MPI's own come first: under an mpirun in an allocation, the scheduler's describe its daemons.
LAUNCHERS = (
    Launcher("Open MPI's mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    Launcher("MVAPICH's mpirun", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    Launcher("jsrun", "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"),
    Launcher("a PMI launcher, such as MPICH's or Intel's mpiexec", "PMI_RANK", "PMI_SIZE"),
    Launcher("Hydra's mpiexec", "PMI_ID", None),
    Launcher("Cray PALS", "PALS_RANKID", None),
    Launcher("Cray ALPS", "ALPS_APP_PE", None),
    Launcher("a PMIx launcher", "PMIX_RANK", None),
    Launcher("torchrun", "RANK", "WORLD_SIZE"),
    Launcher("Horovod's Gloo launcher", "HOROVOD_RANK", "HOROVOD_SIZE"),
    Launcher(
        "Slurm's srun",
        "SLURM_PROCID",
        "SLURM_STEP_NUM_TASKS",
        "Use `srun --mpi=pmi2` with MPICH or Intel MPI, and `srun --mpi=pmix` with Open MPI.",
    ),
    Launcher("LSF's blaunch", "LSF_PM_TASKID", None, first_rank=1),
)


def detect_launch(environ: Mapping[str, str]) -> Launch | None:
    """None for a process that is certainly alone, which then needs no MPI."""
    found = None
    for launcher in LAUNCHERS:
        rank = environ.get(launcher.rank_variable, "")
        size = environ.get(launcher.size_variable or "", "")
        if rank.isdecimal() and launcher.size_variable is None:
            # Its first rank cannot tell that it has peers, unless a scheduler further down can.
            found = found or Launch(launcher, int(rank) - launcher.first_rank + 1)
        elif rank.isdecimal() and size.isdecimal():
            return Launch(launcher, int(size)) if int(size) > 1 else found
    return found
