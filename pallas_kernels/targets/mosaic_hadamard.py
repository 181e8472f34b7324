"""Steps of the Hadamard transform on Hopper, for tiles of one row that give each thread a run."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from ...interop.plans.hadamard import RUN, WARP, chunk_code
from .base import iota
from .mosaic import WARPGROUP_AXIS, MosaicProgram
from .mosaic_memory import element_of, i32_of, lane_of, pointer_to, vector_of

WARPGROUP = 128

type Values = Sequence[ir.Value]


class RunProgram(MosaicProgram):
    """`thread` has each element's thread among those of all the `warpgroups`."""

    def __init__(self, warpgroups: int) -> None:
        self.shape, self.warpgroups = (1, RUN * WARPGROUP), warpgroups
        super().__init__((), self.shape, RUN)
        self.thread = (iota(self.shape, 1) >> 3) + (WARPGROUP * lax.axis_index(WARPGROUP_AXIS) if warpgroups > 1 else 0)

    def transform(self, tile: Array, lanes: int, terms: int) -> Array:
        """Transform the 16-bit runs of each quad or warp of `lanes` into float32. Sums travel as bfloat16 `terms`."""
        code = chunk_code(tile.dtype.name, lanes, terms)

        @plgpu.inline_mgpu(arg_types=(self.layout,), return_type=self._float_tile)
        def multiply(_: Any, own: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
            packed = vector.bitcast(ir.VectorType.get((4,), i32_of(0).type), own.registers.item())
            pairs = [lane_of(packed, i) for i in range(4)]
            f32 = ir.F32Type.get()
            results = llvm.StructType.get_literal([f32] * RUN)
            sums = llvm.inline_asm(results, pairs, code, "=f," * RUN + "r,r,r,r", has_side_effects=True)
            return self._tile([llvm.extractvalue(f32, sums, [i]) for i in range(RUN)])

        return multiply(tile)

    def swap_with_warps(self, tiles: Sequence[Array], warps: int) -> list[Array]:
        """In aligned sets of `warps` tiles and of as many warps, warp `w`'s tile `t` becomes warp `t`'s tile `w`."""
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
                return pointer_to(scratch, arith.muli(arith.addi(start, i32_of(shift)), i32_of(4)))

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
