"""Checks, on import, that Rankwise is installed and that the real Horovod is not."""

import warnings
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent


def check() -> None:
    if find_spec("rankwise") is None:
        raise ImportError(
            "rankwise-horovod needs Rankwise, which is not installed. In Rankwise's checkout, "
            'run `pip install ".[cpu]"`, or name the extra for your accelerator.'
        )
    for real in distributions(name="horovod"):
        folder = Path(str(real.locate_file("horovod"))).resolve()
        if folder == PACKAGE:
            raise ImportError(
                f"Horovod {real.version} and rankwise-horovod are both installed, and have "
                f"overwritten each other's files in {folder}. Run `pip uninstall horovod "
                "rankwise-horovod`, and then, in Rankwise's checkout, `pip install ./compat`."
            )
        warnings.warn(
            f"Horovod {real.version} is installed in {folder}, but `import horovod` finds "
            f"rankwise-horovod first, in {PACKAGE}. Uninstall the one that you do not mean to use.",
            RuntimeWarning,
            stacklevel=2,
        )
