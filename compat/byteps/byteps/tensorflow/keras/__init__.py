"""BytePS's interface for `tf.keras`: `import byteps.tensorflow.keras as bps`."""

from horovod.tensorflow.keras import broadcast, broadcast_global_variables, load_model

from .. import Compression, init, local_rank, local_size, rank, shutdown, size
from .._keras import DistributedOptimizer, push_pull
from . import callbacks

__all__ = [
    "Compression",
    "DistributedOptimizer",
    "broadcast",
    "broadcast_global_variables",
    "callbacks",
    "init",
    "load_model",
    "local_rank",
    "local_size",
    "push_pull",
    "rank",
    "shutdown",
    "size",
]
