"""Data-parallel training on Keras 2 and Keras 3."""

from .accumulation import GradientAccumulator
from .batch_norm import SyncBatchNormalization, synchronize_batch_normalization
from .data import shard
from .model import alone, distribute
from .optimizer import DistributedOptimizer
from .replicas import broadcast_variables, check_replicas
from .tape import DistributedGradientTape, reduce_gradients
from .warmup import LearningRateWarmup

__all__ = [
    "DistributedGradientTape",
    "DistributedOptimizer",
    "GradientAccumulator",
    "LearningRateWarmup",
    "SyncBatchNormalization",
    "alone",
    "broadcast_variables",
    "check_replicas",
    "distribute",
    "reduce_gradients",
    "shard",
    "synchronize_batch_normalization",
]
