"""Horovod's helpers for TensorFlow, which libraries import although they are private."""

from functools import cache, wraps
from typing import Any

import tensorflow as tf

from .._internals import tf_variable

_executing_eagerly = tf.executing_eagerly
_make_subgraph = tf.function


def _cache(function: Any) -> Any:
    """Keeps the results of eager calls apart from those in graphs."""
    cached = cache(lambda is_eager, *args: function(*args))
    return wraps(function)(lambda *args: cached(tf.executing_eagerly(), *args))


def vars_to_refs(variables: Any, /) -> Any:
    """Makes nested lists of variables hashable."""
    if isinstance(variables, list):
        return tuple(map(vars_to_refs, variables))
    return tf_variable(variables).ref()


def refs_to_vars(refs: Any, /) -> Any:
    return list(map(refs_to_vars, refs)) if isinstance(refs, tuple) else refs.deref()
