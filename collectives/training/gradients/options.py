"""The options that say how gradients are exchanged."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, Protocol, runtime_checkable

import numpy as np
import tensorflow as tf

from ...ops.arguments import check_choice, checked_compression, checked_scale
from ...planning.plans import ADASUM
from ...runtime.groups import Group, process_group_of
from ..step_scope import StepScope

OPS = ("mean", "sum")


@runtime_checkable
class Compressor(Protocol):
    """A script's own compression of dense gradients. The compressed tensors get summed."""

    def compress(self, tensor: Any) -> tuple[Any, Any]:
        """Returns the tensor to send, and any context that `decompress` will need."""

    def decompress(self, tensor: Any, context: Any, /) -> Any: ...


@dataclass(frozen=True, kw_only=True)
class Options:
    """Checked options. `DistributedOptimizer` describes each."""

    op: str = "mean"
    compression: str | Compressor | None = None
    sparse_as_dense: bool = False
    group: Group | None = None
    accumulate: int = 1
    accumulate_op: str = "mean"
    count_passes: bool = False
    predivide: float = 1.0
    is_local: Callable[[Any], bool] | None = None
    local_scale: float = 1.0
    shard_optimizer: bool = False

    def __post_init__(self) -> None:
        check_choice("op", self.op, (*OPS, ADASUM))
        check_choice("accumulate_op", self.accumulate_op, OPS)
        if self.compressor is None:
            checked_compression(self.compression)
        process_group_of(self.group)
        check_steps("accumulate", self.accumulate)
        checked_scale("local_scale", self.local_scale)
        if checked_scale("predivide", self.predivide) == 0:
            raise ValueError("predivide=0 is not valid. Pass a divisor, or 1 for none.")
        if not isinstance(self.shard_optimizer, bool | np.bool_):
            raise TypeError(
                f"shard_optimizer={self.shard_optimizer!r} is not valid. Pass True or False."
            )
        if not (self.is_local is None or callable(self.is_local)):
            raise TypeError(
                f"is_local={self.is_local!r} is not valid. Pass a function that takes a variable."
            )

    @property
    def ranks(self) -> int:
        return process_group_of(self.group).size

    @property
    def compressor(self) -> Compressor | None:
        return self.compression if isinstance(self.compression, Compressor) else None

    @property
    def wire_dtype(self) -> str | None:
        """The dtype to which `allreduce` itself compresses, if any."""
        return None if self.compressor else checked_compression(self.compression)

    def check_equals_one_process(self) -> None:
        """Raises unless these options can serve `distribute`."""
        if self.op == ADASUM:
            raise ValueError(
                f"op={ADASUM!r} cannot be used with distribute, whose steps equal those of one "
                "process. Compile the model with DistributedOptimizer(optimizer, op='adasum') and "
                "call broadcast_variables instead, or use op='mean'."
            )

    def over(self, others: "Options") -> "Options":
        """These options, with those of `others` wherever these are the defaults."""
        given = (each.name for each in fields(self) if getattr(self, each.name) != each.default)
        return replace(others, **{name: getattr(self, name) for name in given})


def weight_in_step(scope: StepScope) -> Any:
    """The factor for this rank's gradients, as a tensor. The ranks' products are then summed."""
    layout = scope.layout
    weight = layout.share if scope.options.op == "mean" else layout.is_active
    return (
        tf.cast(weight, tf.float64)
        if tf.is_tensor(weight)
        else tf.constant(weight * 1.0, tf.float64)
    )


def options_in_step(scope: StepScope) -> Options:
    """The options that sum weighted gradients."""
    options: Options = scope.options
    ranks = options.ranks if options.op == "mean" else 1
    # Compressed gradients travel at their full size, so that small ones do not vanish.
    predivide = options.predivide / (ranks if options.compression else 1)
    return replace(options, op="sum", predivide=predivide, local_scale=options.local_scale * ranks)


def check_steps(argument: str, steps: object) -> None:
    if not isinstance(steps, int | np.integer) or steps < 1:
        raise ValueError(
            f"{argument}={steps!r} is not valid. Pass the number of steps per update, 1 or more."
        )
