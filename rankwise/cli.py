"""The command line."""

import click

from .run.command import run


@click.group(commands=[run])
@click.version_option(package_name="rankwise")
def main() -> None:
    """One TensorFlow script on GPUs, Gaudi, XPUs or CPUs."""
