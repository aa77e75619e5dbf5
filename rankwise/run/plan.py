"""What `rankwise run` executes."""

import shlex
from collections.abc import Mapping, Sequence

from devices import registry
from devices.selection import select_backend
from devices.settings import read_settings
from devices.transports import check_transport_name

from .mpiexec import Mpiexec

# Open MPI refuses root and more ranks than cores, and binds each rank to a single core.
_OPEN_MPI_OPTIONS = ("--allow-run-as-root", "--oversubscribe", "--bind-to", "none")


def plan_launch(
    mpiexec: Mpiexec, ranks: int, command: Sequence[str], environ: Mapping[str, str]
) -> tuple[list[str], dict[str, str]]:
    """The arguments and environment of mpiexec. Bad settings fail here, once, and not per rank."""
    settings = read_settings(environ)
    check_transport_name(settings)
    backends = registry.backends()
    backend = backends[select_backend(backends, settings).backend]
    # The ranks write to pipes, where Python would hold back progress until a buffer fills.
    defaults = {"PYTHONUNBUFFERED": "1", **backend.launch_environment(settings.memory_growth)}
    if ":" in command:
        # mpiexec reads a lone colon as the start of a second program, so it travels in a script.
        command = ["/bin/sh", "-c", f"exec {shlex.join(command)}"]
    options = _OPEN_MPI_OPTIONS if mpiexec.vendor == "Open MPI" else ()
    return [str(mpiexec.path), *options, "-n", str(ranks), *command], {**defaults, **environ}
