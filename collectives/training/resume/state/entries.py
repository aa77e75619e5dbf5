"""The saved value of one variable, on the ranks that saved it or on another number of them."""

from collections.abc import Sequence
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from ....ops.objects import allgather_alike, allgather_object
from ....ops.reductions import allreduce
from ....runtime.groups import Group, process_group_of
from ...keras.internals import tf_variable
from ...replicas import differences
from ..store.encoding import Array

MOST_GATHERED_BYTES = 128 << 20
"""If all ranks' own values together are larger, those that combine are saved combined."""

Entry = dict[str, Any]
"""A variable's `name`, and either its `value` or its `kind` and a value for each rank."""


class Kind(Enum):
    """How the ranks' values of a variable are related."""

    SHARED = "shared"
    """Training keeps them equal."""
    OWN = "own"
    """They may be equal, or differ in a way that is not known."""
    SEED = "seed"
    MEAN = "mean"
    SUM = "sum"


class Item(NamedTuple):
    variable: Any
    kind: Kind = Kind.SHARED


def value_of(variable: Any) -> Array:
    """A copy on the host."""
    value = tf_variable(variable).numpy()
    return np.asarray(value, object if isinstance(value, bytes) else None)


def gather_own_values(items: Sequence[Item], group: Group | None) -> dict[int, list[Array]]:
    """The ranks' values, by the variable's identity, unless one value stands for all."""
    own = [each for each in items if each.kind is not Kind.SHARED]
    differing = set(differences([each.variable for each in own], group))
    apart = [each for index, each in enumerate(own) if each.kind is Kind.SUM or index in differing]
    own_bytes = sum(_bytes_of(each.variable) for each in apart)
    sizes = allgather_alike(own_bytes, group=group, name="resume") if apart else []
    is_large = sum(sizes) > MOST_GATHERED_BYTES
    found, gathered = {}, []
    for variable, kind in apart:
        if is_large and kind in (Kind.MEAN, Kind.SUM):
            value = tf.convert_to_tensor(tf_variable(variable))
            found[id(variable)] = [np.asarray(allreduce(value, kind.value, group=group))]
        else:
            gathered.append(variable)
    if gathered:
        by_rank = allgather_object(list(map(value_of, gathered)), group=group, name="resume")
        found |= dict(zip(map(id, gathered), map(list, zip(*by_rank, strict=True)), strict=True))
    return found


def is_guessed(entry: Entry, group: Group | None) -> bool:
    """Whether `value_in` can only take the first rank's value for all."""
    is_own = entry.get("kind") == Kind.OWN.value
    return is_own and len(entry["by_rank"]) != process_group_of(group).size


def value_in(entry: Entry, kind: Kind, group: Group | None) -> Any:
    """This rank's value, for a variable that is now of this kind."""
    pg = process_group_of(group)
    values, saved_kind = entry.get("by_rank") or [entry["value"]], Kind(entry.get("kind", "shared"))
    if len(values) == pg.size and (saved_kind is Kind.SUM) == (kind is Kind.SUM):
        return values[pg.rank]
    if saved_kind is Kind.SEED and pg.rank < len(values):
        return values[pg.rank]
    whole = values[0]
    if saved_kind in (Kind.MEAN, Kind.SUM):
        combine = np.mean if saved_kind is Kind.MEAN else np.sum
        whole = combine(values, axis=0).astype(whole.dtype)
    return np.zeros_like(whole) if kind is Kind.SUM and pg.rank > 0 else whole


def _bytes_of(variable: Any) -> int:
    variable = tf_variable(variable)
    return int((variable.shape.num_elements() or 0) * variable.dtype.size)
