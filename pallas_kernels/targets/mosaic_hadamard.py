"""Steps of the Hadamard transform on Hopper, for tiles of one row that give each thread 8 adjacent elements.

The tensor cores expect a thread's four pairs in other places. But the matrix is the same under any reordering of its
indices' bits, so the pairs are multiplied where they lie, and each result lands where its operand was.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, math, vector

from .base import iota
from .mosaic import WARPGROUP_AXIS, MosaicProgram
from .mosaic_memory import element_of, lane_of, pointer_to, vector_of

RUN, QUAD, WARP, WARPGROUP = 8, 4, 32, 128
# For each 16-bit type, PTX's name for it and the bits of a pair of ones.
_HALVES = {"bfloat16": ("bf16", 0x3F803F80), "float16": ("f16", 0x3C003C00)}

type Values = Sequence[ir.Value]


class RunProgram(MosaicProgram):
    """`thread` has each element's thread among those of all the `warpgroups`."""

    def __init__(self, warpgroups: int) -> None:
        self.shape, self.warpgroups = (1, RUN * WARPGROUP), warpgroups
        super().__init__((), self.shape, RUN)
        self.thread = (iota(self.shape, 1) >> 3) + (WARPGROUP * lax.axis_index(WARPGROUP_AXIS) if warpgroups > 1 else 0)

    def transform(self, tile: Array, lanes: int, terms: int) -> Array:
        """Transform the 16-bit runs of each quad or warp of `lanes` into float32. Sums travel as bfloat16 `terms`."""
        dtype = tile.dtype.name

        @plgpu.inline_mgpu(arg_types=(self.layout,), return_type=self._float_tile)
        def multiply(_: Any, own: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
            packed = vector.bitcast(ir.VectorType.get((4,), _word(0).type), own.registers.item())
            pairs = [lane_of(packed, i) for i in range(4)]
            return self._tile(_in_quad(pairs, dtype) if lanes == QUAD else _in_warp(pairs, dtype, terms))

        return multiply(tile)

    def swap_with_warps(self, tiles: Sequence[Array], warps: int) -> list[Array]:
        """Within aligned runs of `warps` tiles and of as many warps, warp `w`'s tile `t` becomes warp `t`'s tile `w`."""
        threads, layouts = self.warpgroups * WARPGROUP, [self.layout] * len(tiles)
        # Counted in halves of a run. A tile's first halves lie together, so that no access has a bank conflict.
        warp = self.thread >> 5 & warps - 1
        first_read = self.thread + warp * (2 * threads - WARP)

        @plgpu.inline_mgpu(
            arg_types=(plgpu.RefType(), self.layout, self.layout, layouts), return_type=[self._float_tile] * len(tiles)
        )
        def swap(_: Any, scratch: ir.Value, thread: Any, first_read: Any, tiles: list[Any]) -> list[Any]:
            def pointer(first: Any, shift: int) -> ir.Value:
                start = element_of(first, (0,) * first.registers.ndim, 0)
                return pointer_to(scratch, arith.muli(arith.addi(start, _word(shift)), _word(4)))

            def read(tile: int, half: int) -> Values:
                shift = (2 * (tile & -warps) + half) * threads + tile % warps * WARP
                loaded = llvm.load(ir.VectorType.get((4,), ir.F32Type.get()), pointer(first_read, shift), alignment=16)
                return [lane_of(loaded, i) for i in range(4)]

            for tile, half in np.ndindex(len(tiles), 2):
                values = [lane_of(tiles[tile].registers.item(), 4 * half + i) for i in range(4)]
                llvm.store(vector_of(values), pointer(thread, (2 * tile + half) * threads), alignment=16)
            llvm.inline_asm(ir.Type.parse("!llvm.void"), [], "bar.sync 0;", "~{memory}", has_side_effects=True)
            return [self._tile([*read(tile, 0), *read(tile, 1)]) for tile in range(len(tiles))]

        return pl.run_scoped(
            lambda scratch: swap(scratch, self.thread, first_read, list(tiles)),
            plgpu.SMEM((len(tiles) * threads * RUN,), jnp.float32),
            collective_axes=WARPGROUP_AXIS if self.warpgroups > 1 else (),
        )

    @property
    def _float_tile(self) -> Any:
        return plgpu.ShapeDtypeStruct(self.shape, jnp.float32, layout=self.layout)

    def _tile(self, values: Values) -> mgpu.FragmentedArray:
        fragments = self.layout.to_mgpu()
        registers = np.full(fragments.registers_shape(self.shape), vector_of(list(values)), object)
        return mgpu.FragmentedArray(_registers=registers, _layout=fragments, _is_signed=None)


def _in_quad(pairs: Values, dtype: str) -> Values:
    """The runs are the left operand, whose rows never mix. The two halves of a run are two rows."""
    plus, minus = _signs(dtype)
    even, odd = (_multiply_add([*pairs[::2], *pairs[1::2]], [plus, sign], None, dtype) for sign in (plus, minus))
    low, high = [*even[:2], *odd[:2]], [*even[2:], *odd[2:]]
    return [*map(arith.addf, low, high), *map(arith.subf, low, high)]


def _in_warp(pairs: Values, dtype: str, terms: int) -> Values:
    """The runs are a right operand of 16 by 16. A product comes out transposed, ready to be the next one's."""

    def times_signs(right: Values, sums: Values | None, dtype: str) -> Values:
        plus, minus = _signs(dtype)
        return _multiply_add([plus, plus, plus, minus], right, sums, dtype)

    halves = times_signs(pairs[:2], None, dtype), times_signs(pairs[2:], None, dtype)
    results = []
    for first in (0, 2):
        sums = None
        for term in zip(*(_split(*half[first : first + 2], terms) for half in halves), strict=True):
            sums = times_signs(term, sums, "bfloat16")
        assert sums
        results.append(sums)
    even, odd = results
    return [*even[:2], *odd[:2], *even[2:], *odd[2:]]


def _split(low: ir.Value, high: ir.Value, terms: int) -> Values:
    """Pairs of bfloat16 that sum to two float32."""
    pairs = []
    for _ in range(terms):
        pairs.append(pair := llvm.inline_asm(_word(0).type, [high, low], "cvt.rn.bf16x2.f32 $0, $1, $2;", "=r,f,f"))
        low = arith.subf(low, arith.bitcast(low.type, arith.shli(pair, _word(16))))
        high = arith.subf(high, arith.bitcast(high.type, arith.andi(pair, _word(-65536))))
    return pairs


def _signs(dtype: str) -> tuple[ir.Value, ir.Value]:
    """A thread's pair of the 8 by 8 matrix, and its negative. Its row is its quad, and its columns go by its lane."""
    thread = mgpu.thread_idx()
    shared = arith.andi(arith.andi(arith.shrui(thread, _word(3)), thread), _word(3))
    both = arith.muli(arith.andi(math.ctpop(shared), _word(1)), _word(-0x7FFF8000))
    second = arith.shli(arith.shrui(thread, _word(2)), _word(31))
    pair = arith.xori(arith.xori(both, second), _word(_HALVES[dtype][1]))
    return pair, arith.xori(pair, _word(-0x7FFF8000))


def _multiply_add(left: Values, right: Values, sums: Values | None, dtype: str) -> Values:
    """16 by 16 times 16 by 8."""
    kind, f32 = _HALVES[dtype][0], ir.F32Type.get()
    operands = "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    ptx = f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {operands}"
    return list(mgpu.utils.inline_ptx(ptx, *left, *right, *(sums or [mgpu.c(0, f32)] * 4), result_types=[f32] * 4))


def _word(value: int) -> ir.Value:
    return mgpu.c(value, ir.IntegerType.get_signless(32))
