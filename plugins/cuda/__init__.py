"""NVIDIA GPUs, with NCCL."""

from .backend import CudaBackend

__all__ = ["CudaBackend"]
