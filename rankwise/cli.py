"""The command line."""

from importlib import import_module

import click

_COMMANDS = ("run", "bench")


class _LazyGroup(click.Group):
    """Imports only the command in use, so that `doctor` works where `import devices` does not."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name not in _COMMANDS:
            return None
        command: click.Command = getattr(import_module(f".{name}.command", __package__), name)
        return command


@click.group(cls=_LazyGroup)
@click.version_option(package_name="rankwise")
def main() -> None:
    """One TensorFlow script on GPUs, Gaudi, XPUs or CPUs."""
