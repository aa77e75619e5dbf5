"""The tree of Adasum. Two vectors combine to `(1 - a·b / 2|a|²) a + (1 - a·b / 2|b|²) b`.

That is not associative, so the tree is part of the definition: neighbours first, then those pairs,
and so on. A vector without a neighbour meets zeros, which leave it as it is.
"""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

# A vector with a smaller squared norm counts as zero, as in Horovod.
_NEGLIGIBLE = math.sqrt(sys.float_info.min)


def combine(
    table: tf.Tensor, ranks: int, widths: Sequence[Any], complete: Callable[[tf.Tensor], tf.Tensor]
) -> tf.Tensor:
    """Combines the rows of `table`, of which each rank has brought one, into one float64 row.

    Args:
        widths: the number of columns of each tensor, which has factors of its own.
        complete: turns dot products over these columns into those of the whole tensors.
    """
    blocks = tf.split(tf.cast(table, tf.float64), widths, axis=1)
    while ranks > 1:
        if ranks % 2:
            blocks = [tf.pad(block, [[0, 1], [0, 0]]) for block in blocks]
        ranks = (ranks + 1) // 2
        pairs = [tf.reshape(b, [ranks, 2, width]) for b, width in zip(blocks, widths, strict=True)]
        products = complete(tf.stack([tf.matmul(each, each, transpose_b=True) for each in pairs]))
        factors = tf.unstack(_factors(products), len(pairs))
        blocks = [tf.squeeze(tf.matmul(*each), 1) for each in zip(factors, pairs, strict=True)]
    return tf.concat(blocks, 1)


def _factors(products: tf.Tensor) -> tf.Tensor:
    """From matrices `[[a·a, a·b], [b·a, b·b]]`, the rows that hold the factors of `a` and `b`."""
    squares, dot = tf.linalg.diag_part(products), products[..., 0, 1:]
    is_zero = squares < _NEGLIGIBLE
    # A division by zero would spoil the gradient even where its result is not selected.
    overlap = dot / (2 * tf.where(is_zero, tf.ones_like(squares), squares))
    return (1 - tf.where(is_zero, tf.zeros_like(overlap), overlap))[..., None, :]
