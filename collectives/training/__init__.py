"""Data-parallel training on Keras 2 and Keras 3."""

from .batch_norm import SyncBatchNormalization
from .data import shard
from .model import alone, distribute
from .optimizer import DistributedOptimizer
from .replicas import broadcast_variables, check_replicas
from .tape import DistributedGradientTape
from .warmup import LearningRateWarmup

__all__ = [
    "DistributedGradientTape",
    "DistributedOptimizer",
    "LearningRateWarmup",
    "SyncBatchNormalization",
    "alone",
    "broadcast_variables",
    "check_replicas",
    "distribute",
    "shard",
]
