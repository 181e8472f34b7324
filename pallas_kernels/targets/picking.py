"""Reading any rows by any columns of a block or a tile of integers."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from .base import Program, Ref, iota
from .blocked import TpuProgram
from .gpu import Access, GpuProgram
from .mosaic import MosaicProgram
from .mosaic_memory import element_of, laid_out, pointer_to, vector_of


def pick(p: Program, ref: Ref, rows: Array, columns: Array, *, transposed: bool = False) -> Array:
    """`ref[rows, columns]` as int32, for two tiles of indices. An index outside `ref` gives anything.

    `rows` may vary only down the tile and `columns` only across it, or the other way round if `transposed`.
    """
    if isinstance(p, GpuProgram):
        # Clamped, so that no load needs a mask. Mosaic GPU cannot compile an index tile that folds to a constant.
        offsets, index = iter((rows, columns)), []
        for axis, size in zip(ref.axes, ref.ref.shape, strict=True):
            offset = 0 if axis.size is None else next(offsets)
            index.append(axis.start if axis.size in (None, 1) else jnp.clip(axis.start + offset, 0, size - 1))
        if all(jnp.ndim(entry) == 0 for entry in index):
            return jnp.full(rows.shape, ref.ref[tuple(index)].astype(jnp.int32))
        access = Access(ref.ref, (rows.shape[0], rows.shape[1]), tuple(index), None, run=1, ways=1)
        return p.gather(access)[0].astype(jnp.int32)
    block = p.load(ref).astype(jnp.int32)
    if not isinstance(p, TpuProgram):
        return block.at[rows, columns].get(mode="clip")

    # A TPU gathers only within a register. Its matrix unit can pick bytes, which bfloat16 holds exactly.
    down, across = (columns, rows) if transposed else (rows, columns)
    block = block.T if transposed else block
    height, width = block.shape
    left = (down[:, :1] == iota((len(down), height), 1)).astype(jnp.bfloat16)
    right = (across[:1] == iota((width, across.shape[1]), 0)).astype(jnp.bfloat16)
    picked = jnp.zeros_like(rows)
    for shift in range(0, 8 * ref.dtype.itemsize, 8):
        plane = (block >> shift & 0xFF).astype(jnp.float32).astype(jnp.bfloat16)
        picked |= p.dot(p.dot(left, plane).astype(jnp.bfloat16), right).astype(jnp.int32) << shift
    return picked


def pick_staged(p: MosaicProgram, row: Array, columns: Array) -> Array:
    """`row[0, columns]` for an int32 tile of one row, by way of shared memory. An index outside it gives anything."""
    result = plgpu.ShapeDtypeStruct(columns.shape, jnp.int32, layout=p.layout)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), *[p.layout] * 3), return_type=result)
    def look_up(_: Any, scratch: ir.Value, own: Any, places: Any, wanted: Any) -> mgpu.FragmentedArray:
        word, length = scratch.type.element_type, own.layout.vector_length
        for register, run in np.ndenumerate(own.registers):
            llvm.store(run, pointer_to(scratch, element_of(places, register, 0)), alignment=min(4 * length, 16))
        mgpu.warpgroup_barrier()
        registers, last = np.empty_like(wanted.registers), mgpu.c(row.size - 1, word)
        for register in np.ndindex(registers.shape):
            clamped = (arith.minui(element_of(wanted, register, lane), last) for lane in range(length))
            registers[register] = vector_of([llvm.load(word, pointer_to(scratch, index)) for index in clamped])
        mgpu.warpgroup_barrier()
        return mgpu.FragmentedArray(_registers=registers, _layout=wanted.layout, _is_signed=True)

    tiles = laid_out([row, iota(row.shape, 1), columns], p.layout)
    return pl.run_scoped(lambda scratch: look_up(scratch, *tiles), plgpu.SMEM((row.size,), jnp.int32))
