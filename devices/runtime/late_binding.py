"""`initialize(pin=False)`: the script sets up its devices, and Rankwise follows its choice later.

The devices are bound at the first eager collective of all ranks. Until then calls go through MPI.
"""

from collections.abc import Callable

from ..comm.transports import HOST_TRANSPORT
from ..errors import ConfigurationError
from .job import Job


class LateBinding:
    def __init__(self, job: Job, on_bound: Callable[[], None]) -> None:
        self._job, self._on_bound = job, on_bound
        self.has_traced = False
        """Whether this rank holds a tf.function whose collectives are routed through MPI."""

    def before_call(self, is_eager: bool) -> None:
        """A rank may trace a function alone, so only an eager call can bind."""
        if is_eager:
            self.bind()
        else:
            self.has_traced = True

    def bind(self) -> None:
        """Adopts the devices that the script has chosen, and opens their transport if it can."""
        job, team = self._job, self._job.team
        visible = job.selection.verdict.devices
        device = team.all_or_none(lambda: job.backend.chosen_by_script(visible))
        job.accept_device(device)
        choices = team.tally((device is not None, self.has_traced)).values
        obstacle = ""
        if not all(has_device for has_device, _ in choices):
            obstacle = "The script has not left exactly one accelerator visible on every rank."
        elif any(has_traced for _, has_traced in choices):
            obstacle = (
                "A tf.function with collectives was traced before the devices were known. Call "
                "collectives.barrier() once, right after setting them up."
            )
        transport = team.settings.transport
        if obstacle and transport not in ("auto", HOST_TRANSPORT):
            raise ConfigurationError(f"The {transport} transport cannot start. {obstacle}")
        if obstacle and transport == "auto" and job.backend.transports and team.size > 1:
            team.warn_once([f"Collectives go through host memory and MPI. {obstacle}"])
        job.open_vendor_transport(() if obstacle else job.backend.transports)
        self._on_bound()
