"""Horovod's interface for TensorFlow: `import horovod.tensorflow as hvd`."""

from ..common.basics import (
    cross_rank,
    cross_size,
    init,
    is_homogeneous,
    is_initialized,
    local_rank,
    local_size,
    rank,
    shutdown,
    size,
)
from ..common.build_info import (
    ccl_built,
    cuda_built,
    ddl_built,
    gloo_built,
    gloo_enabled,
    hccl_built,
    mpi_built,
    mpi_enabled,
    mpi_threads_supported,
    nccl_built,
    rocm_built,
)
from ..common.process_sets import (
    ProcessSet,
    add_process_set,
    global_process_set,
    remove_process_set,
)
from . import compression, elastic, functions, mpi_ops, sync_batch_norm
from ._ops.all_ranks import join, start_timeline, stop_timeline
from ._ops.arguments import Adasum, Average, Max, Min, Product, Sum
from ._ops.movement import allgather, alltoall, broadcast, broadcast_, grouped_allgather
from ._ops.reductions import allreduce, grouped_allreduce, grouped_reducescatter, reducescatter
from ._ops.topology import local_rank_op, local_size_op, process_set_included_op, rank_op, size_op
from ._training.hook import BroadcastGlobalVariablesHook
from ._training.optimizer import DistributedOptimizer
from ._training.tape import DistributedGradientTape, PartialDistributedGradientTape
from .compression import Compression
from .functions import (
    allgather_object,
    broadcast_global_variables,
    broadcast_object,
    broadcast_object_fn,
    broadcast_variables,
)
from .sync_batch_norm import SyncBatchNormalization

# isort: split
# Horovod has these without documenting them, and libraries use them.
from ..common.util import check_extension, gpu_available, split_list  # noqa: F401
from .mpi_ops import _allreduce, check_num_rank_power_of_2  # type: ignore[attr-defined]  # noqa: F401
from .util import _cache, _executing_eagerly, _make_subgraph, refs_to_vars, vars_to_refs  # noqa: F401

__all__ = [
    "Adasum",
    "Average",
    "BroadcastGlobalVariablesHook",
    "Compression",
    "DistributedGradientTape",
    "DistributedOptimizer",
    "Max",
    "Min",
    "PartialDistributedGradientTape",
    "ProcessSet",
    "Product",
    "Sum",
    "SyncBatchNormalization",
    "add_process_set",
    "allgather",
    "allgather_object",
    "allreduce",
    "alltoall",
    "broadcast",
    "broadcast_",
    "broadcast_global_variables",
    "broadcast_object",
    "broadcast_object_fn",
    "broadcast_variables",
    "ccl_built",
    "compression",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "ddl_built",
    "elastic",
    "functions",
    "global_process_set",
    "gloo_built",
    "gloo_enabled",
    "grouped_allgather",
    "grouped_allreduce",
    "grouped_reducescatter",
    "hccl_built",
    "init",
    "is_homogeneous",
    "is_initialized",
    "join",
    "local_rank",
    "local_rank_op",
    "local_size",
    "local_size_op",
    "mpi_built",
    "mpi_enabled",
    "mpi_ops",
    "mpi_threads_supported",
    "nccl_built",
    "process_set_included_op",
    "rank",
    "rank_op",
    "reducescatter",
    "remove_process_set",
    "rocm_built",
    "shutdown",
    "size",
    "size_op",
    "start_timeline",
    "stop_timeline",
    "sync_batch_norm",
]
