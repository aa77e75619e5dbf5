"""A gradient tape whose gradients are those of all ranks."""

from typing import Any

import tensorflow as tf

from ..groups import Group
from ..tracing import unconverted
from .exchange import Exchange
from .options import Options
from .reduced_once import mark_reduced
from .step_scope import current_step, is_alone


class DistributedGradientTape:
    """Wraps a `tf.GradientTape`, before or after it records, so that `gradient` reduces.

    Everything else, `jacobian` included, is the wrapped tape's and stays local.
    The options are those of `DistributedOptimizer`.
    """

    @unconverted
    def __init__(
        self,
        tape: tf.GradientTape,
        *,
        op: str = "mean",
        compression: str | None = None,
        sparse_as_dense: bool = False,
        group: Group | None = None,
    ) -> None:
        self._tape: Any = tape._tape if isinstance(tape, DistributedGradientTape) else tape
        if not isinstance(self._tape, tf.GradientTape):
            raise TypeError(f"DistributedGradientTape cannot wrap {tape!r}. Pass a GradientTape.")
        self._options = Options(op, compression, sparse_as_dense, group)

    @unconverted
    def gradient(self, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        """As `tf.GradientTape.gradient`, reduced over the ranks."""
        gradients = self._tape.gradient(target, sources, *args, **kwargs)
        flat_sources = tf.nest.flatten(sources)
        # Under `distribute` the optimizer reduces, because it knows each rank's weight.
        if self._options.ranks == 1 or current_step.get() or is_alone.get() or not flat_sources:
            return gradients
        reduced = Exchange(tf.nest.flatten(gradients), flat_sources, self._options).result()
        mark_reduced(flat_sources)
        return tf.nest.pack_sequence_as(gradients, reduced)

    def __enter__(self) -> "DistributedGradientTape":
        self._tape.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._tape.__exit__(*exception)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tape, name)
