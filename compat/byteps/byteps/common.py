"""Starting and ending the job, and this rank's place in it."""

import logging
import os
import sys
from contextlib import suppress

import devices
from horovod.common import basics
from horovod.common import variables as horovod_variables

from . import _variables

# The short job that finds the hosts is to touch no accelerator, and to leave no trace.
_BARE_JOB: horovod_variables.Changes = {
    "RANKWISE_BACKEND": "cpu",
    "RANKWISE_TRANSPORT": "mpi",
    "RANKWISE_TIMELINE": "off",
    "RANKWISE_LOG_LEVEL": "warning",
}

_is_suspended = False


def init(lazy: bool = True) -> None:
    """Joins the job. It pins no device: the transport follows the one that the script chooses.

    Args:
        lazy: unused, since there are no servers to contact.

    Raises:
        ConfigurationError: if the variables ask for asynchronous training, for a server, or for
            workers that are not in this job.

    Example:
        bps.init()
        if gpus := tf.config.list_physical_devices("GPU"):
            tf.config.set_visible_devices(gpus[bps.local_rank()], "GPU")
    """
    global _is_suspended
    _is_suspended = False
    is_new = not basics.is_initialized()
    basics.init()
    try:
        _adopt(devices.current())
    except devices.ConfigurationError:
        if is_new:  # A script that catches the error must not go on to train.
            shutdown()
        raise
    is_first_rank = is_new and rank() == 0 and not devices.is_child_of_rank()
    if is_first_rank and (ignored := _variables.without_effect(os.environ)):
        logging.getLogger("rankwise").warning(
            "These BytePS settings are accepted, but have no effect here: %s.", ", ".join(ignored)
        )


def shutdown() -> None:
    """Leaves the job. `init` may be called again afterwards.

    Example:
        bps.shutdown()
    """
    basics.shutdown()


def suspend() -> None:
    """Makes this module's calls raise until `resume`.

    The job stays open, so that functions and graphs that have been traced still run afterwards.

    Example:
        bps.suspend()
    """
    global _is_suspended
    _is_suspended = True


def resume(num_workers: int, num_servers: int, global_rank: int, context: object = None) -> None:
    """Goes on with the same job. Rankwise changes a job's size only by starting it again.

    Args:
        num_workers, global_rank: the job's hosts and this process's rank, as before `suspend`.
        num_servers, context: unused.

    Raises:
        ConfigurationError: if they have changed.

    Example:
        bps.resume(int(os.environ["DMLC_NUM_WORKER"]), 0, own_rank)
    """
    init()
    job = current()
    if (num_workers, global_rank) != (job.node_count, job.rank):
        message = (
            f"resume(num_workers={num_workers!r}, global_rank={global_rank!r}) would change the "
            f"job, where they are {job.node_count} and {job.rank}. For a job that grows and "
            "shrinks, resume from checkpoints under `rankwise run --min-ranks`."
        )
        suspend()
        raise devices.ConfigurationError(message)


def size() -> int:
    """The number of ranks in the job.

    Example:
        global_batch = batch_per_rank * bps.size()
    """
    return current().size


def rank() -> int:
    """This process's rank in the job, from 0 to `size() - 1`.

    Example:
        dataset = dataset.shard(bps.size(), bps.rank())
    """
    return current().rank


def local_size() -> int:
    """The number of ranks on this host.

    Example:
        threads_per_rank = cores_per_host // bps.local_size()
    """
    return current().local_size


def local_rank() -> int:
    """This process's rank on its host, from 0 to `local_size() - 1`.

    Example:
        gpu = tf.config.list_physical_devices("GPU")[bps.local_rank()]
    """
    return current().local_rank


def get_pushpull_speed() -> tuple[int, float]:
    """BytePS's answer for "no sample", since none is taken. `RANKWISE_TIMELINE` times each call.

    Example:
        milliseconds, megabytes_per_second = bps.get_pushpull_speed()  # (0, -5.0)
    """
    return 0, -5.0


def current() -> devices.Context:
    """The running job. Before `init`, and after `suspend`, it raises a `ValueError`."""
    if _is_suspended:
        raise ValueError("BytePS is suspended. Call bps.init() or bps.resume() first.")
    if not basics.is_initialized():
        raise ValueError("BytePS has not been initialized. Call bps.init() first, on every rank.")
    return devices.current()


def set_variables() -> None:
    """Sets the `DMLC_*` variables at import, since scripts read them before they call `init`.

    No launcher's variables number the hosts in every layout, so the ranks meet for a moment.
    """
    is_running = devices.is_initialized()
    with horovod_variables.changed(horovod_variables.translate(os.environ) | _BARE_JOB):
        context = devices.current() if is_running else devices.initialize(pin=False)
    # `init` reports it. A script may catch an import's error, and then train without BytePS.
    with suppress(devices.ConfigurationError):
        _adopt(context)
    if not is_running:
        devices.shutdown()


def _adopt(context: devices.Context) -> None:
    """Makes the variables describe the job, unless they ask for another."""
    request, command = _variables.read(os.environ), sys.orig_argv
    _variables.check_synchronous(request, command)
    if request.role != "worker":
        reason = f"DMLC_ROLE={request.role} is set, but Rankwise has no servers and no scheduler."
        raise _variables.refusal(request, reason, command)
    if not request.is_met_by(context):
        reason = (
            f"The variables speak of a larger job ({request.summary}) than this one (ranks: "
            f"{context.size}, hosts: {context.node_count}), which would train apart from the rest."
        )
        raise _variables.refusal(request, reason, command)
    os.environ.update(_variables.describe(context))
