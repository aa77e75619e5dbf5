#!/bin/bash
# Two nodes with four GPUs each: sbatch slurm.sbatch train.py --epochs 10
# Activate the Python environment first; the job inherits it.
# Run on a real Slurm, but without GPUs.
#SBATCH --job-name=rankwise
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=01:00:00
set -euo pipefail

# pmi2 suits MPICH and Intel MPI; Open MPI needs pmix. Every task must see all its node's GPUs
# for NCCL to connect them, so leave out --gpus-per-task: Rankwise gives each rank its own.
# Some Slurm releases do not pass --cpus-per-task on from sbatch to srun.
srun --mpi=pmi2 --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" python "$@"
