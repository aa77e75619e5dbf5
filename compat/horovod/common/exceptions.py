"""Exceptions that scripts name in `except` clauses. An elastic function may also raise them."""


class HorovodInternalError(RuntimeError):
    """Never raised by the layer. A collective that fails raises one of `tf.errors`."""


class HostsUpdatedInterrupt(RuntimeError):
    """Never raised by the layer. When the hosts change, the ranks save and exit.

    Args:
        skip_sync: whether an elastic function that raises this is called again without `sync`.
    """

    def __init__(self, skip_sync: bool = False) -> None:
        super().__init__(skip_sync)
        self.skip_sync = skip_sync


class HorovodVersionMismatchError(ImportError):
    """Never raised by the layer, which is not compiled against a version of TensorFlow.

    Args:
        name: the framework.
        version, installed_version: its present version, and the one that was expected.
    """

    def __init__(self, name: str, version: str, installed_version: str) -> None:
        super().__init__(f"{name} is at version {version}, and not at {installed_version}.")
        self.name, self.version, self.installed_version = name, version, installed_version
