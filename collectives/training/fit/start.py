"""Gives every rank the state of the first, and compares what cannot be sent."""

import pickle
from collections.abc import Iterator, Sequence
from numbers import Number
from typing import Any
from zlib import crc32

import numpy as np
import tensorflow as tf

from devices.internal import name_values_by_rank

from ...ops.objects import allgather_alike, broadcast_object
from ...runtime.groups import Group, process_group_of
from ..keras import internals
from ..keras.internals import all_layers
from ..keras.versions import is_from_keras, keras_of
from ..replicas import broadcast_variables, differences
from ..seeds import separate_seeds
from .state import weights_of, without
from .sync import mark_propagated

_PROBED_STEPS = (0, 1, 10, 100, 1000, 10_000, 100_000, 1_000_000)


def share_state(
    model: Any,
    group: Group | None,
    with_optimizer: bool,
    used: Sequence[Any] | None = None,
    trained: Sequence[Any] = (),
) -> None:
    """Sends whatever differs from the first rank's.

    Args:
        model: the model.
        group: its ranks.
        with_optimizer: whether the optimizer's state is sent too.
        used: all variables that a step uses. None means that there has been no batch yet, so ranks
            whose models are not built may get their weights later.
        trained: the variables that the step trains, which need not be the model's.
    """
    root = process_group_of(group).ranks[0]
    if not _build_alike(model, group) and used is None:
        return
    outside = without(trained, model.weights)
    state = [*weights_of(model), *outside]
    if with_optimizer:
        variables = list(trained) or model.trainable_variables
        # A rank that restored a checkpoint has slots, and the others may have none yet.
        if any(allgather_alike(internals.is_built(model.optimizer), group=group, name="slots")):
            internals.build(model.optimizer, variables)
        state += internals.optimizer_state(model.optimizer, variables)
    differing = send_differing(state, root, group)
    separate_seeds(
        [*(each for each in model.variables if hasattr(each, "assign")), *(used or ())], group
    )
    if _share_derived_state(model, differing, group):
        _forget_graphs(model)


def send_differing(variables: Sequence[Any], root: int, group: Group | None) -> list[Any]:
    """Gives all ranks `root`'s value of each variable that differs, and returns those variables."""
    differing = [variables[index] for index in differences(variables, group)]
    if differing:
        broadcast_variables(differing, root, group=group)
    return differing


def _build_alike(model: Any, group: Group | None) -> bool:
    """Builds the model where only the first rank has, by a restore. Says if all then agree."""
    are_built = allgather_alike(bool(model.built), group=group, name="built")
    if are_built[0] and not all(are_built):
        pg, saving = process_group_of(group), keras_of(model).utils
        own = None if pg.rank else saving.serialize_keras_object(model.get_build_config())
        config = broadcast_object(own, pg.ranks[0], group=group, name="build")
        if config and not model.built:
            model.build_from_config(saving.deserialize_keras_object(config))
    return len(set(allgather_alike(len(weights_of(model)), group=group, name="weights"))) == 1


def _share_derived_state(model: Any, received: Sequence[Any], group: Group | None) -> bool:
    """Sends vocabularies and the like. Says if any rank now computes with other constants."""
    pg = process_group_of(group)
    layers, changed = list(all_layers(model)), set(map(id, received))
    finalized = [
        layer
        for layer in layers
        if hasattr(layer, "finalize_state")
        and not internals.keras_class_defining(layer, "finalize_state")
        if not changed.isdisjoint(map(id, layer.weights))
    ]
    for layer in finalized if pg.rank else ():
        layer.finalize_state()
    holders = [layer for layer in layers if internals.has_derived_state(layer)]
    states = [internals.derived_state(layer) for layer in holders]
    by_rank = allgather_alike(
        [crc32(pickle.dumps(each)) for each in states], group=group, name="state"
    )
    differing = [
        index for index, sums in enumerate(zip(*by_rank, strict=False)) if len(set(sums)) > 1
    ]
    for index in differing:
        state = broadcast_object(states[index], pg.ranks[0], group=group, name="state")
        if pg.rank:
            internals.set_derived_state(holders[index], state)
    return bool(finalized or differing)


def _forget_graphs(model: Any) -> None:
    for name in ("train_function", "test_function", "predict_function"):
        if forget := getattr(getattr(model, name, None), "forget_graphs", None):
            forget()
        else:
            setattr(model, name, None)


def check_same_settings(model: Any, group: Group | None, arguments: dict[str, Any]) -> None:
    """Raises on every rank if the ranks would train by different numbers."""
    pg = process_group_of(group)
    by_rank = allgather_alike(dict(_settings(model, arguments)), group=group, name="settings")
    for name in by_rank[0]:
        values = [theirs[name] for theirs in by_rank if name in theirs]
        if len(values) == pg.size and len(set(values)) > 1:
            raise mark_propagated(
                ValueError(
                    f"The ranks differ in {name}: "
                    f"{name_values_by_rank(zip(pg.ranks, values, strict=True))}. Give all the "
                    "same. If it follows from the data, take the whole and not a rank's part: "
                    "len() of ShardedBatches is the same on every rank."
                )
            )


def _settings(model: Any, arguments: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield from _numbers(
        "fit", {name: arguments.get(name) for name in ("epochs", "validation_freq")}
    )
    if arguments:
        validates = arguments.get("validation_data") is not None or arguments.get(
            "validation_split"
        )
        yield "whether fit validates", "yes" if validates else "no"
    yield from _numbers("fit's class_weight", arguments.get("class_weight") or {})
    for number, optimizer in enumerate(internals.updating_optimizers(model.optimizer)):
        title = "the optimizer" if number == 0 else f"optimizer {number + 1}"
        yield f"the class of {title}", type(optimizer).__name__
        if (schedule := internals.schedule_of(optimizer)) is not None:
            yield from _numbers(f"{title}'s schedule", vars(schedule))
            rates = {
                f"rate at step {step}": schedule(tf.constant(step, tf.int64))
                for step in _PROBED_STEPS
            }
            yield from _numbers(f"{title}'s schedule", {k: float(v) for k, v in rates.items()})
        yield from _numbers(title, vars(optimizer))
    for number, loss in enumerate(tf.nest.flatten(model.loss)):
        if is_from_keras(type(loss)):
            function = internals.function_of(loss)
            yield from _numbers(f"loss {number + 1}", function.keywords if function else {})
    for number, layer in enumerate(all_layers(model)):
        own = vars(layer) if is_from_keras(type(layer)) else {}
        yield from _numbers(
            f"layer {number} ({type(layer).__name__})", own | {"trainable": layer.trainable}
        )


def _numbers(owner: str, attributes: dict[Any, Any]) -> Iterator[tuple[str, str]]:
    """The public ones, at the precision that they keep in a saved model."""
    for name, value in attributes.items():
        is_setting = not str(name).startswith("_") and name not in (
            "seed",
            "built",
            "stop_training",
        )
        if is_setting and isinstance(value, Number | np.bool_):
            shown = np.float32(value) if isinstance(value, float | np.floating) else value
            yield f"{name} of {owner}", str(shown).removesuffix(".0")
