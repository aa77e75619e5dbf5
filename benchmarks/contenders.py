"""The ways of summing float32 tensors over the ranks that the benchmark compares."""

import os
import socket
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from mpi4py import MPI

Run = Callable[[], list[Any]]
Prepare = Callable[[list[Any], bool], Run]
"""From this rank's NumPy arrays, and whether to use tf.function, to the call that is timed."""


class Contender(NamedTuple):
    title: str
    start: Callable[[], Prepare]
    environment: tuple[tuple[str, str], ...] = ()


def _in_tensorflow(allreduce: Callable[[list[Any]], list[Any]]) -> Prepare:
    def prepare(arrays: list[Any], in_function: bool) -> Run:
        function = tf.function(allreduce, autograph=False) if in_function else allreduce
        return partial(function, list(map(tf.constant, arrays)))

    return prepare


def _rankwise() -> Prepare:
    import collectives
    import devices

    devices.initialize()
    allreduce = collectives.allreduce
    return _in_tensorflow(
        lambda xs: [allreduce(xs[0], "sum")] if len(xs) == 1 else allreduce(xs, "sum")
    )


def _horovod() -> Prepare:
    import horovod.tensorflow as hvd

    hvd.init()
    return _in_tensorflow(
        lambda xs: (
            [hvd.allreduce(xs[0], op=hvd.Sum)]
            if len(xs) == 1
            else hvd.grouped_allreduce(xs, op=hvd.Sum)
        )
    )


def _tensorflow() -> Prepare:
    comm = MPI.COMM_WORLD
    with socket.create_server(("127.0.0.1", 0)) as probe:
        workers = comm.allgather(f"127.0.0.1:{probe.getsockname()[1]}")
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec({"worker": workers}),
        task_type="worker",
        task_id=comm.rank,
        rpc_layer="grpc",
    )
    os.environ["no_proxy"] = "127.0.0.1"
    _strategies.append(tf.distribute.MultiWorkerMirroredStrategy(resolver))  # forms the cluster
    keys = count(1000)

    def prepare(arrays: list[Any], in_function: bool) -> Run:
        instances = [next(keys) for _ in arrays]
        reduce = partial(
            tf.raw_ops.CollectiveReduceV2,
            group_size=comm.size,
            group_key=1000,
            ordering_token=[],
            merge_op="Add",
            final_op="Id",
            communication_hint="ring",
        )
        return _in_tensorflow(
            lambda xs: [reduce(input=x, instance_key=k) for x, k in zip(xs, instances, strict=True)]
        )(arrays, in_function)

    return prepare


_strategies: list[Any] = []


def _in_numpy(reduce_into: Callable[[list[Any]], Callable[[Any, Any, int], object]]) -> Prepare:
    def prepare(arrays: list[Any], in_function: bool) -> Run:
        results = list(map(np.zeros_like, arrays))
        reduce = reduce_into(arrays)

        def run() -> list[Any]:
            for index, array in enumerate(arrays):
                reduce(array, results[index], index)
            return results

        return run

    return prepare


def _mpi4py() -> Prepare:
    allreduce = MPI.COMM_WORLD.Allreduce
    return _in_numpy(lambda arrays: lambda array, result, index: allreduce(array, result))


def _local_add() -> Prepare:
    def adder(arrays: list[Any]) -> Callable[[Any, Any, int], object]:
        others = [MPI.COMM_WORLD.allreduce(array) - array for array in arrays]
        return lambda array, result, index: np.add(array, others[index], out=result)

    return _in_numpy(adder)


CONTENDERS = {
    "rankwise": Contender("Rankwise", _rankwise),
    "horovod": Contender("Horovod, defaults", _horovod),
    "horovod-tuned": Contender("Horovod, cycle time 0", _horovod, (("HOROVOD_CYCLE_TIME", "0"),)),
    "tensorflow": Contender("TensorFlow's ring", _tensorflow),
    "mpi4py": Contender("mpi4py alone", _mpi4py),
    "local": Contender("Local a + b", _local_add),
}
