"""What the `DMLC_*` and `BYTEPS_*` variables ask for, and their values for a running job."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from devices import ConfigurationError, Context
from horovod.common.variables import is_on

_ROLES = ("worker", "server", "scheduler")
# These tune or trace BytePS's own engine, or make choices that Rankwise makes by itself.
_WITHOUT_EFFECT = """
    BUILT_IN_HASH_COEF CPU_BLACKLIST DEBUG_SAMPLE_TENSOR ENABLE_GDB ENABLE_IPC ENABLE_MIXED_MODE
    FORCE_DISTRIBUTED KEY_HASH_FN LOG_HIDE_TIME LOG_LEVEL MIN_COMPRESS_BYTES MIXED_MODE_BOUND
    MULTITHREADED_CPU NCCL_GROUP_SIZE NCCL_NUM_RINGS NUMA_DEFAULT_QUOTA NUMA_ROOT_QUOTA
    OMP_THREAD_PER_GPU PARTITION_BYTES PCIE_SWITCH_SIZE REDUCE_ROOTS SCHEDULING_CREDIT SOCKET_PATH
    TELEMETRY_ON THREADPOOL_SIZE TRACE_DIR TRACE_END_STEP TRACE_ON TRACE_START_STEP
    VISIBLE_CPU_CORES
"""


@dataclass(frozen=True)
class Request:
    """The job that BytePS would form from a process's variables."""

    role: str
    workers: int
    """BytePS's word for hosts."""
    local_size: int | None
    """The ranks on each worker, if the variables speak of them."""
    fewest_ranks: int
    """Those that `BYTEPS_GLOBAL_RANK` implies."""
    devices: int
    """The entries of `NVIDIA_VISIBLE_DEVICES`, and at least one."""
    is_async: bool
    interface: str
    summary: str
    """The variables that give the job's size, for messages."""

    def is_met_by(self, context: Context) -> bool:
        """Whether no process that the variables speak of can be missing from this job."""
        if context.size < self.fewest_ranks:
            return False
        if self.local_size is None:
            return context.node_count >= self.workers
        # Hosts may be unequal, and a script that numbers itself may call each rank a worker.
        is_exact = (self.workers, self.local_size) == (context.node_count, context.local_size)
        return is_exact or context.size >= self.workers * self.local_size


def read(environ: Mapping[str, str]) -> Request:
    given: dict[str, int] = {}

    def count(name: str, first: int) -> int:
        """The fewest things that a count, or an index if `first` is 0, speaks of."""
        if not (text := environ.get(name, "").strip()):
            return 0
        if not text.isdecimal() or int(text) < first:
            raise ConfigurationError(
                f"{name}={text!r} is not valid. Use a whole number, {first} or more."
            )
        given[name] = int(text)
        return int(text) + 1 - first

    role = environ.get("DMLC_ROLE", "").strip().lower() or "worker"
    if role not in _ROLES:
        raise ConfigurationError(
            f"DMLC_ROLE={environ['DMLC_ROLE']!r} is not valid. Use one of: {', '.join(_ROLES)}."
        )
    entries = environ.get("NVIDIA_VISIBLE_DEVICES", "").replace(",", " ").split()
    return Request(
        role,
        workers=max(1, count("DMLC_NUM_WORKER", 1), count("DMLC_WORKER_ID", 0)),
        local_size=max(count("BYTEPS_LOCAL_SIZE", 1), count("BYTEPS_LOCAL_RANK", 0)) or None,
        fewest_ranks=count("BYTEPS_GLOBAL_RANK", 0),
        devices=max(1, len(entries)),
        is_async=is_on(environ, "BYTEPS_ENABLE_ASYNC"),
        interface=environ.get("DMLC_INTERFACE", "").strip(),
        summary=" ".join(f"{name}={value}" for name, value in given.items()),
    )


def describe(context: Context) -> dict[str, str]:
    values = {
        "DMLC_ROLE": "worker",
        "DMLC_NUM_WORKER": context.node_count,
        "DMLC_WORKER_ID": context.node_rank,
        "BYTEPS_LOCAL_SIZE": context.local_size,
        "BYTEPS_LOCAL_RANK": context.local_rank,
        "BYTEPS_GLOBAL_RANK": context.rank,
    }
    return {name: str(value) for name, value in values.items()}


def without_effect(environ: Mapping[str, str]) -> list[str]:
    names = (f"BYTEPS_{name}" for name in _WITHOUT_EFFECT.split())
    return [name for name in names if environ.get(name, "").strip()]


def refusal(request: Request, reason: str, command: Sequence[str]) -> ConfigurationError:
    """An error that ends with the `rankwise run` command for the job that was asked for."""
    workers, slots = request.workers, request.local_size or request.devices
    words = ["rankwise", "run", "-n", str(max(workers * slots, request.fewest_ranks))]
    advice = "Start the job with this command"
    if workers > 1:
        hosts = f"HOST1:{slots},HOST2:{slots}" if workers == 2 else f"HOST[1-{workers}]:{slots}"
        words += ["-H", hosts]
        words += ["--network-interface", request.interface] if request.interface else []
        advice = "Start the whole job once, from one host, with your hosts' names in this command"
    if request.is_async:
        words += ["-x", "BYTEPS_ENABLE_ASYNC=0"]
    if request.role != "worker":
        words += ["-x", "DMLC_ROLE=worker"]
    return ConfigurationError(f"{reason} {advice}:\n  {shlex.join([*words, *command])}")


def check_synchronous(request: Request, command: Sequence[str]) -> None:
    if request.is_async:
        reason = "BYTEPS_ENABLE_ASYNC is on, but Rankwise trains only synchronously."
        raise refusal(request, reason, command)
