"""Calling memory into L2 ahead of its use. Only Hopper does."""

from typing import Any

import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from ...interop import thread_code
from .base import Program, Ref
from .gpu import Access
from .mosaic import MosaicProgram
from .mosaic_memory import operands_of, pointer_to, runs_of

_RUN_BYTES = 16


def prefetch(p: Program, access: Access) -> None:
    """The first element of each run that is not masked."""
    if isinstance(p, MosaicProgram):
        _at_each_run(p, access, "@$0 prefetch.global.L2 [$1];")


def prefetch_row(p: Program, view: Ref, later: int) -> None:
    """The columns of a two-dimensional view, `later` rows after its first, if there is such a row and it is aligned."""
    if not isinstance(p, MosaicProgram):
        return
    (down, across), (rows, width), itemsize = view.axes, view.ref.shape, view.dtype.itemsize
    if later < rows and not any(size * itemsize % _RUN_BYTES for size in (width, across.multiple, across.size)):
        code = thread_code.prefetch_row(across.size * itemsize, 0)
        access = Access(view.ref, p.padded((1, 1)), (down.start + later, across.start), None, _RUN_BYTES, 1)
        pl.when(down.start + later < rows)(lambda: _at_each_run(p, access, code))


def _at_each_run(p: MosaicProgram, access: Access, code: str) -> None:
    """Run PTX whose operands are the mask, if there is one, and the address."""
    (where, types), fragments = operands_of(access, p.layout), p.layout.to_mgpu()

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), types))
    def ask(_: Any, ref: ir.Value, where: Any) -> None:
        for place in np.ndindex(fragments.registers_shape(access.shape)):
            for offset, valid, _ in runs_of(access, fragments, ref, where, place):
                address = llvm.addrspacecast(llvm.PointerType.get(address_space=1), pointer_to(ref, offset))
                operands, letters = ([address], "l") if valid is None else ([valid, address], "b,l")
                llvm.inline_asm(ir.Type.parse("!llvm.void"), operands, code, letters, has_side_effects=True)

    ask(access.ref, where)
