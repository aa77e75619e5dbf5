"""Runs cases, and writes down what each rank saw. It knows nothing of which Horovod it is on."""

import json
import warnings
from pathlib import Path

import numpy as np
import tensorflow as tf
from mpi4py import MPI

_seen = {}


def observe(name, action):
    """Notes what `action` returns, or the type of what it raises."""
    assert name not in _seen, name
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", DeprecationWarning)
        try:
            outcome = describe(action())
        except Exception as error:
            outcome = {"error": type(error).__name__, "message": str(error)[-400:]}
    if any(
        each.category is DeprecationWarning and "average" in str(each.message) for each in caught
    ):
        outcome = {"deprecated": outcome}
    _seen[name] = outcome


def case(function):
    observe(function.__name__.replace("_", " "), function)


def describe(value):
    if isinstance(value, tf.IndexedSlices):
        return {"sparse": describe([value.values, value.indices, value.dense_shape])}
    if isinstance(value, dict):
        return {str(key): describe(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [describe(each) for each in value]
    if value is None or type(value) in (bool, int, float, str):
        return value
    array = np.asarray(value)
    values = array.ravel().tolist()
    if array.dtype.kind == "f":  # without the digits that the dtype does not hold
        values = [float(str(each)) for each in array.ravel()]
    return {"tensor": f"{array.dtype}{list(array.shape)}", "values": values}


def write(path):
    by_rank = MPI.COMM_WORLD.gather(_seen)
    if by_rank:
        Path(path).write_text(json.dumps({name: [r[name] for r in by_rank] for name in _seen}))
