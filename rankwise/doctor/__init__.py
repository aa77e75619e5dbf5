"""`rankwise doctor`: says whether a job would start here, on what, and why."""
