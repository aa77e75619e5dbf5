"""Adaptive summation: `tree` has the mathematics, and `exchange` the collectives around it."""

from .exchange import allreduce, contribute_zeros

__all__ = ["allreduce", "contribute_zeros"]
