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
from jaxlib.mlir.dialects import llvm

from .base import Program, Target
from .mosaic import MosaicProgram
from .mosaic_memory import element_of, vector_of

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

    def quotient(self, x: Array, scale: Array, inverse: Array) -> Array:
        """`x / scale` wherever that is below 1024, given `1 / scale`. An `inverse` of 0 gives 0."""
        if self.is_hopper:
            return self._ptx(_QUOTIENT, [x, scale, inverse])
        return jnp.where(inverse == 0, x * inverse, self.divided(x, scale))

    def fp8_pair(self, first: Array, second: Array) -> tuple[Array, Array]:
        """Two tiles as saturated fp8, each in the low byte of an integer. Only Hopper has this."""
        pair = self._ptx("cvt.rn.satfinite.e4m3x2.f32 $0, $2, $1;", [first, second], jnp.uint16)
        return pair, pair >> 8

    def _ptx(self, code: str, tiles: Sequence[Array], dtype: Any = jnp.float32) -> Array:
        constraints, shape = ("=f" if dtype == jnp.float32 else "=h") + ",f" * len(tiles), tiles[0].shape
        if not isinstance(self._p, MosaicProgram):
            results = [jax.ShapeDtypeStruct(shape, dtype)]
            return pltriton.elementwise_inline_asm(
                code, args=tiles, constraints=constraints, pack=1, result_shape_dtypes=results
            )[0]

        def each_element(_: Any, *tiles: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
            layout, element = tiles[0].layout, mgpu.utils.dtype_to_ir_type(dtype)
            registers = np.empty_like(tiles[0].registers)
            for place in np.ndindex(registers.shape):
                lanes = ([element_of(tile, place, lane) for tile in tiles] for lane in range(layout.vector_length))
                registers[place] = vector_of([llvm.inline_asm(element, lane, code, constraints) for lane in lanes])
            return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=mgpu.utils.is_signed(dtype))

        result = plgpu.ShapeDtypeStruct(shape, dtype, layout=self._p.layout)
        return plgpu.inline_mgpu(arg_types=(self._p.layout,) * len(tiles), return_type=result)(each_element)(*tiles)


def _literal(number: float) -> str:
    return f"0f{int(np.float32(number).view(np.uint32)):08X}"
