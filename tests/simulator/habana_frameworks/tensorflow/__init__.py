"""Stands in for Habana's bridge, with the simulated device in place of a card."""

from . import sysconfig
from .library_loader import load_habana_module

__all__ = ["load_habana_module", "sysconfig"]
