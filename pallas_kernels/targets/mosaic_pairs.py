"""Work on pairs of 16-bit floats in one register, which halves the instructions that 4-bit weights cost."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from ...interop.plans.decoding import PairBits
from .base import iota
from .mosaic import MosaicProgram
from .mosaic_memory import lane_of, vector_of

_RUN = 8


def spread_nibbles(p: MosaicProgram, codes: Array, bits: PairBits, dtype: Any) -> Array:
    """Give each 4-bit code 16 bits, as `bits` says. `codes` has each byte twice, in runs of 8 or more a thread."""

    moves = [(shift, mask) for shift, mask in ((bits.shift, bits.mask), (12, bits.signs)) if mask]

    @plgpu.inline_mgpu(arg_types=(p.layout,), return_type=plgpu.ShapeDtypeStruct(codes.shape, dtype, layout=p.layout))
    def spread(_: Any, tile: Any) -> mgpu.FragmentedArray:
        length, i32 = tile.layout.vector_length, ir.IntegerType.get_signless(32)
        assert length % _RUN == 0

        def pairs_of(register: ir.Value) -> ir.Value:
            pairs = []
            for first in range(0, length, _RUN):
                word = mgpu.utils.bitcast(vector_of([lane_of(register, first + 2 * byte) for byte in range(4)]), i32)
                odd = arith.shrui(word, mgpu.c(4, i32))
                for byte in range(4):
                    # One byte's codes, each at the bottom of a half, under bits that the masks clear.
                    both, pair = mgpu.utils.prmt(word, odd, mgpu.c((4 + byte) << 8 | byte, i32)), mgpu.c(bits.base, i32)
                    for shift, mask in moves:
                        moved = arith.shli(both, mgpu.c(shift, i32))
                        pair = mgpu.utils.inline_ptx(
                            "lop3.b32 $0, $1, $2, $3, 0x6a;", moved, mgpu.c(mask, i32), pair, result_types=i32
                        )  # (moved & mask) ^ pair
                    pairs.append(pair)
            return vector.bitcast(ir.VectorType.get((length,), mgpu.utils.dtype_to_ir_type(dtype)), vector_of(pairs))

        registers = np.frompyfunc(pairs_of, 1, 1)(tile.registers)
        return mgpu.FragmentedArray(_registers=registers, _layout=tile.layout, _is_signed=None)

    return spread(codes)


def multiply(p: MosaicProgram, a: Array, b: Array) -> Array:
    """A float32 tile that stands for `a * b` in sums, until `wanted_terms`. All rows of `b` are the same.

    A warp has an even number of whole rows, 8 columns a thread. The tensor cores multiply every 32 columns of two rows
    of `a` by every 32 of `b`, and only the diagonal is wanted. That is still far fewer instructions than multiplying.
    """
    assert a.shape[1] == 32 * _RUN
    kind = "bf16" if a.dtype == jnp.bfloat16 else "f16"
    instruction = f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32"
    result = plgpu.ShapeDtypeStruct(a.shape, jnp.float32, layout=p.layout)

    @plgpu.inline_mgpu(arg_types=(p.layout, p.layout), return_type=result)
    def products(_: Any, a: mgpu.FragmentedArray, b: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        f32, registers, inputs = ir.F32Type.get(), [], _words(b.registers.flat[0])
        for rows in a.registers.reshape(-1, 2):
            sums, (upper, lower) = [mgpu.c(0, f32)] * 4, map(_words, rows)
            for i in range(0, len(inputs), 2):
                summed = llvm.inline_asm(
                    llvm.StructType.get_literal([f32] * 4),
                    [upper[i], lower[i], upper[i + 1], lower[i + 1], inputs[i], inputs[i + 1], *sums],
                    instruction + " {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};",
                    "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f",
                    has_side_effects=False,
                )
                sums = [llvm.extractvalue(f32, summed, [lane]) for lane in range(4)]
            # Adding -0 changes nothing, so the compiler drops it.
            registers += [vector_of([*two, *[mgpu.c(-0.0, f32)] * (_RUN - 2)]) for two in (sums[:2], sums[2:])]
        shaped = np.fromiter(registers, object).reshape(a.registers.shape)
        return mgpu.FragmentedArray(_registers=shaped, _layout=a.layout, _is_signed=None)

    return products(a, b)


def wanted_terms(total: Array) -> Array:
    """From a sum of `multiply`'s results, a tile whose rows add up to the rows of the true products."""
    column = iota(total.shape, 1)
    lane, element = column >> 3, column & 7
    # A thread holds columns `2 * (lane % 4)` and the next, of row `lane // 4`.
    return jnp.where(2 * (lane & 3) + element == lane >> 2, total, 0)


def _words(register: ir.Value) -> list[ir.Value]:
    words = vector.bitcast(ir.VectorType.get((_RUN // 2,), ir.IntegerType.get_signless(32)), register)
    return [lane_of(words, word) for word in range(_RUN // 2)]
