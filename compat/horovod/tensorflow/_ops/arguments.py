"""Translates Horovod's arguments into those of `collectives`."""

import warnings
from typing import Any

import numpy as np

from ..compression import Compression

Average, Sum, Adasum, Min, Max, Product = range(6)

_OPS = {Average: "mean", Sum: "sum", Adasum: "adasum", Min: "min", Max: "max", Product: "product"}
_NAMES = {op: "Average" if op == Average else name.title() for op, name in _OPS.items()}


def chosen_op(op: Any, average: bool | None) -> int:
    if average is None:
        return Average if op is None else op
    if op is not None:
        raise ValueError(f"op={op!r} and average={average!r} were both passed. Pass only op.")
    warnings.warn("average= is deprecated. Pass op=Average or op=Sum.", DeprecationWarning, 6)
    return Average if average else Sum


def op_name(op: int, allowed: tuple[int, ...] = tuple(_OPS)) -> str:
    if op in allowed:
        return _OPS[op]
    error = ValueError if isinstance(op, int) else TypeError
    choices = ", ".join(f"hvd.{_NAMES[each]}" for each in allowed)
    raise error(f"op={op!r} is not valid here. Use one of: {choices}.")


def scale(factor: float) -> float:
    """Rounds a factor to float32, as Horovod does whatever the tensor's dtype."""
    return 1.0 if factor == 1 else float(np.float32(factor))


def native_compression(compression: Any) -> Any:
    """Maps Horovod's built-in compressors to None or a dtype, which the core converts to itself."""
    if compression is Compression.none:
        return None
    if compression is Compression.fp16:
        return "float16"
    if not (hasattr(compression, "compress") and hasattr(compression, "decompress")):
        raise TypeError(
            f"compression={compression!r} is not valid. Pass hvd.Compression.none, "
            "hvd.Compression.fp16, or an object with the methods compress and decompress."
        )
    return compression
