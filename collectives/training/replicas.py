"""Makes the ranks' variables equal, and checks that they are."""

from collections.abc import Sequence
from hashlib import blake2b
from typing import Any
from zlib import crc32

import numpy as np
import tensorflow as tf

from devices.internal import name_values_by_rank

from ..dispatch import counting_skipped_call
from ..graph.eager import allreduce_numbers
from ..graph.tf_internals import no_autograph
from ..ops.movement import broadcast
from ..ops.objects import allgather_alike, allgather_object, is_equal_everywhere
from ..planning.plans import Plan, Signature
from ..runtime.groups import Group, process_group_of
from ..tf1.training import bucket_name, matches_by_order, op_to_run
from .gradients import sharded
from .gradients.buckets import buckets_of
from .irregular import assert_same_table, is_irregular, value_on_root
from .keras.internals import (
    is_seed_state,
    is_table,
    table_contents,
    tf_variable,
    unique,
    variable_name,
)
from .keras.versions import keras_of, warn_if_untested
from .seeds import separate_seeds

_CHECK = "check_replicas"


@no_autograph
def broadcast_variables(variables: Any, root: int = 0, *, group: Group | None = None) -> Any:
    """Gives variables the values that they have on one rank.

    The state of random generators is not sent. Where it is equal it is made to differ, so that each
    rank draws its own dropout. Strings are sent, and a variable with an open shape takes the
    root's. The lookup tables that Keras 2 lists among the variables must be equal already.

    Args:
        variables: a nest of variables, with the same structure on every rank.
        root: the global rank whose values are sent.
        group: the ranks that take part; all by default.

    Returns:
        The op to run in a TensorFlow 1 Session, and otherwise None.

    Example:
        broadcast_variables(model.variables)
    """
    shared = _shared_state(variables, "broadcast_variables", group)
    # The count is in the name so that ranks with different lists fail before anything is assigned.
    title = f"{len(shared)} variables"
    tables = list(filter(is_table, shared))
    shared = [each for each in shared if not is_table(each)]
    unsliced = [tf_variable(each) for each in shared if not sharded.slot_of(each)]
    whole = [each for each in unsliced if not is_irregular(each)]
    assignments = []
    for bucket in buckets_of(whole, group) or [[]]:
        targets = [whole[index] for index in bucket]
        with bucket_name(title, targets[0] if targets else None) as name:
            values = broadcast(targets, root, group=group, name=name)
        assignments += [each.assign(value) for each, value in zip(targets, values, strict=True)]
    for variable in filter(is_irregular, unsliced):
        assignments.append(variable.assign(value_on_root(variable, root, group)))
    for table in tables if matches_by_order() else ():  # A Session's tables cannot be read yet.
        assert_same_table(variable_name(table), checksum(table), group)
    if tf.executing_eagerly():
        if slots := list(filter(None, map(sharded.slot_of, shared))):
            sharded.scatter_slots(slots, root, process_group_of(group))
        separate_seeds(tf.nest.flatten(variables), group)
    return op_to_run(assignments)


def check_replicas(variables: Any, *, group: Group | None = None) -> None:
    """Checks that variables hold the same bits on every rank, random generators' state aside.

    Args:
        variables: a nest of variables, with the same structure on every rank.
        group: the ranks that take part; all by default.

    Raises:
        tf.errors.FailedPreconditionError: on every rank, naming the first variable that differs.

    Example:
        check_replicas(model.variables)
    """
    shared = _shared_state(variables, "check_replicas", group)
    for index in differences(shared, group):
        values = describe_difference(shared[index], group)
        raise tf.errors.FailedPreconditionError(
            None,
            None,
            f"The replicas differ, first in {variable_name(shared[index])} (variable {index + 1} "
            f"of {len(shared)}): {values}. Start all ranks from the same weights with "
            "broadcast_variables, and change them only through a distributed optimizer.",
        )


def differences(variables: Sequence[Any], group: Group | None) -> list[int]:
    """The indices of the variables that differ. What it sends does not grow with the ranks."""
    pg = process_group_of(group)
    if pg.size == 1:
        return []
    checksums = [checksum(each).encode() for each in variables]
    if is_equal_everywhere(repr(checksums).encode(), group=group, name=_CHECK):
        return []
    lengths = allgather_alike(len(variables), group=group, name=_CHECK)
    if len(set(lengths)) > 1:
        counts = name_values_by_rank(zip(pg.ranks, lengths, strict=True))
        raise tf.errors.FailedPreconditionError(
            None, None, f"The ranks have different numbers of variables: {counts}."
        )
    own = np.frombuffer(b"".join(blake2b(x, digest_size=8).digest() for x in checksums), np.int64)
    plan = Plan(pg, Signature(_CHECK, None), "allreduce", ("the checksums",), op="max")
    largest, inverse_of_least = allreduce_numbers(plan, np.stack([own, ~own]))
    return list(map(int, np.flatnonzero(largest != ~inverse_of_least)))


def describe_difference(variable: Any, group: Group | None) -> str:
    """Says which ranks hold which value, for an error. Every rank must call it."""
    by_rank = allgather_object(checksum(variable), group=group, name=_CHECK)
    return name_values_by_rank(zip(process_group_of(group).ranks, by_rank, strict=True))


def checksum(variable: Any) -> str:
    """Of a variable, table or dense tensor. For a sharded slot, of what it was last assigned."""
    if is_table(variable):
        return f"checksum {crc32(repr(table_contents(variable)).encode()):08x}"
    if slot := sharded.slot_of(variable):
        return slot.history
    value = np.asarray(tf_variable(variable).numpy())
    is_text = value.dtype.kind in "OS"
    content = repr(value.tolist()).encode() if is_text else value.reshape(-1).view(np.uint8).data
    return f"checksum {crc32(content, crc32(f'{value.dtype}{value.shape}'.encode())):08x}"


def _shared_state(variables: Any, function: str, group: Group | None) -> list[Any]:
    """Checks and flattens `variables`, and leaves out the state of random generators."""
    flat = unique(tf.nest.flatten(variables))
    with counting_skipped_call(process_group_of(group)):
        for each in flat:
            if not (hasattr(each, "assign") or is_table(each)):
                raise TypeError(
                    f"{function} needs variables, but got a {type(each).__name__}. Pass a list "
                    "such as model.variables."
                )
    if flat:
        warn_if_untested(keras_of(flat[0]))
    return [variable for variable in flat if not is_seed_state(variable)]
