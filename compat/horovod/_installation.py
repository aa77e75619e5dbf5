"""Checks, on import, that Rankwise is installed and that the real Horovod is not."""

import warnings
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path


def check() -> None:
    if find_spec("rankwise") is None:
        raise ImportError(
            "rankwise-horovod needs Rankwise, which is not installed. In Rankwise's checkout, "
            'run `pip install ".[cpu]"`, or name the extra for your accelerator.'
        )
    check_not_mixed("Horovod", Path(__file__).resolve().parent, "./compat")


def check_not_mixed(project: str, package: Path, sources: str) -> None:
    """Looks for the real `project` beside the layer in `package`, which installs from `sources`."""
    name = project.lower()
    for real in distributions(name=name):
        folder = Path(str(real.locate_file(name))).resolve()
        if folder == package:
            raise ImportError(
                f"{project} {real.version} and rankwise-{name} are both installed, and have "
                f"overwritten each other's files in {folder}. Run `pip uninstall {name} "
                f"rankwise-{name}`, and then, in Rankwise's checkout, `pip install {sources}`."
            )
        warnings.warn(
            f"{project} {real.version} is installed in {folder}, but `import {name}` finds "
            f"rankwise-{name} first, in {package}. Uninstall the one that you do not mean to use.",
            RuntimeWarning,
            stacklevel=3,
        )
