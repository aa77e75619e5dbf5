"""Intel GPUs, with oneCCL."""

from .backend import XpuBackend

__all__ = ["XpuBackend"]
