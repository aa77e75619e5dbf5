"""`horovodrun`."""

from ..common.refusals import run

__all__ = ["run"]
