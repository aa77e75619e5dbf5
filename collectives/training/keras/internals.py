"""Every use of a private name of Keras, and every branch on its version.

"Keras 2" means both the `keras` of TensorFlow 2.15 and `tf_keras`. All branches for it may go when
Rankwise stops supporting those. A private name may go when Keras offers a public equivalent.
`test_keras_internals.py` checks each name, so add a case there along with a new one.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, wraps
from importlib import import_module
from pathlib import Path
from types import CodeType, MethodType
from typing import Any, SupportsInt
from weakref import proxy

import tensorflow as tf

from ...graph.tf_internals import converted, no_autograph
from .versions import is_from_keras, is_keras_3, is_version_3, keras_of

Update = Callable[[list[Any]], object]
"""Applies the given gradients with the optimizer's original method."""
UpdateHandler = Callable[[Any, list[Any], list[Any], Update, bool], object]
"""Takes an optimizer, gradients, variables, the update, and whether the caller says that it has
reduced the gradients. Returns an op to run, or None."""
Moments = Callable[[Any, tf.Tensor, Sequence[int], bool, Any], tuple[tf.Tensor, tf.Tensor]]
"""Takes a layer, its inputs, the axes, `keep_dims` and a mask. Returns mean and variance."""
CarryOver = Callable[[int], int]
"""Tells Keras, in a resumed epoch, how many batches the earlier epochs have taken. Returns how many
of those its present iterator would have yielded."""
AgreeOnLengths = Callable[..., list[Any]]
"""Takes a `CarryOver`, this rank's `steps_per_epoch`, its number of batches and further numbers.
Returns the largest of each number over the ranks, or None where any rank has passed None."""


def _module(keras: Any, path: str) -> Any:
    return import_module(f"{keras.__name__}.src.{path}")


# Variables


def set_untracked(owner: object, name: str, value: object) -> None:
    """Sets an attribute without Keras's `__setattr__`, which would wrap the value and save it."""
    vars(owner)[name] = value


@contextmanager
def overriding(owner: object, name: str, value: object) -> Iterator[None]:
    """As `set_untracked`, for the length of the block."""
    attributes = vars(owner)
    earlier = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(earlier)


def unique(things: Iterable[Any]) -> list[Any]:
    """Drops repetitions by identity, because variables compare elementwise."""
    return list({id(thing): thing for thing in things}.values())


def tf_variable(variable: Any) -> Any:
    """The `tf.Variable` that a variable of Keras 3 wraps. Anything else is returned as it is."""
    return variable.value if is_keras_3(variable) else variable


def variable_name(variable: Any) -> str:
    """The name with its layer's, for messages."""
    if is_table(variable):
        return f"the table of {variable._layer.name}" if hasattr(variable, "_layer") else "a table"
    return str(variable.path if is_keras_3(variable) else variable.name)


def is_table(weight: Any) -> bool:
    """Whether this is the object by which Keras 2 lists a lookup table among the variables."""
    return hasattr(weight, "get_tensors")


def table_contents(table: Any) -> list[Any]:
    with tf.init_scope():
        return [each.numpy().tolist() for each in table.get_tensors()]


def is_seed_state(variable: Any) -> bool:
    """Whether `variable` holds the state of a random generator, which only its name tells."""
    if is_table(variable):
        return False
    last_part = variable.name.rpartition("/")[2]
    return bool(last_part.startswith(("seed_generator_state", "StateVar")))


def is_overwritten_by_gradient(variable: Any) -> bool:
    """Whether its "gradient" is its next value, as with the scales and maxima of float8."""
    return bool(getattr(variable, "overwrite_with_gradient", False))


def declared_aggregation(variable: Any) -> str:
    """How the script has said that replicas' updates combine, such as `mean`, or else `none`."""
    if not is_keras_3(variable):
        return str(variable.aggregation.name).lower()
    parameters = inspect.signature(keras_of(variable).layers.Layer.add_weight).parameters
    # Early releases of Keras 3 have no such argument, or say `mean` of every variable.
    is_told = "aggregation" in parameters and parameters["aggregation"].default == "none"
    return str(variable.aggregation) if is_told else "none"


def initialize_with_keras_session(optimizer: Any, variable: tf.Variable) -> None:
    """Has the Session of Keras 2 initialise `variable`. It only initialises those it knows."""
    keras_of(optimizer).__internal__.backend.track_variable(variable)


# Optimizers


def is_optimizer(thing: object) -> bool:
    is_instance = not isinstance(thing, type) and keras_of(thing) is not None
    return is_instance and hasattr(type(thing), "apply_gradients")


def innermost(optimizer: Any) -> Any:
    """The optimizer inside a loss-scale optimizer, or else the optimizer itself."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def _is_legacy(optimizer: Any) -> bool:
    """Whether this is one of Keras 2's `keras.optimizers.legacy`."""
    keras = keras_of(optimizer)
    return not is_version_3(keras) and isinstance(optimizer, keras.optimizers.legacy.Optimizer)


def updating_optimizers(optimizer: Any) -> list[Any]:
    """Those that compute the updates: the optimizer itself, or those that it wraps."""
    inner = innermost(optimizer)
    return [] if inner is None else list(getattr(inner, "optimizers", [inner]))


def held_optimizers(optimizer: Any) -> list[Any]:
    """The optimizers among the attributes of a wrapper, such as a moving average."""
    return unique(filter(is_optimizer, vars(optimizer).values()))


def base_optimizer_classes(keras: Any) -> list[type]:
    legacy = [] if is_version_3(keras) else [keras.optimizers.legacy.Optimizer]
    return [keras.optimizers.Optimizer, *legacy]


def updating_base_classes(keras: Any) -> list[type]:
    """The base classes that implement an update. Libraries call the private ones' too."""
    bases = (cls for public in base_optimizer_classes(keras) for cls in public.__mro__)
    return [cls for cls in bases if update_method(keras) in vars(cls)]


def update_method(keras: Any) -> str:
    """The name of the method through which all of Keras's ways of applying gradients go."""
    return "apply" if is_version_3(keras) else "apply_gradients"


def update_rules(optimizer: Any) -> list[str]:
    """The names of the methods that change one variable, which is their second argument."""
    if not _is_legacy(optimizer):
        return ["update_step"]
    return [f"_resource_apply_{each}" for each in ("dense", "sparse", "sparse_duplicate_indices")]


def override_method(owner: Any, name: str, override: Callable[[Any], Any]) -> None:
    """Gives one object `override(function)` for a method, unless it has that from us already.

    The function is that of its class, or whatever a library has put in its place.
    """
    own = vars(owner).get(name)
    if getattr(own, "__func__", None) is getattr(own, "_rankwise_override", owner):
        return

    @wraps(getattr(type(owner), name))
    def plain(self: Any, *args: Any, **kwargs: Any) -> Any:
        return (own or getattr(type(self), name).__get__(self))(*args, **kwargs)

    function = override(plain)
    function.__signature__ = inspect.signature(plain)  # Keras 2 reads the arguments' names.
    function._rankwise_override = function
    set_untracked(owner, name, MethodType(no_autograph(function), owner))


def is_built(optimizer: Any) -> bool:
    """Whether the optimizer has created its slots."""
    inner = innermost(optimizer)
    if is_keras_3(inner):
        return bool(inner.built)
    if _is_legacy(inner):
        return bool(inner._slots)
    return bool(getattr(inner, "_built", False))  # Keras 2 only sets this in `build`.


def build(optimizer: Any, variables: Sequence[Any]) -> None:
    """Creates the slots that the first update would create."""
    inner = innermost(optimizer)
    with tf.init_scope():
        if is_keras_3(optimizer):
            if not optimizer.built:
                optimizer.build(list(variables))
        elif _is_legacy(inner):
            inner._create_all_weights(variables)
        else:
            inner.build(variables)


def built_for(optimizer: Any, variables: Sequence[Any]) -> list[int | None]:
    """The place among `variables` of each one that the optimizer has slots for, or else None."""
    inner = innermost(optimizer)
    if not is_built(inner):
        return []
    if is_keras_3(inner):
        keys = [id(tf_variable(each)) for each in inner._trainable_variables]
        places = {id(tf_variable(each)): place for place, each in enumerate(variables)}
    else:
        keys = list(inner._slots if _is_legacy(inner) else inner._index_dict)
        places = {each._unique_id: place for place, each in enumerate(variables)}
    return [places.get(key) for key in keys]


def step_counter(optimizer: Any) -> Any:
    """The variable behind `iterations`, which Keras 3 may return as a computed tensor."""
    inner = innermost(optimizer)
    if not is_keras_3(inner):
        return inner.iterations
    # In early releases, such as 3.3, the public name is the variable.
    return tf_variable(inner._iterations if hasattr(inner, "_iterations") else inner.iterations)


def learning_rate_variable(optimizer: Any) -> Any | None:
    """The variable that holds the learning rate, or None if a schedule computes the rate."""
    inner = innermost(optimizer)
    keras = keras_of(inner)
    if keras is not None and isinstance(inner, keras.optimizers.Optimizer):
        # With a schedule, Keras 2's `learning_rate` is a variable that each step overwrites.
        rate = inner._learning_rate
    else:  # A legacy optimizer has the public attribute, and a model may have no optimizer.
        rate = getattr(inner, "learning_rate", None)
    return tf_variable(rate) if hasattr(rate, "assign") else None


def learning_rate_variables(optimizer: Any) -> list[Any]:
    rates = map(learning_rate_variable, updating_optimizers(optimizer))
    return [each for each in rates if each is not None]


def schedule_of(optimizer: Any) -> Any | None:
    rate = (
        optimizer._hyper.get("learning_rate") if _is_legacy(optimizer) else optimizer._learning_rate
    )
    schedules = keras_of(optimizer).optimizers.schedules
    return rate if isinstance(rate, schedules.LearningRateSchedule) else None


def moving_averages(optimizer: Any) -> list[tuple[Any, Any]]:
    """Pairs of a variable and its average, where that average is not made with its value."""
    inner = innermost(optimizer)
    if not (is_keras_3(inner) and inner.use_ema):
        return []
    pairs = zip(inner._trainable_variables, inner._model_variables_moving_average, strict=True)
    return [(variable, average) for variable, average in pairs if average is not None]


def optimizer_state(optimizer: Any, variables: Sequence[Any]) -> list[Any]:
    """The variables that decide the next update of `variables`, in the same order on all ranks."""
    inner = innermost(optimizer)
    if is_keras_3(optimizer):
        return unique([*optimizer.variables, *inner.variables, *learning_rate_variables(inner)])
    if _is_legacy(inner):
        # It lists its slots in the order of their creation, which a restore changes.
        slots = (inner._slots.get(variable._unique_id, {}) for variable in variables)
        state = [inner.iterations, *(each[name] for each in slots for name in sorted(each))]
    else:
        state = list(inner.variables)
    scales_loss = isinstance(optimizer, keras_of(optimizer).mixed_precision.LossScaleOptimizer)
    if scales_loss and optimizer.dynamic:
        state += [optimizer._loss_scale.current_loss_scale, optimizer._loss_scale.counter]
    rate = learning_rate_variable(optimizer)
    return unique(state if rate is None else [*state, rate])


def loss_scale_classes(keras: Any) -> list[type]:
    """The classes of loss-scale optimizers. Keras 2 has one for each family of optimizers."""
    base = keras.mixed_precision.LossScaleOptimizer
    return [base] if is_version_3(keras) else list(base.__subclasses__())


def intercepted_update(
    keras: Any, handler_of: Callable[[Any], UpdateHandler | None], original: Any
) -> Any:
    """A replacement for `original`, which is a class's `update_method`.

    The replacement calls `handler_of(optimizer)`, or the original method if that returns None.
    """
    option_names = list(inspect.signature(original).parameters)[2:]

    def apply(self: Any, grads: Any, trainable_variables: Any = None) -> Any:
        handler = handler_of(self)
        if handler is None or not len(grads) or (trainable_variables is None and not self.built):
            return original(self, grads, trainable_variables)
        is_implied = trainable_variables is None
        variables = list(self._trainable_variables if is_implied else trainable_variables)
        handler(self, list(grads), variables, lambda new: original(self, new, variables), False)
        return None

    def apply_gradients(self: Any, grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
        pairs = list(grads_and_vars)
        handler = handler_of(self)
        if handler is None or not pairs:
            return original(self, pairs, *args, **kwargs)
        gradients, variables = map(list, zip(*pairs, strict=True))

        def update(reduced: list[Any]) -> object:
            return original(self, list(zip(reduced, variables, strict=True)), *args, **kwargs)

        given = dict(zip(option_names, args, strict=False)) | kwargs
        skips = given.get("skip_gradients_aggregation", False)
        is_reduced = skips or not given.get("experimental_aggregate_gradients", True)
        op = handler(self, gradients, variables, update, bool(is_reduced))
        return self.iterations if op is None else op

    replacement: Any = apply if is_version_3(keras) else apply_gradients
    return no_autograph(wraps(original)(replacement))


# Layers


def all_layers(model: Any) -> Iterable[Any]:
    """The model and its layers, nested ones included."""
    layers: Iterable[Any] = model._flatten_layers()
    return layers


def own_code(layer: Any) -> list[CodeType]:
    """The code of a layer's `call`, and of all methods that are not Keras's."""
    classes = (cls for cls in type(layer).__mro__ if not is_from_keras(cls))
    functions = [type(layer).call, *(each for cls in classes for each in vars(cls).values())]
    return [
        inspect.unwrap(each).__code__
        for each in functions
        if inspect.isfunction(inspect.unwrap(each))
    ]


def direct_weights(layer: Any) -> list[Any]:
    """The variables that are not trained and belong to `layer` itself, not to a layer in it."""
    own = layer._non_trainable_variables if is_keras_3(layer) else layer._non_trainable_weights
    return [each for each in own if hasattr(each, "assign")]


def vocabulary_holder(layer: Any) -> Any | None:
    """The lookup layer that `layer` is or has, if any."""
    layers = keras_of(layer).layers
    if isinstance(layer, layers.TextVectorization):
        return layer._lookup_layer
    return layer if isinstance(layer, layers.StringLookup | layers.IntegerLookup) else None


def has_derived_state(layer: Any) -> bool:
    layers = keras_of(layer).layers
    is_adapted = isinstance(layer, layers.Discretization | layers.Normalization)
    return is_adapted or vocabulary_holder(layer) is not None


def derived_state(layer: Any) -> dict[str, Any]:
    """What a preprocessing layer computes with besides its variables, as plain values."""
    layers = keras_of(layer).layers
    if (lookup := vocabulary_holder(layer)) is not None:
        if not lookup.lookup_table.size():
            return {}
        weights = lookup.idf_weights_const.numpy() if lookup.output_mode == "tf_idf" else None
        vocabulary = lookup.get_vocabulary()
        return {
            "vocabulary": vocabulary,
            "idf_weights": None if weights is None else weights[: len(vocabulary)],
        }
    if isinstance(layer, layers.Discretization):
        return {"bin_boundaries": [float(each) for each in layer.bin_boundaries or ()]}
    if isinstance(layer, layers.Normalization) and layer.built:
        names = ("mean", "variance")
        return {name: tf.convert_to_tensor(getattr(layer, name)).numpy() for name in names}
    return {}


def set_derived_state(layer: Any, state: dict[str, Any]) -> None:
    if state and (lookup := vocabulary_holder(layer)) is not None:
        lookup.set_vocabulary(**state)
        return
    for name, value in state.items():
        set_untracked(layer, name, value if isinstance(value, list) else tf.constant(value))


def sums_added_losses(layer: Any) -> bool:
    """Whether the log shows the sum of a vector that is given to `add_loss`, and not its mean."""
    return is_keras_3(layer)


def intercepted_moments(
    keras: Any, applies_to: Callable[[Any], bool], moments: Moments
) -> tuple[str, Any]:
    """The name of the method that computes a batch's statistics, and a replacement for it.

    The replacement calls `moments` for each `BatchNormalization` that `applies_to` accepts.
    """
    original = keras.layers.BatchNormalization._moments

    def keras_3(layer: Any, inputs: tf.Tensor, mask: Any) -> Any:
        if not applies_to(layer):
            return original(layer, inputs, mask)
        return moments(layer, inputs, layer._reduction_axes, False, mask)

    def keras_2(
        layer: Any, inputs: tf.Tensor, reduction_axes: Any, keep_dims: bool, mask: Any = None
    ) -> Any:
        if not applies_to(layer):
            return original(layer, inputs, reduction_axes, keep_dims, mask=mask)
        return moments(layer, inputs, reduction_axes, keep_dims, mask)

    replacement: Any = keras_3 if is_version_3(keras) else keras_2
    return "_moments", no_autograph(wraps(original)(replacement))


# Losses and metrics

_MASK, _LOGITS = "_keras_mask", "_keras_logits"


def mask_of(tensor: Any) -> Any | None:
    return getattr(tensor, _MASK, None)


def with_mask(tensor: Any, mask: Any | None) -> Any:
    if mask is not None:
        setattr(tensor, _MASK, mask)
    return tensor


def map_with_mask(function: Callable[[Any], Any], tensor: Any) -> Any:
    """Applies `function` to a tensor, and to the mask and logits that Keras has attached to it."""
    result = function(tensor)
    for name in (_MASK, _LOGITS):
        if (attached := getattr(tensor, name, None)) is not None:
            setattr(result, name, function(attached))
    return result


def function_of(owner: Any) -> "partial[Any] | None":
    """The function that a loss or a metric merely wraps, with its keywords."""
    if isinstance(owner, keras_of(owner).losses.Loss):
        function = getattr(owner, "fn", None) if keras_class_defining(owner, "call") else None
    else:
        is_wrapper = keras_class_defining(owner, "update_state") == "MeanMetricWrapper"
        function = owner._fn if is_wrapper else None
    return None if function is None else partial(function, **owner._fn_kwargs)


def overriding_function(metric: Any, function: Callable[..., Any]) -> AbstractContextManager[None]:
    return overriding(metric, "_fn", function)


def keras_class_defining(thing: Any, method: str) -> str | None:
    """The name of the class from which `thing` has this method, or None if it is not Keras's."""
    cls = next(cls for cls in type(thing).__mro__ if method in vars(cls))
    if cls.__name__ == "Reduce" and isinstance(thing, keras_of(thing).metrics.Mean):
        return "Mean"  # Keras 2 has one method for `Mean` and `Sum`.
    return cls.__name__ if is_from_keras(cls) else None


def cast_for_loss(loss: Any, pair: tuple[Any, Any]) -> Any:
    """The targets and predictions as `loss.call` gets them."""
    if not is_keras_3(loss):
        return pair
    convert = partial(keras_of(loss).ops.convert_to_tensor, dtype=loss.dtype)
    return keras_of(loss).tree.map_structure(convert, pair)


def weighted_divisor(loss: Any, weights: Any, mask: Any) -> tf.Tensor | None:
    """What a mean loss divides by, unless that is the number of its values."""
    if loss.reduction == "mean_with_sample_weight":
        weights = None if weights is None else tf.cast(weights, tf.float32)
        apply_mask = _module(keras_of(loss), "losses.loss").apply_mask
        counted = apply_mask(weights, mask, "float32", loss.reduction)
    else:
        counted = mask
    return None if counted is None else tf.reduce_sum(tf.cast(counted, tf.float32))


def losses_container(keras: Any) -> type:
    """The class whose call computes a model's compiled losses, and tracks each output's."""
    if is_version_3(keras):
        return _module(keras, "trainers.compile_utils").CompileLoss  # type: ignore[no-any-return]
    return _module(keras, "engine.compile_utils").LossesContainer  # type: ignore[no-any-return]


def holds_other_metrics(metric: Any) -> bool:
    return type(metric).__name__ in ("CompileMetrics", "MetricsList")


def weighs_by_first_input(model: Any, metric: Any) -> bool:
    """Whether `metric` is the tracker of the total loss, which Keras 2 has in its container."""
    return is_keras_3(model) and metric is model._loss_tracker


def averages_within_samples(metric: Any) -> bool:
    """Whether a mean metric first averages within each sample, or over all for a scalar weight."""
    return is_keras_3(metric)


# Models and their loops


def check_backend(thing: Any) -> None:
    if is_keras_3(thing) and (backend := keras_of(thing).backend.backend()) != "tensorflow":
        raise ValueError(f"Keras runs on {backend}. Set KERAS_BACKEND=tensorflow for Rankwise.")


def is_compiled(model: Any) -> bool:
    return bool(model.compiled if is_keras_3(model) else model._is_compiled)


def steps_per_execution(model: Any) -> SupportsInt:
    """Keras 2 keeps the number in a variable, which changes within an epoch unless it is 1."""
    if is_keras_3(model):
        return int(model.steps_per_execution)
    variable: SupportsInt = model._steps_per_execution
    return variable if int(variable) > 1 or model.autotune_steps_per_execution else 1


def step_method(model: Any, is_training: bool) -> Callable[[Any], Any]:
    """`train_step` or `test_step`, as Keras calls it: Keras 2 applies AutoGraph."""
    step: Callable[[Any], Any] = model.train_step if is_training else model.test_step
    return step if is_keras_3(model) or tf.executing_eagerly() else converted(step)


def is_validation(arguments: dict[str, Any]) -> bool:
    """Whether `evaluate` has been called with these arguments by `fit`."""
    return bool(arguments.get("_use_cached_eval_dataset"))


class _WithLength:
    """A data adapter of Keras 3 that reports another number of batches."""

    def __init__(self, adapter: Any, num_batches: int | None) -> None:
        self._adapter, self.num_batches = adapter, num_batches

    def __getattr__(self, name: str) -> Any:
        return getattr(self._adapter, name)


def intercepted_epoch_length(
    keras: Any, take_agreement: Callable[[], AgreeOnLengths | None]
) -> tuple[type, str, Any]:
    """The class and name of the method that sets an epoch's length, and a replacement for it.

    The replacement calls `take_agreement` once for each set of data, and unless that returns None,
    makes Keras's loop as long as the longest rank's.
    """
    if is_version_3(keras):
        cls, name = _module(keras, "trainers.epoch_iterator").EpochIterator, "__init__"
    else:
        cls, name = _module(keras, "engine.data_adapter").DataHandler, "_infer_steps"
    original = getattr(cls, name)

    def carry_over_3(self: Any, batches: int) -> int:
        carried = batches % self._num_batches if self._num_batches else batches
        self._steps_seen += carried
        return carried

    def carry_over_2(adapter: Any, batches: int) -> int:
        if adapter.should_recreate_iterator():
            return 0
        return batches % size if (size := adapter.get_size()) else batches

    def keras_3(self: Any, *args: Any, **kwargs: Any) -> None:
        agree = take_agreement()
        original(self, *args, **kwargs)
        if agree is not None:
            # Keras 3 completes its last execution, even beyond `steps_per_epoch`.
            asked = self.steps_per_epoch
            steps = asked and asked + -asked % self.steps_per_execution
            carry_over = partial(carry_over_3, proxy(self))
            numbers = agree(carry_over, steps, self._num_batches, asked)
            _, self._num_batches, self.steps_per_epoch = numbers
            self.data_adapter = _WithLength(self.data_adapter, self._num_batches)

    def keras_2(self: Any, steps: int | None, dataset: Any) -> Any:
        if "_rankwise_agree" not in vars(self):  # It is called again for each epoch.
            self._rankwise_agree = take_agreement()
        own, adapter = original(self, steps, dataset), self._adapter
        if self._rankwise_agree is None:
            return own
        *_, longest, restarts = self._rankwise_agree(
            partial(carry_over_2, adapter),
            None if steps == -1 else steps,
            adapter.get_size(),
            own,
            adapter.should_recreate_iterator(),
        )
        adapter.should_recreate_iterator = lambda: restarts
        return longest

    return cls, name, wraps(original)(keras_3 if is_version_3(keras) else keras_2)


def count_step(model: Any, is_training: bool) -> None:
    """Advances the counter from which the TensorBoard callback of Keras 2 takes its step."""
    if not is_keras_3(model):
        (model._train_counter if is_training else model._test_counter).assign_add(1)


def is_asked_to_stop(model: Any, is_training: bool) -> bool:
    if is_training:
        return bool(model.stop_training)
    return bool(getattr(model, "stop_evaluating", False))  # Keras 2 has no such flag.


def ask_to_stop(model: Any, is_training: bool) -> None:
    setattr(model, "stop_training" if is_training else "stop_evaluating", True)


def metrics_hook(model: Any) -> str:
    """The name of the method that Keras calls between an epoch's last step and its callbacks."""
    return (
        "_get_metrics_result_or_logs" if is_keras_3(model) else "_validate_and_get_metrics_result"
    )


def resume_hook(model: Any) -> str | None:
    """The name of the method that returns the epoch and step at which `fit` resumes.

    Keras 3 has none: see `map_resumed_epoch`.
    """
    return None if is_keras_3(model) else "_maybe_load_initial_counters_from_ckpt"


def map_resumed_epoch(model: Any, function: Callable[[Any], Any]) -> None:
    """Replaces the epoch that `BackupAndRestore` has set on Keras 3 with `function` of it."""
    if is_keras_3(model):
        model._initial_epoch = function(model._initial_epoch)


# Callbacks

# What Keras's callbacks learn as they go, beside the public `best`, `wait` and the like.
PRIVATE_CALLBACK_STATE = (
    "_batches_seen_since_last_saving",
    "_last_batch_seen",
    "_ema_weights_in_model",
    "_global_train_batch",
    "_previous_epoch_iterations",
)


def settle_direction(callback: Any) -> None:
    """Has a callback decide now whether more is better. Keras 3 may reset `best` as it does."""
    if getattr(callback, "monitor_op", True) is None:
        callback._set_monitor_op()


# Saving


def record_weights_file(model: Any) -> dict[str, dict[str, Any]]:
    """The groups that `save_weights` would write, and what the model would put in each."""
    saving = _module(keras_of(model), "saving.saving_lib")
    groups: dict[str, dict[str, Any]] = {}

    class Recorder(saving.H5IOStore):  # type: ignore[name-defined, misc]
        def __init__(self) -> None:
            pass

        def __bool__(self) -> bool:
            return True

        def make(self, path: str, metadata: object = None) -> dict[str, Any]:
            return groups.setdefault(f"{path}/vars".lstrip("/"), {})

    saving._save_state(model, Recorder(), None, "", set())
    return groups


def ask_to_overwrite(keras: Any, path: str) -> bool:
    return bool(_module(keras, "utils.io_utils").ask_to_proceed_with_overwrite(path))


def backup_method(keras: Any) -> str | None:
    """The method in which `BackupAndRestore` writes its files. Keras 2 saves one checkpoint."""
    return "_save_model" if hasattr(keras.callbacks.BackupAndRestore, "_save_model") else None


def backup_files(callback: Any) -> dict[str, str]:
    """The names of a backup's files, by the attribute that holds each one's path."""
    attributes = ("_weights_path", "_training_metadata_path")
    return {attribute: Path(getattr(callback, attribute)).name for attribute in attributes}


@contextmanager
def backing_up_to(callback: Any, folder: Path) -> Iterator[None]:
    with ExitStack() as stack:
        for attribute, name in backup_files(callback).items():
            stack.enter_context(overriding(callback, attribute, str(folder / name)))
        yield
