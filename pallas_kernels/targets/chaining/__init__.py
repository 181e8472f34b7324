"""Launches that overlap inside XLA's CUDA graphs. `docs/architecture.md` has the reasons and the limits.

XLA wraps each Mosaic GPU kernel in a child graph, and no programmatic dependency crosses one. So the same custom calls
go to a handler of our own, which adds the kernel itself to XLA's graph.
"""

import functools
import logging
import os
from collections.abc import Iterable
from typing import Any

from jaxlib.mlir import ir
from jaxlib.version import __version__ as jaxlib_version

from ....interop.mosaic_compiler import CHAINED_CALL, PLAIN_CALL
from . import handler

logger = logging.getLogger(__name__)

SWITCH = "GEMEL_CHAIN_LAUNCHES"
# XLA's interface for recording is still changing, and the handler reads one private field of XLA's and one of Mosaic's.
_JAXLIB = "0.11.2"


@functools.cache
def start() -> bool:
    """Whether launches on Hopper are chained. If so, XLA can now load a program that has them."""
    if (setting := os.environ.get(SWITCH) or "1") not in ("0", "1"):
        raise ValueError(f"{SWITCH} must be 0 or 1, got {setting!r}")
    if setting == "0":
        return False
    try:
        if jaxlib_version != _JAXLIB:
            raise OSError(f"that needs jaxlib {_JAXLIB}, not {jaxlib_version}")
        handler.register(CHAINED_CALL)
    except OSError as error:
        logger.warning("Kernels will not overlap their launches: %s. %s=0 accepts this quietly", error, SWITCH)
        return False
    return True


def chain(ops: Iterable[Any], symbols: ir.SymbolTable) -> None:
    """Give the handler the kernels among `ops` and in all that they call. Each must wait for the one before it."""
    for op in (each.operation for each in ops):
        if op.name == "stablehlo.custom_call" and op.attributes["call_target_name"].value == PLAIN_CALL:
            op.attributes["call_target_name"] = ir.StringAttr.get(CHAINED_CALL)
        holder = symbols[op.attributes["callee"].value] if op.name == "func.call" else op
        for block in (block for region in holder.regions for block in region):
            chain(block, symbols)
