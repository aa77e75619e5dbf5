"""Inputs for every rank from one seed, and what NumPy says should become of them."""

import numpy as np

try:
    import ml_dtypes
except ImportError:  # it comes with TensorFlow, which the check of NCCL on CuPy does without
    ml_dtypes = np

FLOATS = ("float16", "bfloat16", "float32", "float64")
INTEGERS = ("int8", "uint8", "int32", "int64")
REDUCIBLE = INTEGERS + FLOATS
MOVABLE = (*REDUCIBLE, "bool", "int16", "uint16", "uint32", "uint64", "complex64", "complex128")
OPS = ("sum", "mean", "min", "max", "product")


def numpy_dtype(name):
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def small_values(rng, shape, dtype):
    """So small that sums and products over four ranks are exact in every dtype."""
    values = rng.integers(0 if dtype.startswith("u") else -3, 4, shape)
    if dtype.startswith("complex"):
        values = values + 1j * rng.integers(-3, 4, shape)
    return np.asarray(values).astype(numpy_dtype(dtype))


def values_by_rank(seed, ranks, shape, dtype):
    rng = np.random.default_rng(seed)
    return [small_values(rng, shape, dtype) for _ in range(ranks)]


def reduced(values, op):
    dtype = values[0].dtype
    wide = np.stack(values).astype(np.int64 if dtype.kind in "iu" else np.float64)
    if op == "mean" and dtype.kind in "iu":
        total = wide.sum(0)
        return np.asarray(np.sign(total) * (abs(total) // len(values))).astype(dtype)
    function = {"product": np.prod}.get(op) or getattr(np, op)
    return np.asarray(function(wide, axis=0)).astype(dtype)


def assert_same(actual, expected, roundings=0):
    """Equal in dtype, shape and value, but for so many roundings of a float's largest value."""
    actual = np.asarray(actual.numpy() if hasattr(actual, "numpy") else actual)
    expected = np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if np.array_equal(actual, expected):  # This is many times as fast as the checks below.
        return
    if "float" not in expected.dtype.name:
        np.testing.assert_array_equal(actual, expected)
        return
    epsilon = float(ml_dtypes.finfo(expected.dtype).eps)
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=roundings * epsilon * scale)


def adasum(values):
    """The tree of neighbours in float64, written from the top: its left part is a power of two."""
    if len(values) == 1:
        return np.asarray(values[0]).astype(np.float64)
    left = 1 << ((len(values) - 1).bit_length() - 1)
    a, b = adasum(values[:left]), adasum(values[left:])
    dot = np.vdot(a, b)
    return sum((1 - dot / (2 * np.vdot(x, x)) if x.any() else 1) * x for x in (a, b))


def related_values(seed, ranks, shape, dtype="float64"):
    """Values that are neither parallel nor orthogonal, and differ in length."""
    rng = np.random.default_rng(seed)
    shared = rng.normal(size=shape)
    values = [(shared + rng.normal(size=shape)) * (1 + rank % 3) for rank in range(ranks)]
    return [np.asarray(each).astype(numpy_dtype(dtype)) for each in values]
