"""Everything between `initialize` and `shutdown`, and the steps that set it up."""

import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from importlib.metadata import version
from typing import TYPE_CHECKING

from .. import log
from ..comm import transports
from ..comm.mpi_team import MpiTeam
from ..comm.tally import Tally
from ..errors import ConfigurationError
from ..hardware import placement, registry
from ..hardware.backend import Backend, Device, Seat, Verdict
from ..hardware.cgroups import cpu_quotas, share_of_limits
from ..hardware.cores import share_of_cores
from ..hardware.selection import Selection, choose, pin_seat, select_backend
from ..settings import (
    VARIABLES,
    bootstrap_settings,
    read_settings,
    unknown_variable_warnings,
    variable_of,
)
from ..wording import name_values_by_rank
from .context import Context
from .summary import placement_table

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_MAY_DIFFER_BY_RANK = ("log_level", "timeline")


class Job:
    """The state of the running job. `shutdown` closes its `cleanups`, and drops it.

    Each step of setting it up succeeds on all ranks, or raises a `ConfigurationError` on all.
    """

    def __init__(
        self, comm: "Intracomm | None", arguments: Mapping[str, object], pin: bool
    ) -> None:
        self.pid = os.getpid()
        """The process that is the rank. Its forked children have only a copy of the job."""
        self.parent_comm = comm
        self.given_comm: object = None
        """The argument of `initialize`, which may be a list of ranks."""
        self.pin = pin
        with ExitStack() as cleanups:
            self._form_team(comm, arguments, cleanups)
            self._select()
            if pin:
                self._pin()
            self.transports = transports.open_host_transport(self.team)
            cleanups.callback(self.transports.close)
            self.context = Context(self.team, self.selection.backend, self.transports)
            if pin:
                self.open_vendor_transport(self.backend.transports)
            self.cleanups = cleanups.pop_all()

    def _form_team(
        self, comm: "Intracomm | None", arguments: Mapping[str, object], cleanups: ExitStack
    ) -> None:
        settings = bootstrap_settings(os.environ, **arguments)
        self.team = MpiTeam.gather(comm, settings)
        cleanups.callback(self.team.close)
        self.team.all_or_none(lambda: read_settings(os.environ, **arguments))

    def _select(self) -> None:
        settings = self.team.settings

        def select() -> Selection:
            transports.check_transport_name(settings)
            self._backends = registry.backends()
            return select_backend(self._backends, settings)

        selection = self.team.all_or_none(select)
        facts = {
            variable_of(setting): getattr(settings, setting)
            for setting in VARIABLES
            if setting not in _MAY_DIFFER_BY_RANK
        }
        if settings.backend != "auto":  # ranks may name one backend by different aliases
            facts[variable_of("backend")] = selection.backend
        facts |= {"initialize(pin=)": self.pin, "the Rankwise version": version("rankwise")}
        check_same(self.team.tally(facts))
        self.team.warn_once(unknown_variable_warnings(os.environ))
        self._use_backend(selection, already_said=())

    def _use_backend(self, selection: Selection, already_said: Sequence[str]) -> None:
        if len(set(self.team.tally(selection.backend).values)) > 1:
            placement.check_one_backend(self.team.tally(selection))
        self.selection = selection
        self.backend: Backend = self._backends[self.selection.backend]
        warnings = [text for text in self.selection.warnings if text not in already_said]
        for name, value in self.backend.launch_environment(
            self.team.settings.memory_growth
        ).items():
            if name not in os.environ and "tensorflow" in sys.modules:
                warnings.append(
                    f"The {self.selection.backend} backend needs {name} set before TensorFlow is "
                    f"imported. Start the job with `rankwise run`, or first run:\n"
                    f"export {name}={value}"
                )
            os.environ.setdefault(name, value)
        self.team.warn_once(warnings)

    def _pin(self) -> None:
        """Pins each rank's device. If that fails with an obstacle, tries the next backend."""
        team = self.team
        share = team.settings.share_devices or not self.backend.exclusive
        local_ranks = [member.rank for member in team.on_own_node()]
        neighbours, verdicts = team.neighbours(), team.of_neighbours(self.selection.verdict)
        devices = team.all_or_none(lambda: placement.assign_devices(neighbours, verdicts, share))
        quotas = cpu_quotas()
        quota = share_of_limits(quotas, team.of_neighbours(quotas))
        seat = Seat(
            device=devices[neighbours.index(team.own)],
            rank=team.rank,
            local_rank=local_ranks.index(team.rank),
            cores=share_of_cores(team.own.cores, [m.cores for m in neighbours], quota),
            memory_growth=team.settings.memory_growth,
            requested=self.selection.requested,
            is_alone=len(neighbours) == 1,
        )
        outcome = team.all_or_none(lambda: pin_seat(self.backend, seat))
        if all(team.tally(isinstance(outcome, Device)).values):
            assert isinstance(outcome, Device)
            self.accept_device(outcome)
            return
        known = dict(self.selection.verdicts)
        if isinstance(outcome, Verdict):
            known[self.selection.backend] = outcome
        self._use_backend(
            team.all_or_none(lambda: choose(known, team.settings)), self.selection.warnings
        )
        self._pin()

    def accept_device(self, device: Device | None) -> None:
        """Records this rank's device, and raises on all if ranks share one that they may not."""
        team = self.team
        team.announce_device(device)
        is_unshareable = any(team.of_neighbours(self.selection.verdict.unshareable))
        must_differ = self.backend.exclusive and (is_unshareable or not team.settings.share_devices)
        team.all_or_none(lambda: placement.check_distinct(team.neighbours() if must_differ else []))

    def open_vendor_transport(self, preferred: Sequence[str]) -> None:
        self.transports.add_vendor(preferred)
        table = placement_table(self.team, self.transports)
        if self.team.rank == 0:
            log.logger.info("%s", table)


def check_same(facts_by_rank: Tally[dict[str, object]]) -> None:
    if len(facts_by_rank.values) == 1:
        return
    differences = [
        f"  {name}: {name_values_by_rank(enumerate(values))}\n"
        for name in facts_by_rank[0]
        if len(set(values := [str(facts.get(name)) for facts in facts_by_rank])) > 1
    ]
    if differences:
        raise ConfigurationError(
            f"The ranks are set up differently:\n{''.join(differences)}"
            "Give every rank the same variables, arguments and packages."
        )
