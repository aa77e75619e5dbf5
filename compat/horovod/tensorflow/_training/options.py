"""The arguments that Horovod's optimizers and tapes share, as options of `collectives.training`."""

import warnings
from collections.abc import Iterable
from typing import Any

from ..._internals import tf_variable
from ...common import job as jobs
from ...common.process_sets import ProcessSet
from .._ops.arguments import Adasum, Average, Sum, native_compression, op_name
from .._ops.calls import is_non_member, ready_group


class LocalVariables:
    """The variables that each rank trains for itself. A script may add more after wrapping."""

    def __init__(self, variables: Iterable[Any] = ()) -> None:
        self._by_identity: dict[int, Any] = {}
        for variable in variables:
            self.add(variable)

    def add(self, variable: Any) -> None:
        self._by_identity[id(tf_variable(variable))] = variable

    def __contains__(self, variable: Any) -> bool:
        return id(tf_variable(variable)) in self._by_identity

    def __reduce__(self) -> tuple[Any, ...]:
        if self._by_identity:
            raise TypeError(
                "An optimizer with local variables cannot be pickled, since the copy would not "
                "know them. Pickle its get_config(), and wrap the new optimizer."
            )
        return LocalVariables, ()


def weights_of(layers: Any) -> list[Any]:
    """The trainable weights of `local_layers`, which may be None, a layer or a list of layers."""
    listed = [] if layers is None else layers if isinstance(layers, list | tuple) else [layers]
    if not all(hasattr(layer, "trainable_weights") for layer in listed):
        raise ValueError(f"local_layers={layers!r} is not valid. Pass a Keras layer, or a list.")
    return [weight for layer in listed for weight in layer.trainable_weights]


def gradient_options(
    local: LocalVariables,
    compression: Any,
    sparse_as_dense: bool,
    op: int,
    gradient_predivide_factor: float,
    num_groups: int,
    groups: Any,
    process_set: ProcessSet,
    scale_local_gradients: bool,
) -> dict[str, Any]:
    reduction = op_name(op, (Average, Sum, Adasum))
    if gradient_predivide_factor != 1 and op != Average:
        raise ValueError(
            f"gradient_predivide_factor={gradient_predivide_factor} needs op=hvd.Average."
        )
    if num_groups:
        warnings.warn("num_groups= is deprecated. Pass groups=.", DeprecationWarning, 5)
    if not (
        groups is None or isinstance(groups, list) or (isinstance(groups, int) and groups >= 0)
    ):
        raise ValueError(
            f"groups={groups!r} is not valid. Pass a number, 0 or more, or lists of variables."
        )
    jobs.current().ignore(["groups"] if groups or num_groups else [])
    group = ready_group(process_set)
    if is_non_member(group):  # A rank outside the set keeps its own gradients.
        return {"is_local": lambda variable: True}
    return {
        "op": reduction,
        "compression": native_compression(compression),
        "sparse_as_dense": bool(sparse_as_dense),
        "group": group,
        "predivide": gradient_predivide_factor,
        "is_local": local.__contains__,
        "local_scale": 1 / (process_set.size() or 1) if scale_local_gradients else 1.0,
    }


def checked_passes(backward_passes_per_step: Any) -> int:
    """Checks the number of passes. Horovod treats anything below 2 as 1."""
    if backward_passes_per_step != int(backward_passes_per_step):
        raise ValueError(
            f"backward_passes_per_step={backward_passes_per_step!r} is not valid. Pass a whole "
            "number."
        )
    return max(1, int(backward_passes_per_step))
