"""BytePS's interface for TensorFlow: `import byteps.tensorflow as bps`."""

from horovod.tensorflow import BroadcastGlobalVariablesHook, broadcast_global_variables

from .. import common
from ..common import (
    get_pushpull_speed,
    init,
    local_rank,
    local_size,
    rank,
    resume,
    shutdown,
    size,
    suspend,
)
from . import compression, distribute, ops
from ._training import DistributedGradientTape, DistributedOptimizer
from .compression import Compression
from .ops import Adasum, Average, Sum, broadcast, broadcast_variables, push_pull

common.set_variables()

__all__ = [
    "Adasum",
    "Average",
    "BroadcastGlobalVariablesHook",
    "Compression",
    "DistributedGradientTape",
    "DistributedOptimizer",
    "Sum",
    "broadcast",
    "broadcast_global_variables",
    "broadcast_variables",
    "compression",
    "distribute",
    "get_pushpull_speed",
    "init",
    "local_rank",
    "local_size",
    "ops",
    "push_pull",
    "rank",
    "resume",
    "shutdown",
    "size",
    "suspend",
]
