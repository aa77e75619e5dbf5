"""Every use of a private name of TensorFlow or Keras, and every branch on Keras's version.

The layer imports only public names of Rankwise, so it cannot share Rankwise's modules of this kind.
The branches for Keras 2 may go when the layer stops supporting it, and a private name when there is
a public equivalent. `test_horovod_internals.py` checks each name.
"""

import inspect
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.record import could_possibly_record

PAIR_COMPUTING_METHODS = ("compute_gradients", "_compute_gradients")
"""The method of Keras 2 that returns (gradient, variable) pairs. Legacy optimizers hide it."""


def may_be_differentiated() -> bool:
    """Whether a tape may be recording, or `tf.gradients` may be called later."""
    return not tf.executing_eagerly() or bool(could_possibly_record())


def is_compiling() -> bool:
    """Whether the graph that is being built is for XLA."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def tf_variable(variable: Any) -> Any:
    """Keras 3's variables wrap TensorFlow's, and a script may hand over either."""
    return variable.value if hasattr(variable, "path") else variable


def innermost(optimizer: Any) -> Any:
    """The optimizer inside a loss-scale optimizer, or else the optimizer itself."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def optimizer_variables(optimizer: Any) -> list[Any]:
    """The variables of an optimizer, which a legacy one returns from a method. None has none."""
    variables: Any = getattr(optimizer, "variables", ())
    return list(variables() if callable(variables) else variables)


def _is_legacy(optimizer: Any) -> bool:
    """Whether this is one of Keras 2's `keras.optimizers.legacy`."""
    return hasattr(optimizer, "_create_all_weights")


def has_slots(optimizer: Any) -> bool:
    """Whether a Keras optimizer has made the variables that it keeps for each weight."""
    inner = innermost(optimizer)
    if _is_legacy(inner):
        return bool(inner._slots)
    return bool(getattr(inner, "built", False) or getattr(inner, "_built", False))


def build_optimizer(optimizer: Any, variables: Sequence[Any]) -> None:
    """Makes the slots that the first update of these variables would make."""
    inner = innermost(optimizer)
    if _is_legacy(inner):
        inner._create_all_weights(variables)
    else:  # Only Keras 3 has `built`, and there a loss-scale optimizer has variables to build too.
        (optimizer if hasattr(inner, "built") else inner).build(list(variables))


def optimizer_state(optimizer: Any, variables: Sequence[Any]) -> list[Any]:
    """All that decides the next update of `variables`, in the same order in every process."""
    inner = innermost(optimizer)
    if _is_legacy(inner):
        # It lists its slots in the order of their creation, and makes its settings on first use.
        slots = (inner._slots.get(variable._unique_id, {}) for variable in variables)
        inner._create_hypers()
        state = [inner.iterations, *(each[name] for each in slots for name in sorted(each))]
        state += [value for _, value in sorted(inner._hyper.items())]
    else:
        state = [*optimizer_variables(optimizer), *optimizer_variables(inner)]
        state.append(getattr(inner, "_learning_rate", None))
    if inner is not optimizer and getattr(optimizer, "dynamic", False):  # Keras 2's loss scale
        state += [optimizer._loss_scale.current_loss_scale, optimizer._loss_scale.counter]
    return list({id(each): each for each in state if hasattr(each, "assign")}.values())


def learning_rate(optimizer: Any) -> Any:
    """The variable or the schedule that gives the learning rate."""
    inner = innermost(optimizer)
    # With a schedule, Keras 2's `learning_rate` is a variable that each step overwrites. Only
    # legacy optimizers lack the private name.
    return inner._learning_rate if hasattr(inner, "_learning_rate") else inner.learning_rate


def velocities(optimizer: Any) -> list[Any]:
    """The momentum slots of SGD or RMSprop. There are none before the first step."""
    found = getattr(optimizer, "momentums", None) or getattr(optimizer, "_momentums", ())
    return [velocity for velocity in found if hasattr(velocity, "assign")]


def legacy_optimizer_classes(keras: Any) -> dict[str, type]:
    """Keras 2's legacy optimizers by name. Keras 3 loads such optimizers as its own."""
    if hasattr(keras, "ops"):  # `tf.keras` does not always have a version number.
        return {}
    members = vars(keras.optimizers.legacy).items()
    return {name: cls for name, cls in members if isinstance(cls, type)}


def steps_per_execution(model: Any) -> int:
    """How many batches `fit` runs between two calls of its callbacks."""
    count = getattr(model, "steps_per_execution", None)
    # Keras 2 has a variable, which is unused in a Session.
    return int(count) if count is not None and tf.executing_eagerly() else 1


def _calling_frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame.f_back if frame else None:
        yield frame


def move_to_end(callback: Any) -> list[Any]:
    """Makes a callback the last of its `CallbackList`, and returns the others.

    A callback calls it in `set_params`. Keras does not hand over the list, so this looks in the
    callers' frames.
    """
    for frame in _calling_frames():
        owner = frame.f_locals.get("self")
        members = getattr(owner, "callbacks", None) if hasattr(owner, "set_params") else None
        if isinstance(members, list) and callback in members:
            others = [each for each in members if each is not callback]
            owner.callbacks = [*others, callback]  # type: ignore[union-attr]
            return others
    return []


def skip_batches(count: int) -> bool:
    """Has the epoch that `fit` is beginning read past `count` batches, and go on from that index.

    A callback calls it in `on_epoch_begin`. Keras hands callbacks nothing that decides an epoch's
    steps, so this looks in the frame of `fit`. It returns False if that loop is not a known one,
    as in a Session. Whole executions of `steps_per_execution` are skipped.
    """
    for frame in _calling_frames():
        if frame.f_code.co_name != "fit":
            continue
        if (loop := frame.f_locals.get("data_handler")) and "iterator" in frame.f_locals:  # Keras 2
            count -= count % int(loop._steps_per_execution)
            _read_past(frame.f_locals["iterator"], count)
            loop._initial_step = count
            return True
        if loop := frame.f_locals.get("epoch_iterator"):
            _skip_in_keras_3(loop, count - count % loop.steps_per_execution)
            return True
    return False


def _skip_in_keras_3(loop: Any, count: int) -> None:
    name = "_enumerate_iterator" if hasattr(loop, "_enumerate_iterator") else "enumerate_epoch"

    def later_steps() -> Iterator[Any]:
        delattr(loop, name)  # The next epoch is whole.
        for step in getattr(loop, name)():
            if step[0] >= count:
                yield step
            else:
                _read_past(step[-1], loop.steps_per_execution)

    setattr(loop, name, later_steps)


def _read_past(iterator: Iterator[Any], count: int) -> None:
    for _ in range(count):
        next(iterator, None)


class BeforeMoments:
    """A mixin for `BatchNormalization` that calls `_before_moments` ahead of the statistics."""

    def _before_moments(self) -> None:
        raise NotImplementedError

    def _moments(self, *args: Any, **kwargs: Any) -> Any:
        self._before_moments()
        layer: Any = super()
        return layer._moments(*args, **kwargs)
