"""Every process-wide patch of Keras, one function each.

A patch is installed once for each Keras in the process, when it is first needed, and stays until
the process ends. Changes to single objects are not listed here: `distribute` overrides methods of
its model, and `DistributedOptimizer` those of its optimizer.
"""

from collections.abc import Callable
from copy import copy, deepcopy
from functools import cache, wraps
from types import SimpleNamespace
from typing import Any

from ...graph.tf_internals import no_autograph
from . import internals
from .internals import AgreeOnLengths, Moments, UpdateHandler


@cache
def patch_batch_norm_moments(
    keras: Any, applies_to: Callable[[Any], bool], moments: Moments
) -> None:
    """`BatchNormalization._moments` calls `moments` for the layers that `applies_to` accepts.

    It may go when `synchronized=True` can use a reduction other than that of `tf.distribute`.
    """
    name, method = internals.intercepted_moments(keras, applies_to, moments)
    setattr(keras.layers.BatchNormalization, name, method)


@cache
def patch_batch_norm_config(keras: Any) -> None:
    """`BatchNormalization.get_config` includes `synchronized=True`.

    It may go with Keras 2, which reads that flag from a saved model but does not write it.
    """
    original = keras.layers.BatchNormalization.get_config

    @wraps(original)
    def get_config(layer: Any) -> Any:
        return original(layer) | ({"synchronized": True} if layer.synchronized else {})

    keras.layers.BatchNormalization.get_config = get_config


@cache
def patch_loss_scale_optimizer(
    keras: Any, handler_of: Callable[[Any], UpdateHandler | None]
) -> None:
    """`LossScaleOptimizer.apply`, or `apply_gradients` on Keras 2, reduces before it checks.

    A loss-scale optimizer skips the update after an overflow, so it must see reduced gradients for
    all ranks to decide alike. The class is patched because `compile` creates instances by itself.
    Around an optimizer that is not distributed, it behaves as before.

    It may go when Keras offers a hook for reducing gradients ahead of the check for overflow.
    """
    _intercept_updates(keras, internals.loss_scale_classes(keras), handler_of)


@cache
def patch_make_train_function(keras: Any, prepare: Callable[[Any], None]) -> None:
    """`Model.make_train_function` first calls `prepare(model)`, which may turn `jit_compile` off.

    Keras 3 turns XLA on by default on any accelerator, whether or not the transport supports it.
    It may go when every transport can be called from compiled code.
    """
    original = keras.Model.make_train_function

    @wraps(original)
    def make_train_function(model: Any, *args: Any, **kwargs: Any) -> Any:
        prepare(model)
        return original(model, *args, **kwargs)

    keras.Model.make_train_function = make_train_function


@cache
def patch_optimizers(keras: Any, handler_of: Callable[[Any], UpdateHandler | None]) -> None:
    """The base classes of optimizers hand their updates to `handler_of(optimizer)`, if any.

    So `join` learns the state of the plain optimizer behind a distributed tape. And an update is
    reduced even if a wrapper or a library goes round a distributed optimizer's own method.
    It may go when Keras offers a hook for reducing gradients.
    """
    _intercept_updates(keras, internals.updating_base_classes(keras), handler_of)


def _intercept_updates(
    keras: Any, classes: list[type], handler_of: Callable[[Any], UpdateHandler | None]
) -> None:
    name = internals.update_method(keras)
    for cls in classes:
        setattr(cls, name, internals.intercepted_update(keras, handler_of, getattr(cls, name)))


@cache
def patch_copies(
    keras: Any,
    construct: Callable[..., None],
    load_config: Callable[..., Any],
    copy_model: Callable[..., Any],
) -> None:
    """The constructors and `from_config` of the optimizers' base classes, and a model's copies.

    Each hook gets the original method and its arguments. It may go when a subclass of an optimizer
    can be saved as its base class.
    """
    cls: Any
    for cls in internals.base_optimizer_classes(keras):
        _route(cls, "__init__", construct)
        cls.from_config = classmethod(_routed(cls.from_config.__func__, load_config))
    model = keras.Model
    model.__copy__ = _routed(getattr(model, "__copy__", _copy_by_default), copy_model)
    model.__deepcopy__ = _routed(getattr(model, "__deepcopy__", _deep_copy_by_default), copy_model)


def _copy_by_default(model: Any) -> Any:
    """`copy` takes `__copy__` from the class, so it is given a stand-in whose class has none."""
    return copy(SimpleNamespace(__reduce_ex__=model.__reduce_ex__))


def _deep_copy_by_default(model: Any, memo: dict[int, Any]) -> Any:
    with internals.overriding(model, "__deepcopy__", None):
        duplicate = deepcopy(model, memo)
    vars(duplicate).pop("__deepcopy__", None)  # Early releases of Keras 3 copy the attributes.
    return duplicate


def patch_losses(
    keras: Any,
    call_loss: Callable[..., Any],
    call_container: Callable[..., Any],
    add_loss: Callable[..., Any],
) -> None:
    """The calls of every `Loss`, of the container of a model's losses and of `Layer.add_loss`.

    Each hook gets the original method and its arguments. Classes are patched because Keras makes
    losses from strings and functions in the middle of a step. Subclasses that have their own
    `__call__` are patched too, as far as they exist by now.

    It may go when Keras's losses can use a reduction other than that of `tf.distribute`.
    """
    container, classes = internals.losses_container(keras), [keras.losses.Loss]
    for cls in classes:
        classes += cls.__subclasses__()
        if "__call__" in vars(cls) and cls is not container:
            _route(cls, "__call__", call_loss)
    _route(container, "__call__", call_container)
    _route(keras.layers.Layer, "add_loss", add_loss)


@cache
def patch_metrics(keras: Any, hook: Callable[[Any, str, Any], Any]) -> None:
    """Looking up a metric's `update_state` or `result` gives `hook(metric, name, method)`.

    The lookup is patched, and not the methods, because every subclass overrides them and Keras 2
    replaces them on each instance. It may go with the patch of the losses.
    """
    original = keras.metrics.Metric.__getattribute__

    def look_up(metric: Any, name: str) -> Any:
        found = original(metric, name)
        return hook(metric, name, found) if name in ("update_state", "result") else found

    keras.metrics.Metric.__getattribute__ = look_up


@cache
def patch_epoch_length(keras: Any, take_agreement: Callable[[], AgreeOnLengths | None]) -> None:
    """Keras's loops get as many steps as the longest rank has, while a distributed model asks.

    It may go when `fit` can be told to go on after its data has ended.
    """
    setattr(*internals.intercepted_epoch_length(keras, take_agreement))


@cache
def patch_end_of_batch(keras: Any, has_run: Callable[[Any], bool]) -> None:
    """`CallbackList` skips `on_*_batch_end` unless `has_run(model)`.

    A rank learns only in its next step that another has stopped, and then does not take that step.
    It may go when a step can end Keras's loop without a warning about the data.
    """

    def end_batch(original: Callable[..., None], callbacks: Any, *args: Any, **kwargs: Any) -> None:
        if has_run(callbacks.model):
            original(callbacks, *args, **kwargs)

    for name in ("on_train_batch_end", "on_test_batch_end"):
        _route(keras.callbacks.CallbackList, name, end_batch)


def patch_start_of_training(keras: Any, hook: Callable[..., None]) -> None:
    """`CallbackList.on_train_begin` calls `hook` with the original method and its arguments.

    Only there can one get hold of the list, to act before and after all the callbacks in it. It
    may go when a callback can.
    """
    _route(keras.callbacks.CallbackList, "on_train_begin", hook)


def patch_saves(keras: Any, save: Callable[..., Any], back_up: Callable[..., None]) -> None:
    """`Model.save`, `save_weights` and `export`, and the save of a `BackupAndRestore`.

    Each hook gets the original method and its arguments. It may go when Keras writes under another
    name and renames.
    """
    for name in ("save", "save_weights", "export"):
        _route(keras.Model, name, save)
    if name_of_backup := internals.backup_method(keras):
        _route(keras.callbacks.BackupAndRestore, name_of_backup, back_up)


@cache
def _route(cls: type, name: str, hook: Callable[..., Any]) -> None:
    setattr(cls, name, _routed(getattr(cls, name), hook))


def _routed(original: Callable[..., Any], hook: Callable[..., Any]) -> Any:
    @no_autograph
    @wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    return method
