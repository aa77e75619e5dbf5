"""Finds a user's files that `import` would take for Rankwise's packages."""

from collections.abc import Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NamedTuple

_PACKAGES = ("devices", "collectives", "rankwise", "rankwise_plugins", "horovod", "byteps")
_HOME = Path(__file__).parents[2]


class ImportConflict(NamedTuple):
    """A module that Python finds before one of Rankwise's packages."""

    package: str
    path: Path
    """The module's file, or the package's folder."""

    @property
    def is_source_tree(self) -> bool:
        """Whether the conflict is a checkout of Rankwise, which gets only a warning."""
        return (self.path.parent / "collectives/native").is_dir()

    def __str__(self) -> str:
        if self.is_source_tree:
            return (
                f"{self.path.parent} holds Rankwise's source, which shadows the installed packages "
                "for a script that lies right there. Keep your scripts in another folder."
            )
        return (
            f"{self.path} shadows Rankwise's `{self.package}` package, so `import {self.package}` "
            "would load it instead. Rename it."
        )


def find_conflicts(
    folder: Path, search_path: Sequence[str], home: Path = _HOME
) -> list[ImportConflict]:
    """The conflicts that a script in `folder` would have. `home` is where Rankwise is installed."""
    folders = list(dict.fromkeys(Path(entry).resolve() for entry in [str(folder), *search_path]))
    if home.resolve() in folders:
        del folders[folders.index(home.resolve()) :]
    conflicts = []
    for package in _PACKAGES:
        ours = home / package / "__init__.py"
        for place in folders if ours.exists() else ():
            spec = PathFinder.find_spec(package, [str(place)])
            # A folder without __init__.py has no origin, and gives way to a real package.
            if spec and spec.origin and not ours.samefile(spec.origin):
                file = Path(spec.origin)
                conflicts.append(
                    ImportConflict(package, file.parent if file.stem == "__init__" else file)
                )
    return conflicts


def without_conflicts(search_path: Sequence[str], conflicts: Sequence[ImportConflict]) -> list[str]:
    """Moves the conflicts' folders to the end of the path. They stay, as one may hold a plugin."""
    folders = {conflict.path.parent for conflict in conflicts}
    return sorted(search_path, key=lambda entry: Path(entry).resolve() in folders)
