"""The names that BytePS scripts import, as a thin layer over the Horovod layer's adapters."""

from . import _installation

_installation.check()

__version__ = "0.2.5"
"""The release of BytePS whose interface this is."""

__all__ = ["__version__"]
