"""The transport that every job has: shared memory within a node, and MPI between nodes."""

import mmap
import sys
from importlib import import_module

import wrapt

from devices import ConfigurationError
from devices.internal import MpiTeam, abort_at_exit, library_name, logger
from devices.tensorflow_devices import import_tensorflow

from . import saving, timeline
from .runtime import core, heartbeat
from .runtime.window import FOLDER, address_of, private_window, share_window
from .transport import NativeTransport, Transport


class MpiTransport(NativeTransport):
    name = "mpi"
    team: MpiTeam

    def __init__(self, team: MpiTeam) -> None:
        super().__init__(team)
        self.shares_memory = False
        self._window: mmap.mmap | None = None
        self.channel: core.Channel | None = None

    def connect(self) -> None:
        shared = self._try_shared_memory()
        self.shares_memory, self._window = shared is not None, shared or private_window()
        nodes = [member.node if shared else member.rank for member in self.team.members]
        self.channel = core.Channel(self.team, nodes, address_of(self._window))
        self.table = self.channel.host_table
        if self.team.is_whole_job:
            heartbeat.start(self.team)
            saving.patch_checkpoints()
            if self.team.size > 1:
                wrapt.register_post_import_hook(_follow_functions, "tensorflow")
            timeline.record(self.team, self.team.settings.timeline)

    def supports(self, operation: str, dtype: str, op: str | None) -> bool:
        return True

    def describe(self) -> str:
        if self.team.size == 1:
            return "nothing to exchange"
        return self._describe(self.shares_memory and len(self.team.nodes()) == 1)

    def describe_within_nodes(self) -> str:
        return self._describe(self.shares_memory)

    def _describe(self, is_shared_memory: bool) -> str:
        way = "shared memory" if is_shared_memory else library_name()
        return f"mpi ({way}, {core.instruction_set()} kernels)"

    def test_vendor(self, vendor: Transport, is_within_nodes: bool) -> None:
        """Raises a `ConfigurationError` on all ranks unless `vendor` gives known answers."""
        self.team.together(lambda: bool(import_tensorflow()))
        from . import self_test

        self_test.run(self.team, vendor, is_within_nodes)

    def close(self) -> None:
        channel, self.channel = self.channel, None
        if channel is not None and channel.close() and self.team.is_watched:
            # Some rank is out of step or gone, and MPI_Finalize would wait for it for ever.
            abort_at_exit()
        if channel is not None and self.team.is_whole_job:
            timeline.finish()
            core.members_by_channel.clear()
        if self._window is not None:
            self._window.close()
            self._window = None

    def _try_shared_memory(self) -> mmap.mmap | None:
        try:
            return share_window(self.team)
        except ConfigurationError as error:
            if self.team.rank == 0:
                logger.warning(
                    "Shared memory is not available, so collectives use plain MPI, which is "
                    "slower. %s\nThe ranks of a node need one %s between them, with %d MiB free "
                    "(in Docker: --shm-size, and --ipc=host between containers).",
                    error,
                    FOLDER,
                    core.window_bytes(len(self.team.on_own_node())) // 2**20 + 1,
                )
            return None


def _follow_functions(tensorflow: object) -> None:
    """A tf.function may fail before the script's first collective has imported the operations."""
    if f"{__package__}.graph" not in sys.modules:  # Otherwise that import is under way, or over.
        import_module(".graph.callers", __package__)
