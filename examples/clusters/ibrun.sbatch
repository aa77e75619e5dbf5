#!/bin/bash
# Two nodes with four GPUs each, at TACC: sbatch -A PROJECT -p QUEUE ibrun.sbatch train.py
# Activate the Python environment first; the job inherits it.
# Not run: no TACC system was at hand.
#SBATCH --job-name=rankwise
#SBATCH --nodes=2
#SBATCH --ntasks=8
#SBATCH --time=01:00:00
set -euo pipefail

# ibrun starts the launcher of the MPI module that is loaded, so mpi4py must load that library:
# install Rankwise without the `mpich` and `cpu` extras.
ibrun python "$@"
