"""What Python tells the core about a call. `native/base/call.h` reads it."""

import struct
from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b
from typing import NamedTuple

import numpy as np

from ..runtime.groups import Group, ProcessGroup, group_of_channel
from ..transport import DTYPE_NAMES, DTYPES, METHODS, REDUCE_OPS

OPERATIONS = (*METHODS, "barrier", "join", "post", "collect")
ADASUM = "adasum"
ALLREDUCE_OPS = (*REDUCE_OPS, ADASUM)
NEVER = 2**64 - 1

# To the core, the allreduce that opens an Adasum is a sum. This root, which it ignores, marks it.
_OPENS_ADASUM = -1

_HEADER = struct.Struct("=Q8sdddQ10i")
HEADER_BYTES = _HEADER.size

Fields = tuple[tuple[str, object], ...]


class _Header(NamedTuple):
    channel: int
    signature: bytes
    prescale: float
    postscale: float
    timeout_seconds: float
    hierarchy_from: int
    operation: int
    op: int
    compression: int
    root: int
    transport: int
    brings_identity: int
    title_bytes: int
    fields_bytes: int
    labels_bytes: int
    source_bytes: int

    @property
    def op_name(self) -> str:
        return ADASUM if self.root == _OPENS_ADASUM else REDUCE_OPS[self.op]


class Signature(NamedTuple):
    """A call as the script made it, which all ranks must agree on. The core adds the shapes."""

    function: str
    name: str | None
    fields: Fields = ()

    @property
    def title(self) -> str:
        return self.function if self.name is None else f"{self.function} {self.name!r}"


@dataclass(frozen=True, eq=False)
class Plan:
    """One run of the op. A call whose tensors take different routes has several."""

    pg: ProcessGroup
    signature: Signature
    operation: str
    labels: tuple[str, ...] = ()
    """What errors call each input, such as `values['loss']`."""
    uses_vendor: bool = False
    op: str = "sum"
    compression: str | None = None
    prescale: float = 1.0
    postscale: float = 1.0
    root: int = 0
    timeout: float | None = None
    hierarchy_from: int = NEVER
    """The fewest bytes for which an allreduce is hierarchical."""
    brings_identity: bool = False
    """Whether a rank that has joined brings the op's identity to the others' call."""
    source: str = ""
    """Where in the script a tf.function's call was traced."""
    total_rows: int | None = None
    """The rows of the result where they are known, which lets an uneven allgather or an alltoall
    be compiled."""
    opened_by: bytes = b""
    """For a later stage of a call, the digest of its first. A joined rank knows no more of it."""

    @property
    def is_scaled(self) -> bool:
        return (self.prescale, self.postscale) != (1, 1)

    @cached_property
    def is_on_device(self) -> bool:
        return self.uses_vendor and self.pg.vendor is not None and self.pg.vendor.on_device

    @cached_property
    def _fields(self) -> bytes:
        function, name, call_fields = self.signature
        route = "the vendor's transport" if self.uses_vendor else "mpi"
        stage = (("stage", self.operation),) if self.opened_by else ()
        fields = ("operation", function), ("name", repr(name)), *call_fields, *stage
        return _as_bytes("".join(f"{key}\t{value}\n" for key, value in (*fields, ("route", route))))

    @property
    def digest(self) -> bytes:
        """A hash of all that the ranks must agree on, except for the shapes."""
        stage = f"{self.operation} {self.op} {self.uses_vendor}".encode()
        agreed = self.opened_by + stage if self.opened_by else self._fields
        return blake2b(agreed, digest_size=8).digest()

    @cached_property
    def encoded(self) -> bytes:
        title, labels = _as_bytes(self.signature.title), _as_bytes("\n".join(self.labels))
        texts = [title, self._fields, labels, _as_bytes(self.source)]
        op, root = ("sum", _OPENS_ADASUM) if self.op == ADASUM else (self.op, self.root)
        header = _HEADER.pack(
            self.pg.channel.id,
            self.digest,
            self.prescale,
            self.postscale,
            -1 if self.timeout is None else self.timeout,
            self.hierarchy_from,
            OPERATIONS.index(self.operation),
            REDUCE_OPS.index(op),
            DTYPES.get(self.compression or "", 0),
            root,
            self.uses_vendor + self.is_on_device,
            self.brings_identity,
            *map(len, texts),
        )
        return b"".join([header, *texts])

    @property
    def array(self) -> "np.typing.NDArray[np.uint8]":
        return np.frombuffer(self.encoded, np.uint8)

    @cached_property
    def changes_nothing(self) -> bool:
        """Whether each result is its input, so that the op need not run."""
        return (
            self.pg.size == 1
            and self.operation in ("allreduce", "broadcast", "barrier")
            and self.compression is None
            and not self.is_scaled
        )


class RecordedPlan(NamedTuple):
    """What a gradient function can learn from the plan that its op was given."""

    group: Group
    title: str
    operation: str
    op: str
    compression: str | None
    prescale: float
    postscale: float
    root: int


def decode(encoded: bytes) -> RecordedPlan:
    header = _Header(*_HEADER.unpack_from(encoded))
    return RecordedPlan(
        group_of_channel(header.channel),
        encoded[HEADER_BYTES:][: header.title_bytes].decode(),
        OPERATIONS[header.operation],
        header.op_name,
        DTYPE_NAMES.get(header.compression),
        header.prescale,
        header.postscale,
        header.root,
    )


def contribution_to(encoded_header: bytes, pg: ProcessGroup, signature: Signature) -> Plan:
    """The plan with which this rank takes part in the allreduce that a peer has planned."""
    header = _Header(*_HEADER.unpack(encoded_header))
    return Plan(
        pg,
        signature,
        "allreduce",
        uses_vendor=header.transport > 0,
        op=header.op_name,
        compression=DTYPE_NAMES.get(header.compression),
        prescale=header.prescale,
        postscale=header.postscale,
        hierarchy_from=header.hierarchy_from,
        brings_identity=True,
        opened_by=header.signature,
    )


def _as_bytes(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
