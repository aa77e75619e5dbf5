"""Makes a Keras model's `fit` and `evaluate` data-parallel.

Keras keeps running its own loops. A few of the model's methods are overridden by instance
attributes, which are not saved with it, and each of those calls the model's `_Overrides`.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, TypeVar

import tensorflow as tf

from ...runtime.groups import Group, process_group_of
from ..data import padding_values_of
from ..gradients import optimizer
from ..gradients.options import Options
from ..keras import patches
from ..keras.internals import (
    is_validation,
    metrics_hook,
    resume_hook,
    set_untracked,
    steps_per_execution,
)
from ..keras.versions import keras_of, warn_if_untested
from ..saves import make_saves_atomic
from ..step_scope import is_alone, setting
from . import callbacks, lengths
from .checks import check_model, check_same_steering, empty_shard_error, is_known_empty
from .loop import Loop
from .replica import Replica
from .routine import Logs
from .scoped_step import install_patches
from .sync import SyncPoint

Model = TypeVar("Model")

_running: ContextVar[tuple[tuple[Any, Loop], ...]] = ContextVar("running_loops", default=())
"""Each model and loop that is running, innermost last. There are two while `fit` validates."""


def distribute(
    model: Model,
    *,
    op: str = "mean",
    compression: str | None = None,
    sparse_as_dense: bool = False,
    group: Group | None = None,
    accumulate: int = 1,
    shard_optimizer: bool = False,
) -> Model:
    """Makes a compiled model's `fit` and `evaluate` data-parallel, in place.

    Every rank calls it, and gets the first rank's weights. Each then calls `fit` with its own part
    of the data (see `ShardedBatches`), and gets what one process would get from the combined
    batches. The learning rate is not scaled.

    Args:
        model: a compiled Keras model with one optimizer.
        op: `mean` or `sum`, how the ranks' gradients are combined.
        compression: `float16` or `bfloat16`, the dtype in which gradients travel.
        sparse_as_dense: whether embedding gradients travel as dense tensors.
        group: the ranks that train together; all by default.
        accumulate: the number of steps whose gradients are averaged for each exchange and update.
        shard_optimizer: whether each rank keeps and updates only its slice of the optimizer's
            state.

    Returns:
        The same model.

    Example:
        model.compile("adam", "mse")
        distribute(model).fit(ShardedBatches((x, y), 256, shuffle=True), epochs=3)
    """
    warn_if_untested(keras_of(model))
    check_model(model)
    options = Options(
        op=op,
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        group=group,
        accumulate=accumulate,
        shard_optimizer=shard_optimizer,
    )
    _Overrides(model, options).install()
    return model


def _loop_of(model: Any) -> Loop | None:
    running = () if is_alone.get() else _running.get()
    return next((loop for owner, loop in reversed(running) if owner is model), None)


def _has_run(model: Any) -> bool:
    loop = _loop_of(model)
    return loop is None or loop.has_run


class _Overrides:
    """The overrides of one model. Each receives Keras's method as its argument `original`."""

    def __init__(self, model: Any, options: Options) -> None:
        self._model, self._given = model, options
        self._keras: Any = keras_of(model)
        self._replica: Replica

    def install(self) -> None:
        model = self._model
        self._adopt_compilation()
        make_saves_atomic(model)
        self._override({"compile": self._compile, "fit": self._fit_on_one_rank})
        if self._replica.options.ranks > 1:
            self._take_over_loops()
            if not is_alone.get():
                self._replica.share_state(with_optimizer=False)

    def _take_over_loops(self) -> None:
        model = self._model
        overrides: dict[str, Callable[..., Any]] = {
            "fit": self._fit,
            "evaluate": self._evaluate,
            "make_train_function": partial(self._make_function, True),
            "make_test_function": partial(self._make_function, False),
            metrics_hook(model): self._finish_epoch,
        }
        if hook := resume_hook(model):
            overrides[hook] = self._resume_from_root
        self._override(overrides)
        install_patches(model)
        patches.patch_epoch_length(self._keras, lengths.take_agreement)
        patches.patch_end_of_batch(self._keras, _has_run)

    def _override(self, overrides: dict[str, Callable[..., Any]]) -> None:
        for name, override in overrides.items():
            set_untracked(self._model, name, self._overriding(name, override))

    def _original(self, name: str) -> Any:
        return getattr(type(self._model), name).__get__(self._model)

    def _overriding(self, name: str, override: Callable[..., Any]) -> Callable[..., Any]:
        original = self._original(name)
        applies_alone = name == "compile" or name.startswith("make_")

        @wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            if is_alone.get() and not applies_alone:
                return original(*args, **kwargs)
            return override(original, *args, **kwargs)

        return method

    def _compile(self, original: Any, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        check_model(self._model)
        self._adopt_compilation()

    def _adopt_compilation(self) -> None:
        """Distributes the optimizer that `compile` has set, and drops the old steps."""
        model, options = self._model, self._given
        if model.optimizer is not None:
            options = options.over(optimizer.options_of(model.optimizer) or options)
            options.check_equals_one_process()
            optimizer.attach(model.optimizer, options)
        self._replica = Replica(model, options)
        model.train_function = model.test_function = None

    def _fit_on_one_rank(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = _by_name(original, args, kwargs)
        if callbacks.steering_in(self._listed(kwargs.get("callbacks"))):
            self._take_over_loops()
            return self._fit(original, *args, **kwargs)
        if order := callbacks.DataOrder(kwargs, lambda epochs: epochs):
            kwargs.setdefault("shuffle", False)  # Keras would warn that it does not shuffle them.
            begin = self._keras.callbacks.LambdaCallback(on_epoch_begin=order.begin_epoch)
            kwargs["callbacks"] = [begin, *self._listed(kwargs.get("callbacks"))]
        return original(*args, **kwargs)

    def _fit(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        replica = self._replica
        sync, loop = replica.sync, replica.new_loop(is_training=True)
        with replica.optimizer_state.on_request(), sync.propagating_errors():
            args, kwargs = _by_name(original, args, kwargs)
            _check_data(kwargs, "train on")
            given = self._listed(kwargs.get("callbacks"))
            steering = callbacks.steering_in(given)
            given = [each for each in given if each is not steering]
            listens = [callbacks.listens(given, self._keras, each) for each in (True, False)]
            has_bar = sync.pg.rank == 0 and kwargs.get("verbose") not in (0, 2)
            own = (
                *listens,
                has_bar,
                kwargs.get("initial_epoch"),
                steering and type(steering).__name__,
            )
            starts = sync.gather(SyncPoint.START, own)
            in_training, in_validation, bars, first_epochs, names = zip(*starts, strict=True)
            loop.has_listeners, loop.validation_has_listeners = any(in_training), any(in_validation)
            loop.has_progress_bar = any(bars)
            # Only the first rank needs to know what it has restored.
            if len(set(first_epochs)) > 1:
                kwargs["initial_epoch"] = first_epochs[0] or 0
            replica.start_training(kwargs)
            around = callbacks.AroundTraining(self._model, replica, loop, kwargs)
            kwargs["callbacks"] = around.callbacks(given)
            if around.order:
                kwargs.setdefault("shuffle", False)
            check_same_steering(names, sync.pg)
            call = callbacks.Call(self._model, kwargs, given, sync, loop, around.order)
            with steering.steer(call) if steering else nullcontext():
                return self._run(loop, original, args, kwargs)

    def _evaluate(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        replica, outer = self._replica, _loop_of(self._model)
        sync, loop = replica.sync, replica.new_loop(is_training=False, shares_state=outer is None)
        with sync.propagating_errors():
            args, kwargs = _by_name(original, args, kwargs)
            _check_data(kwargs, "evaluate")
            if outer and is_validation(kwargs):
                loop.length = outer.validation_length
                loop.has_listeners = outer.validation_has_listeners
                outer.on_validation(loop)
            else:
                given = self._listed(kwargs.get("callbacks"))
                listens = callbacks.listens(given, self._keras, is_training=False)
                loop.has_listeners = any(sync.gather(SyncPoint.EVALUATION_START, listens))
                if outer is None:
                    replica.share_state(with_optimizer=False)
                kwargs["callbacks"] = callbacks.around_evaluation(given, self._keras, sync)
            return self._run(loop, original, args, kwargs)

    def _run(self, loop: Loop, original: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._replica.sync.pg.rank > 0:
            kwargs["verbose"] = 0
        data = kwargs.get("x")
        loop.padding = padding_values_of(data) if isinstance(data, tf.data.Dataset) else None
        loop.length.expect()
        try:
            with setting(_running, (*_running.get(), (self._model, loop))):
                return original(*args, **kwargs)
        finally:
            lengths.expect_nothing()

    def _listed(self, given: Any) -> list[Any]:
        is_list = isinstance(given, self._keras.callbacks.CallbackList)
        return list(tf.nest.flatten(given.callbacks if is_list else given or []))

    def _resume_from_root(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        own = tuple(map(int, original(*args, **kwargs)))
        return self._replica.sync.gather(SyncPoint.START, own)[0]

    def _make_function(self, is_training: bool, original: Any, force: bool = False) -> Any:
        # Keras clears the attribute when the model has changed, as by quantisation.
        name = "train_function" if is_training else "test_function"
        if force or not isinstance(getattr(self._model, name), _StepFunction):
            function = _StepFunction(self._model, name, self._replica, is_training, original)
            setattr(self._model, name, function)
        return getattr(self._model, name)

    def _finish_epoch(self, original: Any, logs: Logs) -> Any:
        """Overrides the method that Keras calls after the last step of an epoch."""
        if (loop := _loop_of(self._model)) is None:
            return original(logs)
        loop.finish_epoch()
        if loop.is_training:
            self._replica.end_epoch(loop)
            loop.validation_length.expect()
        return loop.epoch_logs(partial(original, logs))


class _StepFunction:
    """A model's `train_function` or `test_function`."""

    def __init__(
        self, model: Any, name: str, replica: Replica, is_training: bool, make_plain: Any
    ) -> None:
        self._model, self._name, self._replica = model, name, replica
        self._is_training, self._make_plain = is_training, make_plain
        self._per_call = steps_per_execution(model)
        self.forget_graphs()

    def forget_graphs(self) -> None:
        self._replica.forget_steps(self._is_training)
        self._plain: Callable[..., Any] | None = None

    def __call__(self, batches: Iterator[Any]) -> Any:
        if is_alone.get():
            return self._plain_function()(batches)
        loop = _loop_of(self._model)
        if loop is None or loop.is_training != self._is_training:
            return self._replica.take_single_step(self._is_training, batches)
        return loop.advance(batches, int(self._per_call))

    def _plain_function(self) -> Callable[..., Any]:
        if self._plain is None:
            self._make_plain(force=True)
            self._plain = getattr(self._model, self._name)
            setattr(self._model, self._name, self)
        assert self._plain is not None
        return self._plain


def _check_data(arguments: dict[str, Any], what: str) -> None:
    rank = process_group_of(None).rank
    if is_known_empty(arguments.get("x")):
        raise empty_shard_error(rank, what)
    if is_known_empty(arguments.get("validation_data")):
        raise empty_shard_error(rank, "validate on")


def _by_name(
    method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Turns positional arguments into keywords, as far as the method's signature names them."""
    parameters = inspect.signature(method).parameters.values()
    names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    if len(args) > len(names) or kwargs.keys() & set(names[: len(args)]):
        return args, kwargs
    return (), dict(zip(names, args, strict=False)) | kwargs
