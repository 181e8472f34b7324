"""Float32 steps whose every bit is specified, for results that must be the same on a CPU and a GPU.

Both GPU targets approximate a division. XLA turns one into a product, reorders products, and drops roundings.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import triton as pltriton
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

from ...interop.thread_code import INVERSE
from .base import Program, Target
from .mosaic import MosaicProgram
from .mosaic_memory import element_of, lane_of, vector_of

# A product, corrected by its exact remainder. The bound keeps an overflow from becoming NaN.
_QUOTIENT = """{
    .reg .f32 estimate, remainder, negated;
    mul.rn.f32 estimate, $1, $3;
    min.xorsign.abs.f32 estimate, estimate, 1024.0;
    neg.f32 negated, $1;
    fma.rn.f32 remainder, estimate, $2, negated;
    neg.f32 negated, $3;
    fma.rn.f32 $0, remainder, negated, estimate;
}"""
# The steps of `div.rn`, without its branch to the path for results that are subnormal or infinite.
_FRACTION = """{{
    .reg .f32 estimate, remainder;
    mul.rn.f32 estimate, $1, {inverse};
    fma.rn.f32 remainder, estimate, {negated}, $1;
    fma.rn.f32 $0, remainder, {inverse}, estimate;
}}"""
_FP8_WORD = """{
    .reg .b16 low, high;
    cvt.rn.satfinite.e4m3x2.f32 low, $2, $1;
    cvt.rn.satfinite.e4m3x2.f32 high, $4, $3;
    mov.b32 $0, {low, high};
}"""


class Exact:
    """The steps for one program. A TPU gets plain operations, and rounds them as it does."""

    def __init__(self, target: Target, p: Program) -> None:
        self._p = p
        self._on_cpu = getattr(target, "interpret", False) is not False
        self._has_ptx = target.is_gpu and not self._on_cpu
        self.is_hopper = isinstance(p, MosaicProgram)

    def held(self, tile: Array) -> Array:
        """`tile`, computed as written whatever is done with it next."""
        return lax.optimization_barrier(tile) if self._on_cpu else tile

    def rounded(self, tile: Array, dtype: Any) -> Array:
        """The nearest values in `dtype`, as float32."""
        if self.is_hopper and dtype == jnp.bfloat16:
            # The upper of a pair is already a float32. Converting one alone would run at a quarter of the rate.
            return self._ptx("cvt.rn.bf16x2.f32 $0, $1, 0f00000000;", [tile])
        return self.held(tile.astype(dtype)).astype(jnp.float32)

    def divided(self, dividend: Array | float, divisor: Array | float) -> Array:
        """The quotient of two tiles of one shape, or of a tile and a number."""
        if self._has_ptx:
            tiles = [each for each in (dividend, divisor) if not isinstance(each, float)]
            names = iter(("$1", "$2"))
            a, b = (_literal(each) if isinstance(each, float) else next(names) for each in (dividend, divisor))
            return self._ptx(f"div.rn.f32 $0, {a}, {b};", tiles)
        first, second = jnp.broadcast_arrays(jnp.float32(dividend), jnp.float32(divisor))
        return self.held(self.held(first) / self.held(second))

    def fraction(self, x: Array, divisor: float) -> Array:
        """`x / divisor` for a finite `x` and a `divisor` of at least 1. Below 2**-120, it may be a unit off."""
        if self.is_hopper:
            inverse = float(1 / np.float32(divisor))
            return self._ptx(_FRACTION.format(inverse=_literal(inverse), negated=_literal(-divisor)), [x])
        return self.divided(x, divisor)

    def inverse(self, scale: Array) -> Array:
        """`1 / scale` for a normal number, without the branch of a division, past which Hopper would delay loads."""
        return self._ptx(INVERSE, [scale]) if self.is_hopper else self.divided(1.0, scale)

    def quotient(self, x: Array, scale: Array, inverse: Array) -> Array:
        """`x / scale` wherever that is below 1024, given `1 / scale`. An `inverse` of 0 gives 0."""
        if self.is_hopper:
            return self._ptx(_QUOTIENT, [x, scale, inverse])
        return jnp.where(inverse == 0, x * inverse, self.divided(x, scale))

    def fp8_bytes(self, tiles: Sequence[Array]) -> list[Array]:
        """Tiles as saturated fp8. Four at a time make the word that a store of adjacent columns needs. Hopper only."""
        fours = ([*tiles[i : i + 4], *[tiles[i]] * 3][:4] for i in range(0, len(tiles), 4))
        return [tile for four in fours for tile in self._on_hopper(_FP8_WORD, four, jnp.uint8)][: len(tiles)]

    def _ptx(self, code: str, tiles: Sequence[Array]) -> Array:
        if self.is_hopper:
            return self._on_hopper(code, tiles, jnp.float32)[0]
        constraints, results = "=f" + ",f" * len(tiles), [jax.ShapeDtypeStruct(tiles[0].shape, jnp.float32)]
        return pltriton.elementwise_inline_asm(
            code, args=tiles, constraints=constraints, pack=1, result_shape_dtypes=results
        )[0]

    def _on_hopper(self, code: str, tiles: Sequence[Array], dtype: Any) -> list[Array]:
        """Run PTX that makes one word from an element of each tile, and cut the words into tiles of `dtype`."""
        assert isinstance(self._p, MosaicProgram)
        layout, parts = self._p.layout, 4 // jnp.dtype(dtype).itemsize
        result = plgpu.ShapeDtypeStruct(tiles[0].shape, dtype, layout=layout)

        def each_element(_: Any, *tiles: mgpu.FragmentedArray) -> list[mgpu.FragmentedArray]:
            def word(place: tuple[int, ...], lane: int) -> Any:
                elements = [element_of(tile, place, lane) for tile in tiles]
                bits = llvm.inline_asm(ir.IntegerType.get_signless(32), elements, code, "=r" + ",f" * len(tiles))
                return vector.bitcast(
                    ir.VectorType.get((parts,), mgpu.utils.dtype_to_ir_type(dtype)), vector_of([bits])
                )

            fragments, signed = layout.to_mgpu(), mgpu.utils.is_signed(dtype)
            registers = np.empty((parts, *tiles[0].registers.shape), dtype=object)
            for place in np.ndindex(registers.shape[1:]):
                words = [word(place, lane) for lane in range(fragments.vector_length)]
                for part in range(parts):
                    registers[part][place] = vector_of([lane_of(each, part) for each in words])
            return [mgpu.FragmentedArray(_registers=part, _layout=fragments, _is_signed=signed) for part in registers]

        return plgpu.inline_mgpu(arg_types=(layout,) * len(tiles), return_type=[result] * parts)(each_element)(*tiles)


def _literal(number: float) -> str:
    return f"0f{int(np.float32(number).view(np.uint32)):08X}"
