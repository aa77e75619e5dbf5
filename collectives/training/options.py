"""How gradients are exchanged."""

from dataclasses import dataclass

import numpy as np

from ..arguments import check_choice, checked_compression
from ..groups import Group, link_of


@dataclass(frozen=True)
class Options:
    op: str = "mean"
    compression: str | None = None
    sparse_as_dense: bool = False
    group: Group | None = None
    accumulate: int = 1

    def __post_init__(self) -> None:
        check_choice("op", self.op, ("mean", "sum"))
        checked_compression(self.compression)
        link_of(self.group)
        if not isinstance(self.accumulate, int | np.integer) or self.accumulate < 1:
            raise ValueError(
                f"accumulate={self.accumulate!r} is not valid. Pass the number of steps per "
                "update, 1 or more."
            )

    @property
    def ranks(self) -> int:
        return link_of(self.group).size
