"""Decides the mpiexec command and environment for `rankwise run`, without starting the job."""

import secrets
import shlex
import shutil
import socket
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from devices import ConfigurationError
from devices.internal import (
    OPEN_MPI,
    LauncherKind,
    detect_launch,
    is_typed_in_shell,
    read_settings,
    variable_of,
)

from . import environment, network, probe
from .allocations import choose_hosts
from .hosts import THIS_MACHINE, Host, HostList, explain_placement, place_ranks
from .mpiexec import (
    Mpiexec,
    Request,
    asks_for_binding,
    build_command,
    check_size,
    chooses_hosts,
    in_rank_order,
    loopback,
    remote,
    schedulers,
)
from .options import RunOptions, is_elastic, may_restart, names_hosts
from .rank.config import RankConfig
from .rank.signals import HYDRA_STAND_INS, OPEN_MPI_STAND_INS
from .rank.standard_input import HYDRA_WINDOW_BYTES, OPEN_MPI_WINDOW_BYTES

__all__ = ["plan_launch"]

# The ranks write to pipes, where Python would hold back progress until a buffer fills.
_UNBUFFERED = {"PYTHONUNBUFFERED": "1"}


@dataclass(frozen=True)
class LaunchPlan:
    """How to start one job."""

    arguments: Sequence[str]
    """The command line of mpiexec."""
    environment: Mapping[str, str]
    """The whole environment of mpiexec."""
    hosts: Sequence[Host]
    """The hosts that get ranks, each with its number of them as `slots`."""
    supervised_arguments: Sequence[str]
    """The command line for `rankwise run` itself, to which the rank wrappers report."""
    config: RankConfig
    """What that tells the rank wrappers."""
    is_local: bool
    is_hydra: bool
    notices: Sequence[str] = ()
    """Warnings about the hosts, such as that a part of the allocation stays idle."""

    def hosts_by_rank(self) -> list[Host]:
        return [host for host in self.hosts for _ in range(host.slots)]


def plan_launch(
    options: RunOptions, environ: Mapping[str, str], mpiexec: Mpiexec | None = None
) -> LaunchPlan:
    """Works out how to start a job, and neither starts it nor changes this process.

    Args:
        options: the command, and the options of `rankwise run`.
        environ: the environment that the job is started from.
        mpiexec: the launcher to plan for. By default, that of the MPI library which mpi4py loads.

    Returns:
        A plan whose `arguments` and `environment` are those of mpiexec.

    Raises:
        ConfigurationError: for a bad option or setting, which thus fails once and not per rank.

    Example:
        import os
        import subprocess

        plan = plan_launch(RunOptions(["python", "train.py"], ranks=2), os.environ)
        subprocess.run(plan.arguments, env=plan.environment)
    """
    if may_restart(options):
        raise ConfigurationError("A plan starts a job once. For one that restarts, call run_job.")
    return Planner(options, environ, mpiexec).plan_once()


class Planner:
    """Plans one job, for any hosts. It looks at this machine once, however often it is asked."""

    def __init__(
        self, options: RunOptions, environ: Mapping[str, str], mpiexec: Mpiexec | None = None
    ) -> None:
        options.check()
        self.options, self.environ, self._mpiexec = options, environ, mpiexec
        _check_not_launched(environ, self._names_other_hosts)
        self._exports = environment.read_exports(options.exports, environ) | _settings_of(options)
        self._variables = _UNBUFFERED | environment.inherited(environ) | self._exports
        self._findings: dict[bool, probe.Findings] = {}

    def list_hosts(self) -> HostList:
        """The hosts of the options, or of the allocation, or this machine."""
        options, slots = self.options, self.options.slots_per_host
        hostfile = options.hostfile and environment.expand_home(options.hostfile, self.environ)
        listed = choose_hosts(options.hosts, hostfile, self.environ, slots) or THIS_MACHINE
        if slots and not names_hosts(options):
            hosts = tuple(host._replace(slots=slots) for host in listed.hosts)
            return listed._replace(hosts=hosts, slots_are_ranks=True)
        return listed

    def accelerators(self, listed: HostList) -> int:
        """Those of this machine, if it is among the hosts."""
        return self._look(listed).accelerators

    def interfaces(self) -> Sequence[str]:
        return _interfaces(self.options, self._variables, self._exports, ())[0]

    def plan_once(self) -> LaunchPlan:
        listed = self.list_hosts()
        return self.plan(listed, place_ranks(listed, self.options.ranks, self.accelerators(listed)))

    def plan(self, listed: HostList, placed: Sequence[Host], **changes: Any) -> LaunchPlan:
        """`placed` has each host's ranks as its slots. `changes` replace fields of `RankConfig`."""
        options, environ, exports = self.options, self.environ, self._exports
        found = self._look(listed)
        mpiexec, hosts = found.mpiexec, in_rank_order(found.mpiexec, placed)
        is_local = all(host.is_local for host in hosts)
        interfaces, kept = _interfaces(options, self._variables, exports, found.loopback_variables)
        if _runs_here(listed):
            for command in filter(None, (options.command, options.epilogue)):
                _check_program(command, self._variables)
            if interfaces:
                network.require_interfaces(interfaces)

        user_arguments = _split(options.mpi_args)
        variables = {**mpiexec.needed_variables, **found.vendor_variables, **self._variables}
        masks = () if is_local else (name for name in found.device_masks if name not in exports)
        own_masks = {name: variables.pop(name) for name in masks if name in variables}
        prefixes = found.variable_prefixes
        forwarded = environment.forwarded_names(variables, prefixes, options.forward_all)
        is_left_to_mpiexec = listed.source == THIS_MACHINE.source and chooses_hosts(user_arguments)
        request = Request(
            version=mpiexec.version,
            ranks=sum(host.slots for host in hosts),
            hosts=() if is_left_to_mpiexec else hosts,
            variables=variables,
            forwarded={*forwarded, *found.vendor_variables, *exports},
            scheduler=schedulers.find_scheduler(listed.scheduler, environ),
            interfaces=interfaces,
            user_arguments=user_arguments,
            user_binds=asks_for_binding(mpiexec, user_arguments, variables),
            may_restart=may_restart(options),
        )
        _check_can_restart(options, request)
        request = remote.reach_hosts(request, options, environ)
        if loopback.applies_to(request):
            request = replace(request, variables={**found.loopback_variables, **request.variables})
        start, variables = build_command(mpiexec, request)

        config = RankConfig(
            job_id=secrets.token_hex(3),
            command=options.command,
            bind=options.bind and not request.user_binds,
            interfaces=interfaces,
            kept_variables=kept,
            masks_by_host={socket.gethostname(): own_masks} if own_masks else {},
            tag_output=options.tag_output,
            timestamp_output=options.timestamp_output,
            output_directory=self.output_directory(changes.get("attempt", 0)),
            grace_period=read_settings(variables).grace_period,
        )
        config = replace(config, **changes)
        is_hydra = mpiexec.vendor != OPEN_MPI
        supervised = _supervised(config, request, is_hydra)
        plan = LaunchPlan(
            arguments=[*start, *config.to_command()],
            environment=variables,
            hosts=hosts,
            supervised_arguments=[*start, *supervised.to_command()],
            config=supervised,
            is_local=is_local,
            is_hydra=is_hydra,
            notices=explain_placement(listed, hosts, options.ranks, found.accelerators),
        )
        check_size(plan.supervised_arguments, variables)
        return plan

    def output_directory(self, attempt: int) -> str:
        """The folder of one attempt's output files, or nothing if there are none."""
        if self.options.output_directory is None:
            return ""
        folder = environment.expand_home(self.options.output_directory, self.environ).absolute()
        return str(folder / f"attempt.{attempt}" if attempt else folder)

    def _names_other_hosts(self) -> bool:
        if self.options.host_discovery_script:
            return True
        return names_hosts(self.options) and not all(h.is_local for h in self.list_hosts().hosts)

    def _look(self, listed: HostList) -> probe.Findings:
        if (runs_here := _runs_here(listed)) not in self._findings:
            question = probe.Question(runs_here, self._mpiexec)
            self._findings[runs_here] = probe.look_from_child(question, self._variables)
        return self._findings[runs_here]


def _runs_here(listed: HostList) -> bool:
    return any(host.is_local for host in listed.hosts)


def _check_can_restart(options: RunOptions, request: Request) -> None:
    if request.may_restart and request.diverts_errors():
        raise ConfigurationError(
            f"--mpi-args {options.mpi_args!r} diverts the ranks' standard error, through which a "
            "job that restarts learns how they fare. Use --output-directory instead."
        )
    if is_elastic(options) and chooses_hosts(request.user_arguments):
        raise ConfigurationError(
            f"--mpi-args {options.mpi_args!r} fixes the hosts, so the job could not change its "
            "size. Name them with -H or --hostfile instead."
        )


def _supervised(config: RankConfig, request: Request, is_hydra: bool) -> RankConfig:
    reports = not request.diverts_errors()
    window = HYDRA_WINDOW_BYTES if is_hydra else OPEN_MPI_WINDOW_BYTES
    return replace(
        config,
        stand_ins=[*(HYDRA_STAND_INS if is_hydra else OPEN_MPI_STAND_INS).items()],
        reports=reports,
        input_window=window if reports and not request.user_gave("s", "stdin") else 0,
    )


def _check_not_launched(environ: Mapping[str, str], names_other_hosts: Callable[[], bool]) -> None:
    launch = detect_launch(environ, is_typed_in_shell())
    if launch is None or environment.is_from_rank(environ):
        return
    # On a platform that starts one process per host, the first may start the job on all of them.
    if launch.launcher.kind is LauncherKind.PLAIN and (launch.size is None or names_other_hosts()):
        return
    if launch.fewest_processes > 1:
        raise ConfigurationError(
            f"`rankwise run` is one of several processes that {launch.launcher.name} started, and "
            "each would start a job of its own. Use only one of the two launchers. To run several "
            f"jobs on purpose, unset {launch.launcher.rank}, and any PMI_* and PMIX_* variables."
        )


def _settings_of(options: RunOptions) -> dict[str, str]:
    given = {
        "backend": options.backend,
        "hierarchical": options.hierarchical_allreduce,
        "grace_period": options.grace_period,
    }
    return {
        variable_of(key): str(value).lower() for key, value in given.items() if value is not None
    }


def _check_program(command: Sequence[str], variables: Mapping[str, str]) -> None:
    if shutil.which(command[0], path=variables.get("PATH")) is None:
        raise ConfigurationError(
            f"{command[0]!r} is not a program on PATH or an executable file. "
            "For a script, put `python` in front of it."
        )


def _interfaces(
    options: RunOptions,
    variables: Mapping[str, str],
    exports: Mapping[str, str],
    affected: Collection[str],
) -> tuple[Sequence[str], Sequence[str]]:
    """The network interfaces, and the libraries' own variables that they must not overwrite.

    A variable from `-x` beats `--network-interface`, and any variable beats HOROVOD_GLOO_IFACE.
    """
    if options.network_interfaces:
        source, values, stronger = "--network-interface", options.network_interfaces, exports
    else:
        source = "HOROVOD_GLOO_IFACE"
        values, stronger = [variables.get(source, "")], variables
    interfaces = network.parse_interfaces(values, source)
    return interfaces, [name for name in affected if interfaces and name in stronger]


def _split(mpi_args: str) -> list[str]:
    try:
        return shlex.split(mpi_args)
    except ValueError as error:
        raise ConfigurationError(
            f"--mpi-args {mpi_args!r} cannot be split into words: {error}. Quote it as for a shell."
        ) from None
