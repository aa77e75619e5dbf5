"""Intel Gaudi cards, with HCCL."""

from .backend import GaudiBackend

__all__ = ["GaudiBackend"]
