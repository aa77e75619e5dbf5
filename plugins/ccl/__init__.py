"""NCCL, HCCL and oneCCL have nearly the same C API. This is that shape, written once."""

from .transport import CclTransport, Dialect

__all__ = ["CclTransport", "Dialect"]
