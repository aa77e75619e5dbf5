"""The options of `rankwise run`."""

import os
import shutil

import click

from devices import ConfigurationError

from .mpiexec import find_mpiexec
from .plan import plan_launch


@click.command(context_settings={"allow_interspersed_args": False}, no_args_is_help=True)
@click.option(
    "-n", "-np", "ranks", type=click.IntRange(min=1), required=True, help="Ranks to start."
)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(ranks: int, command: tuple[str, ...]) -> None:
    """Run COMMAND as N ranks on this machine: rankwise run -n 2 python train.py"""
    try:
        if shutil.which(command[0]) is None:
            raise ConfigurationError(
                f"{command[0]!r} is not a program on PATH or an executable file. "
                "For a script, put `python` in front of it."
            )
        arguments, environment = plan_launch(find_mpiexec(), ranks, command, os.environ)
    except ConfigurationError as error:
        raise click.ClickException(str(error)) from None
    # mpiexec takes over this process, so that signals and the exit code need no relay.
    os.execve(arguments[0], arguments, environment)
