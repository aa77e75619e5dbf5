"""Records what the ranks train together, so that `join` can bring a rank up to date."""

from collections.abc import Iterable, Sequence
from typing import Any
from weakref import ref

import tensorflow as tf

from ...runtime.groups import process_group_of
from ..keras import patches
from ..keras.internals import (
    Update,
    UpdateHandler,
    optimizer_state,
    set_untracked,
    step_counter,
    tf_variable,
)
from ..keras.versions import imported_packages
from ..step_scope import is_alone
from .options import Options
from .sharded import slot_of

_TRAINED_IN = "_rankwise_trained_in"


def note_gradients(variables: Iterable[Any], options: Options) -> None:
    """Says that `variables` follow from gradients that the group reduces."""
    pg = process_group_of(options.group)
    for each in variables:
        variable = tf_variable(each)
        is_new = isinstance(variable, tf.Variable) and _options_of(variable) is None
        if is_new and not (options.is_local and options.is_local(each)):
            set_untracked(variable, _TRAINED_IN, (ref(pg), options))
            pg.trained_variables.append(ref(variable))


def note_update(optimizer: Any, variables: Sequence[Any]) -> None:
    """Adds the state of an optimizer, if it has updated such variables."""
    by_variable = list(map(_options_of, variables))
    options = next(filter(None, by_variable), None)
    if options and _options_of(step_counter(optimizer)) is None:
        # Which slots belong to a local variable is not known, but for their shape.
        pairs = zip(variables, by_variable, strict=True)
        own = [each.shape for each, its in pairs if its is None and len(each.shape)]
        # No rank can miss the update of a sharded slot, which needs them all.
        state = [each for each in optimizer_state(optimizer, variables) if not slot_of(each)]
        note_gradients(
            [each for each in state if each.shape not in own], Options(group=options.group)
        )


def watch_optimizers() -> None:
    """The optimizer behind a distributed tape is a plain one, which has to be found."""
    for keras in imported_packages():
        patches.patch_optimizers(keras, _handler_of)


def _handler_of(optimizer: Any) -> UpdateHandler | None:
    return None if is_alone.get() else _update_and_note


def _update_and_note(
    optimizer: Any, gradients: list[Any], variables: list[Any], update: Update, is_reduced: bool
) -> object:
    op = update(gradients)
    note_update(optimizer, variables)
    return op


def _options_of(variable: Any) -> Options | None:
    pg, options = vars(tf_variable(variable)).get(_TRAINED_IN, (None, None))
    return options if pg and pg() and pg().is_open else None
