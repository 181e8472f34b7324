"""Products of a few rows with fp8 codes, which each warp decodes in its registers and multiplies by itself.

A tile has 64 rows, in the tensor cores' layout. Each warp's 16 are the same 16 rows, and meet its own quarter of a
block of codes. A thread reads four adjacent codes where the tensor cores expect two pairs that lie 8 apart. So tiles
whose columns are those of the codes have them in another order, which only loads and stores need to know.
"""

from collections.abc import Sequence
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from .base import Ref, Scalar, iota
from .gpu import Access, View
from .mosaic import MosaicProgram, swizzled_type
from .mosaic_memory import lane_of, pointer_to, vector_of

WARPS, WARP_ROWS = 4, 16
_LAYOUT, _SCALAR = plgpu.Layout.WGMMA, plgpu.Layout.WG_SPLAT(())
_THREADS, _RUN_BYTES = 128, 16


class WarpProgram(MosaicProgram):
    """Every warp loads and stores the same rows, with their columns in the order of the codes."""

    def __init__(self) -> None:
        super().__init__((), None)

    def _merged_rows(self, view: View, first: Scalar, end: Scalar, tile: Sequence[int]) -> Access:
        access = super()._merged_rows(view, first - (iota(tile, 0) & -WARP_ROWS), end, tile)
        *others, column = access.indices
        return access._replace(indices=(*others, column & ~14 | (column & 6) << 1 | (column & 8) >> 2))


def times_transposed(a: Array, ring: Ref, slot: Array) -> Array:
    """Each warp's float16 rows times the transpose of its quarter of a slot, which has rows of 64 or 128 codes."""
    result = plgpu.ShapeDtypeStruct((len(a), ring.shape[1] // WARPS), jnp.float32, layout=_LAYOUT)

    @plgpu.inline_mgpu(arg_types=(_LAYOUT, swizzled_type(ring), _SCALAR), return_type=result)
    def multiply(_: Any, a: Any, near: ir.Value, slot: Any) -> mgpu.FragmentedArray:
        registers = []
        for words in _load_words(near, ring.shape, slot, transposed=False):
            sums = [mgpu.c(0, ir.F32Type.get())] * 4
            for left, word in zip(a.registers.reshape(-1, 4), words, strict=True):
                sums = _multiply_add(left, _widen(word, ring.dtype), sums)
            registers += [vector_of(sums[:2]), vector_of(sums[2:])]
        return _as_tile(registers, result.shape)

    return multiply(a, ring, slot)


def add_product(total: Array, a: Array, ring: Ref, slot: Array, used: Array) -> Array:
    """Add each warp's float16 rows times its quarter of a slot. Codes count as 0 where `a` is not `used`."""
    result = plgpu.ShapeDtypeStruct(total.shape, jnp.float32, layout=_LAYOUT)

    @plgpu.inline_mgpu(arg_types=(_LAYOUT, _LAYOUT, swizzled_type(ring), _SCALAR, _LAYOUT), return_type=result)
    def multiply(_: Any, total: Any, a: Any, near: ir.Value, slot: Any, used: Any) -> mgpu.FragmentedArray:
        selectors = [_selector(pair) for pair in used.registers.reshape(-1, 2)[:, 0]]
        zero = mgpu.c(0, selectors[0].type)
        words, registers = _load_words(near, ring.shape, slot, transposed=True), []
        for run, before in enumerate(total.registers.reshape(-1, 2, 2)):
            # The two columns go to two products, so a thread's sums lie across its registers.
            sums = [[lane_of(register, column) for register in before.T.flat] for column in range(2)]
            for step, left in enumerate(a.registers.reshape(-1, 4)):
                rows = (mgpu.utils.prmt(words[i][run], zero, selectors[i]) for i in (2 * step, 2 * step + 1))
                columns = zip(*(_widen(word, ring.dtype) for word in rows), strict=True)
                sums = [_multiply_add(left, right, own) for right, own in zip(columns, sums, strict=True)]
            registers += [vector_of([own[place] for own in sums]) for place in (0, 2, 1, 3)]
        return _as_tile(registers, result.shape)

    return multiply(total, a, ring, slot, used)


def across_warps(kind: Literal["sum", "max"], array: Array) -> Array:
    """Combine the four warps' rows of a float32 tile, or their entries of a vector. Each warp gets the result."""
    layout = _LAYOUT if array.ndim == 2 else _LAYOUT.reduce(1)
    combine = arith.addf if kind == "sum" else arith.maximumf
    result = plgpu.ShapeDtypeStruct(array.shape, jnp.float32, layout=layout)

    @plgpu.inline_mgpu(arg_types=(layout, plgpu.RefType()), return_type=result)
    def exchange(_: Any, own: Any, scratch: ir.Value) -> mgpu.FragmentedArray:
        i32, length, thread = ir.IntegerType.get_signless(32), own.layout.vector_length, mgpu.thread_idx()
        lane, registers = arith.andi(thread, mgpu.c(31, i32)), np.empty_like(own.registers)

        def pointer(index: ir.Value, shift: int) -> ir.Value:
            return pointer_to(scratch, arith.muli(arith.addi(index, mgpu.c(shift, i32)), mgpu.c(length, i32)))

        mgpu.warpgroup_barrier()
        for i, register in enumerate(own.registers.flat):
            llvm.store(register, pointer(thread, i * _THREADS), alignment=4 * length)
        mgpu.warpgroup_barrier()
        for i, register in enumerate(own.registers.flat):
            a, b, c, d = (
                llvm.load(register.type, pointer(lane, i * _THREADS + 32 * warp), alignment=4 * length)
                for warp in range(WARPS)
            )
            registers.flat[i] = combine(combine(a, b), combine(c, d))
        return mgpu.FragmentedArray(_registers=registers, _layout=own.layout, _is_signed=None)

    size = array.size if array.ndim == 2 else 2 * _THREADS
    return pl.run_scoped(lambda scratch: exchange(array, scratch), plgpu.SMEM((size,), jnp.float32))


def _load_words(ring: ir.Value, shape: Sequence[int], slot: Any, transposed: bool) -> list[list[ir.Value]]:
    """A thread's word of each 8 rows by 16 bytes of its warp's quarter."""
    i32, (_, rows, width) = ir.IntegerType.get_signless(32), shape
    thread = mgpu.FragmentedArray.splat(mgpu.thread_idx(), (), is_signed=False)
    # Each 8 threads name the rows of one of an instruction's four pieces.
    first = (thread // 32 * (rows // WARPS) + thread % 8) * width + thread // 8 % 4 * _RUN_BYTES
    first ^= first // 128 % (width // _RUN_BYTES) * _RUN_BYTES
    start = arith.muli(slot.registers.item(), mgpu.c(rows * width, i32))
    instruction = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {{$0, $1, $2, $3}}, [$4];"

    def load(row: int, column: int) -> Sequence[ir.Value]:
        pointer = pointer_to(ring, arith.addi(((first ^ column) + row * width).registers.item(), start))
        address = llvm.ptrtoint(i32, pointer)
        return mgpu.utils.inline_ptx(instruction, address, result_types=[i32] * 4, has_side_effects=True)

    return [
        [word for column in range(0, width, 4 * _RUN_BYTES) for word in load(row, column)]
        for row in range(0, rows // WARPS, 8)
    ]


def _selector(used: ir.Value) -> ir.Value:
    """Sorts the bytes of a word, two columns of two rows, by column. It picks zeros for a row that is not `used`."""
    i32 = ir.IntegerType.get_signless(32)
    first = arith.select(lane_of(used, 0), mgpu.c(0x0100, i32), mgpu.c(0x0404, i32))
    return arith.ori(first, arith.select(lane_of(used, 1), mgpu.c(0x3020, i32), mgpu.c(0x4040, i32)))


def _widen(word: ir.Value, dtype: Any) -> Sequence[ir.Value]:
    """Four codes as two pairs of float16."""
    convert = f"cvt.rn.f16x2.{'e5m2' if dtype == jnp.float8_e5m2 else 'e4m3'}x2"
    ptx = f"{{ .reg .b16 low, high; mov.b32 {{low, high}}, $2; {convert} $0, low; {convert} $1, high; }}"
    return mgpu.utils.inline_ptx(ptx, word, result_types=[word.type] * 2)


def _multiply_add(left: Sequence[ir.Value], right: Sequence[ir.Value], sums: Sequence[ir.Value]) -> list[ir.Value]:
    """16 by 16 times 16 by 8."""
    operands = "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    ptx = f"mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {operands}"
    words = (mgpu.utils.bitcast(pair, right[0].type) for pair in left)
    return list(mgpu.utils.inline_ptx(ptx, *words, *right, *sums, result_types=[sums[0].type] * 4))


def _as_tile(registers: list[ir.Value], shape: Sequence[int]) -> mgpu.FragmentedArray:
    layout = _LAYOUT.to_mgpu()
    shaped = np.fromiter(registers, object).reshape(layout.registers_shape(tuple(shape)))
    return mgpu.FragmentedArray(_registers=shaped, _layout=layout, _is_signed=None)
