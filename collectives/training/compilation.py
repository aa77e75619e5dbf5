"""Whether a distributed step is compiled with XLA."""

from typing import Any

from devices.log import logger

from ..groups import link_of
from .options import Options


def should_compile(model: Any, options: Options) -> bool:
    if model.jit_compile and not model.run_eagerly:
        model.jit_compile = False
        if link_of(options.group).rank == 0:
            logger.warning("jit_compile is turned off, because collectives cannot run under XLA.")
    return False
