"""Each contender's way to start, to sum arrays over the ranks, and to train a Keras model."""

import atexit
import os
import socket
from collections.abc import Callable
from functools import cache
from importlib import import_module
from itertools import count
from typing import Any

import numpy as np

from .together import world

Allreduce = Callable[[list[Any]], list[Any]]


@cache
def tensorflow() -> Any:
    """With Rankwise's own choice of threads for 2 ranks on 2 cores, for every contender."""
    tf = import_module("tensorflow")
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(2)
    return tf


class Library:
    """As it is, ranks that exchange nothing."""

    def convert(self, array: Any) -> Any:
        return tensorflow().constant(array)

    def allreduce(self, arrays: list[Any], compression: str | None) -> Allreduce:
        """The call that sums values like these arrays, once they are converted."""
        raise NotImplementedError

    def broadcast(self, array: Any) -> Callable[[Any], Any]:
        """The call that sends rank 0's value like this array, once it is converted."""
        raise NotImplementedError

    def compile(self, model: Any, optimizer: Any, is_sharded: bool, **options: Any) -> None:
        """Makes the model ready for `fit`. The options are those of Keras's `compile`."""
        model.compile(optimizer, **options)


class Rankwise(Library):
    def __init__(self) -> None:
        import devices

        tensorflow()
        devices.initialize()

    def allreduce(self, arrays: list[Any], compression: str | None) -> Allreduce:
        from collectives import allreduce

        if len(arrays) == 1:
            return lambda xs: [allreduce(xs[0], "sum", compression=compression)]
        return lambda xs: allreduce(xs, "sum", compression=compression)

    def broadcast(self, array: Any) -> Callable[[Any], Any]:
        from collectives import broadcast

        return broadcast

    def compile(self, model: Any, optimizer: Any, is_sharded: bool, **options: Any) -> None:
        from collectives.training import distribute

        model.compile(optimizer, **options)
        distribute(model, shard_optimizer=is_sharded)


class Horovod(Library):
    is_ours = False

    def __init__(self) -> None:
        import devices

        tensorflow()
        self.hvd = import_module("horovod.tensorflow")
        self.hvd.init()
        if devices.is_initialized() != self.is_ours:
            raise AssertionError(f"{self.hvd.__file__} is not the Horovod that was asked for.")

    def allreduce(self, arrays: list[Any], compression: str | None) -> Allreduce:
        hvd = self.hvd
        way = {None: hvd.Compression.none, "float16": hvd.Compression.fp16}[compression]
        if len(arrays) == 1:
            return lambda xs: [hvd.allreduce(xs[0], op=hvd.Sum, compression=way)]
        return lambda xs: hvd.grouped_allreduce(xs, op=hvd.Sum, compression=way)

    def compile(self, model: Any, optimizer: Any, is_sharded: bool, **options: Any) -> None:
        hvd = import_module("horovod.tensorflow.keras")
        model.compile(hvd.DistributedOptimizer(optimizer), **options)
        # Horovod's callback for this has a batch hook, which would slow every step.
        self.hvd.broadcast_variables(model.variables, 0)


class HorovodLayer(Horovod):
    is_ours = True


class TensorFlowRing(Library):
    def __init__(self) -> None:
        tf = tensorflow()
        with socket.create_server(("127.0.0.1", 0)) as probe:
            workers = world.allgather(f"127.0.0.1:{probe.getsockname()[1]}")
        resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
            tf.train.ClusterSpec({"worker": workers}),
            task_type="worker",
            task_id=world.rank,
            rpc_layer="grpc",
        )
        os.environ["no_proxy"] = "127.0.0.1"
        self._strategy = tf.distribute.MultiWorkerMirroredStrategy(resolver)  # forms the cluster
        self._keys = count(1000)

    def allreduce(self, arrays: list[Any], compression: str | None) -> Allreduce:
        keys = [next(self._keys) for _ in arrays]
        reduce = tensorflow().raw_ops.CollectiveReduceV2
        return lambda xs: [
            reduce(
                input=x,
                instance_key=key,
                group_size=world.size,
                group_key=1000,
                ordering_token=[],
                merge_op="Add",
                final_op="Id",
                communication_hint="ring",
            )
            for x, key in zip(xs, keys, strict=True)
        ]


class InNumpy(Library):
    """Without TensorFlow, into buffers that were allocated beforehand."""

    def convert(self, array: Any) -> Any:
        return array

    def reduce_into(self, value: Any, result: Any) -> None:
        raise NotImplementedError

    def allreduce(self, arrays: list[Any], compression: str | None) -> Allreduce:
        results, reduce_into = list(map(np.zeros_like, arrays)), self.reduce_into

        def call(values: list[Any]) -> list[Any]:
            for value, result in zip(values, results, strict=True):
                reduce_into(value, result)
            return results

        return call


class Mpi4py(InNumpy):
    def reduce_into(self, value: Any, result: Any) -> None:
        world.comm.Allreduce(value, result)

    def broadcast(self, array: Any) -> Callable[[Any], Any]:
        received = np.zeros_like(array)

        def call(value: Any) -> Any:
            world.comm.Bcast(buffer := received if world.rank else value)
            return buffer

        return call


class Oneccl(InNumpy):
    """Its C API, through the thin layer of Rankwise's plugin."""

    def __init__(self) -> None:
        from collectives import Buffer
        from devices.comm import mpi_init
        from devices.comm.mpi_team import MpiTeam
        from devices.hardware import registry
        from devices.settings import Settings

        self._buffer = Buffer
        team = MpiTeam.gather(mpi_init.find_communicator(world.comm, Settings()), Settings())
        atexit.register(team.close)
        self._transport = registry.transports()["oneccl"].load()(team)
        self._transport.connect()

    def reduce_into(self, value: Any, result: Any) -> None:
        buffer = self._buffer(value.ctypes.data, result.ctypes.data, value.size, "float32")
        self._transport.allreduce([buffer], "sum", 0)


class LocalAdd(InNumpy):
    """Each rank already holds the sum of the others' values. Memory sets this limit."""

    def convert(self, array: Any) -> Any:
        return array, world.comm.allreduce(array) - array

    def reduce_into(self, value: Any, result: Any) -> None:
        np.add(value[0], value[1], out=result)


LIBRARIES: dict[str, type[Library]] = {
    "rankwise": Rankwise,
    "compat": HorovodLayer,
    "horovod": Horovod,
    "tensorflow": TensorFlowRing,
    "mpi4py": Mpi4py,
    "oneccl": Oneccl,
    "local": LocalAdd,
    "unconnected": Library,
}
