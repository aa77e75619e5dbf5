"""What surrounds every call into `collectives`: the process set, and Horovod's errors."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from typing import Any, TypeVar, cast

import tensorflow as tf

import collectives

from ..._internals import may_be_differentiated
from ..._session import in_session_graph
from ...common import job as jobs
from ...common.process_sets import ProcessSet, global_process_set, group_of, reopen_groups

Function = TypeVar("Function", bound=Callable[..., Any])


def entry_point(function: Function) -> Function:
    """Keeps AutoGraph out, and reports a rank that has left with the error that Horovod uses."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except tf.errors.AbortedError as error:
            message = f"Horovod has been shut down. {error.message}"
            raise tf.errors.UnknownError(None, None, message) from None

    wrapper = tf.autograph.experimental.do_not_convert(call)
    wrapper.__defaults__ = getattr(inspect.unwrap(function), "__defaults__", None)  # for libraries
    return cast(Function, wrapper)


def collective(function: Function) -> Function:
    """An entry point that is a step of its `process_set`, or of all ranks if it takes none.

    So if it refuses an argument on one rank, the others' call fails too, and does not meet this
    rank's next one.
    """
    names = list(inspect.signature(function).parameters)
    place = names.index("process_set") if "process_set" in names else len(names)

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if jobs.running() is None:
            return function(*args, **kwargs)
        given = args[place] if place < len(args) else kwargs.get("process_set", global_process_set)
        try:
            group = group_of(given)
        except (TypeError, ValueError):
            with suppress(TypeError), collectives.step(group=cast(Any, "unknown")):
                pass  # Rankwise has now seen a call whose group is not known.
            raise
        with collectives.step(group=group):
            return function(*args, **kwargs)

    return entry_point(cast(Function, call))


def current_job_for_op() -> jobs.Job:
    """The current job. Before `init` it raises a TensorFlow error, as Horovod's ops do."""
    job = jobs.running()
    if job is None:
        raise tf.errors.FailedPreconditionError(None, None, jobs.NOT_INITIALIZED)
    return job


def ready_group(process_set: ProcessSet) -> collectives.Group | None:
    """The group of a set that is about to be used. The first use opens the transport."""
    job = current_job_for_op()
    group = group_of(process_set)
    if job.awaits_devices and group is None:
        _follow_devices(job)
    return group


def _follow_devices(job: jobs.Job) -> None:
    """Opens the transport for the device that the script has chosen.

    That takes an eager collective, but most scripts build a graph first. All ranks make one here,
    at their first use of the global set.
    """
    for_session = in_session_graph()
    if for_session and job.context.backend == "cpu":
        return  # The CPU needs no vendor transport, and a Session's collectives work without one.
    job.awaits_devices = False
    if job.context.transport is None:
        with tf.init_scope():
            if for_session:
                _grow_memory()
            collectives.allgather_object(None, name="first use")  # This creates no tensor.
            if job.context.transport != "mpi":
                reopen_groups(job)


def _grow_memory() -> None:
    """Turns memory growth on, since the transport starts the device before a `ConfigProto` can."""
    accelerators = [each for each in tf.config.get_visible_devices() if each.device_type != "CPU"]
    if len(accelerators) == 1:
        with suppress(RuntimeError):  # it has started already
            tf.config.experimental.set_memory_growth(accelerators[0], True)


def is_non_member(group: collectives.Group | None) -> bool:
    return group is not None and group.rank is None


def non_member_message(process_set: ProcessSet) -> str:
    return (
        f"Rank {jobs.current().context.rank} is not in {process_set}, so it cannot join its "
        "collectives. Guard the call with `if process_set.included():`."
    )


def fail_as_non_member(values: Any, process_set: ProcessSet, keeps_rows: bool = True) -> Any:
    """Placeholders for a collective's results on a rank outside its set, which fail if run.

    All ranks may build the same graph, as long as only the members run that part. An eager call
    fails at once.
    """
    message = non_member_message(process_set)
    if tf.executing_eagerly():
        raise tf.errors.InvalidArgumentError(None, None, message)

    def placeholder(value: tf.Tensor) -> tf.Tensor:
        shape = value.shape if keeps_rows else tf.TensorShape([None]) + value.shape[1:]
        return tf.compat.v1.placeholder_with_default(tf.identity(value), shape)

    with tf.control_dependencies([tf.Assert(False, [message])]):
        return tf.nest.map_structure(placeholder, values, expand_composites=True)


@contextmanager
def as_invalid_argument(*kinds: type[Exception]) -> Iterator[None]:
    """Turns these exceptions into the error with which Horovod's ops reject an argument."""
    try:
        yield
    except kinds as error:
        if isinstance(error, TypeError) and not tf.executing_eagerly():
            raise  # as TensorFlow does for a dtype that an op of a graph does not take
        raise tf.errors.InvalidArgumentError(None, None, str(error)) from None


def part_name(name: str | None, part: object) -> str | None:
    """The name for one of several collectives that make up a call."""
    return None if name is None else f"{name}_{part}"


def with_gradient_times(factor: float, tensor: tf.Tensor) -> tf.Tensor:
    """Scales the gradient of `tensor`. Some of Horovod's gradients are multiples of Rankwise's."""
    if factor == 1 or not tensor.dtype.is_floating:
        return tensor

    @tf.custom_gradient  # type: ignore[untyped-decorator]
    def scaled(value: tf.Tensor) -> Any:
        return tf.identity(value), lambda upstream: tf.convert_to_tensor(upstream) * factor

    return scaled(tensor) if may_be_differentiated() else tensor
