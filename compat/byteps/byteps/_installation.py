"""Checks, on import, that the Horovod layer is installed and that the real BytePS is not."""

from importlib.machinery import PathFinder
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

_FIX = "In Rankwise's checkout, run `pip install ./compat ./compat/byteps`."


def check() -> None:
    _check_horovod_layer()
    from horovod._installation import check_not_mixed

    check_not_mixed("BytePS", Path(__file__).resolve().parent, "./compat ./compat/byteps")


def _check_horovod_layer() -> None:
    """It looks without importing, since `horovod` may be the real one."""
    spec = find_spec("horovod")
    folders = (spec and spec.submodule_search_locations) or []
    if PathFinder.find_spec("_installation", folders) is None:
        first = " Uninstall the real Horovod first, which has that package's name." * bool(folders)
        raise ImportError(
            f"rankwise-byteps needs rankwise-horovod, which is missing. {_FIX}{first}"
        )
    # The adapters are private, so they may change from one release to the next.
    own, shared = (_version(f"rankwise-{name}") for name in ("byteps", "horovod"))
    if own and shared and own != shared:
        raise ImportError(f"rankwise-byteps {own} cannot use rankwise-horovod {shared}. {_FIX}")


def _version(name: str) -> str | None:
    return next((each.version for each in distributions(name=name)), None)
