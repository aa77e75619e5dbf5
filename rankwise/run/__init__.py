"""`rankwise run`: a thin layer over mpiexec."""
