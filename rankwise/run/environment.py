"""Which variables the ranks get."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from devices import ConfigurationError
from devices.internal import LAUNCHERS, SRUN

CHILD_PREFIX = "_RANKWISE_"
"""A rank marks its children with variables of this prefix. A new job's ranks must not get them."""

# Each backend adds its vendor's prefixes to these.
_FORWARDED_PREFIXES = (
    *("RANKWISE_", "HOROVOD_", "BYTEPS_", "PYTHON"),
    *("TF_", "XLA_", "KERAS_", "OMP_", "KMP_", "MKL_", "ONEDNN_"),
    *("MPI4PY_", "MPIR_CVAR_", "MPICH_", "I_MPI_", "MV2_", "MVP_"),
    *("UCX_", "FI_", "RDMAV_", "MLX5_"),
)
_SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "VIRTUAL_ENV", "CONDA_PREFIX")
# The ranks must not inherit the variables of a launcher that started `rankwise run` itself. Slurm's
# can stay, because launcher detection prefers mpiexec's variables to them.
_OF_OTHER_LAUNCHERS = {"PMI_FD", "PMI_PORT"} | {
    launcher.rank for launcher in LAUNCHERS if launcher is not SRUN
}
_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)

# Whole words only, and KEY only at the end or after a telling word, so that UCX_IB_PKEY and
# FI_CXI_PROV_KEY_CACHE count as settings.
_CREDENTIAL = re.compile(
    r"(?:^|_)(?:(?:AUTH|API|ACCESS)?TOKEN|SECRETS?|PASS(?:WORD|WD|PHRASE)|CRED(?:ENTIAL)?S"
    r"|CREDENTIAL|(?:API|ACCESS|PRIVATE|SECRET|LICENSE)_?KEYS?|JWT|BEARER|COOKIE)(?:_|\d|$)"
    r"|_(?:KEY|AUTH|PAT|PSK|PWD)$|PASSWORD",
    re.IGNORECASE,
)
# Terraform shares TensorFlow's prefix, and its inputs and arguments hold secrets under any name.
_OF_TERRAFORM = re.compile(
    r"TF_(?:VAR|CLI|CLOUD|HTTP|BACKEND|REGISTRY|PLUGIN_CACHE|REATTACH|ENCRYPTION|ACC|STATE_PERSIST"
    r"|IN_AUTOMATION)(?:_|$)|TF_(?:INPUT|WORKSPACE|LOG|LOG_(?:PATH|CORE|PROVIDER|SDK).*)$"
)
_URL_WITH_PASSWORD = re.compile(r"://[^/\s:@]*:[^/\s@]+@")
# These describe one host, login or process. Each host has values of its own, or must have none.
_OF_THIS_HOST = re.compile(
    r"HOST|HOSTNAME|HOSTTYPE|MACHTYPE|K_MPI_JOB_ROLE"
    r"|.*_VISIBLE_DEVICES.*|GPU_DEVICE_ORDINAL"
    r"|_|OLDPWD|SHLVL|BASH_FUNC_.*|TMUX.*|STY|USER|LOGNAME|MAIL|_HOROVOD_SECRET_KEY"
    r"|SSH_.*|DISPLAY|XAUTHORITY|XDG_RUNTIME_DIR|XDG_SESSION_.*|DBUS_.*|KRB5CCNAME"
    r"|PMI_.*|PMIX_(?!MCA_).*|SLURMD_.*|SLURM_(?:NODEID|PROCID|LOCALID|GTIDS|TASK_PID|JOB_GPUS)"
    r"|SLURM_(?:.*_ON_NODE|STEP.*|SRUN_.*|PTY_.*|TOPOLOGY_.*|CPU_BIND.*|MEM_BIND.*)"
    r"|LSB_(?:BIND_.*|TASK.*|.*HOSTFILE)|LSF_PM_.*|PBS_(?:NODENUM|TASKNUM|VNODENUM|MOMPORT)"
    r"|SGE_(?:BINDING|HGR_.*)"
)


def is_from_rank(environ: Mapping[str, str]) -> bool:
    return any(name.startswith(CHILD_PREFIX) for name in environ)


def inherited(environ: Mapping[str, str]) -> dict[str, str]:
    """The variables of this process that the ranks may inherit."""
    # A rank sets MPI4PY_RC_INITIALIZE to keep its children from starting MPI.
    stale = _OF_OTHER_LAUNCHERS | ({"MPI4PY_RC_INITIALIZE"} if is_from_rank(environ) else set())
    return {
        name: value
        for name, value in environ.items()
        if not name.startswith(CHILD_PREFIX) and name not in stale
    }


def read_exports(exports: Sequence[str], environ: Mapping[str, str]) -> dict[str, str]:
    """Parses the values of `-x` into variables."""
    values = {}
    for export in exports:
        name, has_value, value = export.partition("=")
        if not _NAME.fullmatch(name):
            raise ConfigurationError(
                f"-x {export!r} does not name a variable. Write `-x NAME` or `-x NAME=VALUE`, "
                "once for each."
            )
        if name.startswith(CHILD_PREFIX):
            raise ConfigurationError(f"-x {name} names a variable that only a rank sets. Drop it.")
        if not has_value and name not in environ:
            raise ConfigurationError(
                f"-x {name} names no variable that is set. Use -x {name}=VALUE."
            )
        values[name] = value if has_value else environ[name]
    return values


def forwarded_names(
    variables: Mapping[str, str], vendor_prefixes: Sequence[str], everything: bool
) -> set[str]:
    """The names of the variables that other hosts get without `-x`."""
    prefixes = (*_FORWARDED_PREFIXES, *vendor_prefixes)

    def is_setting(name: str) -> bool:
        is_known = name.startswith(prefixes) or name in _SEARCH_PATHS
        return is_known and not is_credential(name, variables[name])

    return {
        name
        for name in variables
        if _NAME.fullmatch(name) and not _OF_THIS_HOST.fullmatch(name)
        if everything or is_setting(name)
    }


def is_credential(name: str, value: str) -> bool:
    """Whether a variable looks as if it could hold a secret."""
    return bool(_NAME.fullmatch(name)) and bool(
        _CREDENTIAL.search(name) or _OF_TERRAFORM.match(name) or _URL_WITH_PASSWORD.search(value)
    )


def expand_home(path: Path, environ: Mapping[str, str]) -> Path:
    """Expands a leading `~`, which a shell leaves alone in `--option=~/path`."""
    if path.parts[:1] == ("~",) and environ.get("HOME"):
        return Path(environ["HOME"], *path.parts[1:])
    with suppress(RuntimeError):  # As in a shell, `~name` stays if there is no such user.
        return path.expanduser()
    return path
