import pytest

from devices.launchers import detect_launch

BATCH_SCRIPT = {"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}


@pytest.mark.parametrize(
    ("environ", "name", "processes"),
    [
        ({"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "4", "PMIX_RANK": "1"}, "Open", 4),
        ({"PMI_RANK": "0", "PMI_SIZE": "3", "SLURM_STEP_NUM_TASKS": "1"} | BATCH_SCRIPT, "PMI", 3),
        ({"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2"}, "srun", 2),
        ({"PMIX_RANK": "0", "SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2"}, "srun", 2),
        ({"PMI_ID": "0", "SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"}, "Hydra", 1),
        ({"PALS_RANKID": "5"}, "PALS", 6),
        ({"LSF_PM_TASKID": "2"}, "blaunch", 2),
        ({"RANK": "0", "WORLD_SIZE": "2"}, "torchrun", 2),
    ],
)
def test_launchers(environ, name, processes):
    launch = detect_launch(environ)
    assert name in launch.launcher.name
    assert launch.fewest_processes == processes


@pytest.mark.parametrize(
    "environ",
    [
        {},
        BATCH_SCRIPT,
        BATCH_SCRIPT | {"SLURM_STEP_NUM_TASKS": "1", "SLURM_TASKS_PER_NODE": "8"},
        {"RANK": "captain"},
    ],
)
def test_lone_processes(environ):
    assert detect_launch(environ) is None
