"""What a user can ask of `rankwise run`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from devices import ConfigurationError


@dataclass(frozen=True)
class RunOptions:
    """One field per option. `rankwise run --help` explains them."""

    command: Sequence[str]
    ranks: int | None = None
    hosts: str | None = None
    """As typed: `a:4,b:4`."""
    hostfile: Path | None = None
    ssh_port: int | None = None
    ssh_identity_file: Path | None = None
    network_interfaces: Sequence[str] = ()
    """Names or CIDR ranges. An entry may hold several, with commas between."""
    exports: Sequence[str] = ()
    """Each `NAME` or `NAME=VALUE`."""
    backend: str | None = None
    hierarchical_allreduce: bool | None = None
    bind: bool = True
    tag_output: bool = False
    timestamp_output: bool = False
    output_directory: Path | None = None
    mpi_args: str = ""
    """Split into words as a shell would."""
    start_timeout: float | None = None
    grace_period: float = 10.0
    dry_run: bool = False

    def check(self) -> None:
        if not self.command:
            raise ConfigurationError("No command was given. Add one, such as `python train.py`.")
        for option, value, least in (
            ("-n", self.ranks, 1),
            ("--start-timeout", self.start_timeout, 0),
            ("--grace-period", self.grace_period, 0),
        ):
            if value is not None and not value >= least:
                raise ConfigurationError(f"{option} {value} is not valid. Use {least} or more.")
