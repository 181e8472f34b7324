"""Pallas-Triton, for the NVIDIA GPUs that Mosaic GPU's Hopper instructions do not reach."""

import contextvars
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from .base import LIST, Launch, Ref, Scalar, Target, iota, next_power_of_2
from .gpu import Access, GpuProgram

_PAIRS_AT_ONCE = 8192
_IS_TRACING = contextvars.ContextVar("is_tracing_for_triton", default=False)


def bounded(x: Array, low: float | None = None, high: float | None = None) -> Array:
    """Clip a tile and keep its NaNs, on any target. Pallas-Triton's maximum and minimum drop them."""
    clipped = x if low is None else jnp.maximum(x, low)
    clipped = clipped if high is None else jnp.minimum(clipped, high)
    return jnp.where(x == x, clipped, x) if _IS_TRACING.get() else clipped


class TritonProgram(GpuProgram):
    """Tiles are padded to powers of two."""

    def __init__(self, ids: Sequence[Scalar], interpreted: bool) -> None:
        self.ids = ids
        self._interpreted = interpreted

    def padded(self, shape: Sequence[int]) -> tuple[int, int]:
        return next_power_of_2(shape[0]), next_power_of_2(shape[1])

    def gather(self, access: Access) -> Sequence[Array]:
        other = None if access.mask is None else 0
        return [pltriton.load(self._way(access, way), mask=access.mask, other=other) for way in range(access.ways)]

    def scatter(self, access: Access, tiles: Sequence[Array]) -> None:
        for way, tile in enumerate(tiles):
            pltriton.store(self._way(access, way), jnp.broadcast_to(tile, access.shape), mask=access.mask)

    def synchronize(self) -> None:
        if not self._interpreted:
            pltriton.debug_barrier()

    def prefix_sum(self, values: Array) -> Array:
        return jnp.cumsum(values, 1)

    def _sum_pairs(self, term: Callable[[Array, Array, Array], Array], summed: Array, kept: Array) -> Array:
        # All pairs would not fit in registers.
        rows = min(max(_PAIRS_AT_ONCE // kept.size, 1), summed.size)
        pieces, kept = summed.reshape(-1, rows), jnp.broadcast_to(kept, (rows, kept.size))

        def add(piece: Array, total: Array) -> Array:
            column = jnp.sum(jnp.where(iota(pieces.shape, 0) == piece, pieces, 0), 0)[:, None]
            # LLVM's strength reduction takes up to a minute if it sees that each register's index steps with the loop.
            index = self._opaque(piece * rows) + iota(kept.shape, 0)
            return total + term(column, index, kept).astype(jnp.int32)

        return jnp.sum(lax.fori_loop(0, len(pieces), add, jnp.zeros_like(kept)), 0, keepdims=True)

    def _opaque(self, value: Array) -> Array:
        """An int32 scalar as a tile of one element, whose origin LLVM cannot see."""
        tile = jnp.full((1, 1), value, jnp.int32)
        if self._interpreted:
            return tile
        results = [jax.ShapeDtypeStruct(tile.shape, tile.dtype)]
        return pltriton.elementwise_inline_asm(
            "mov.b32 $0, $1;", args=[tile], constraints="=r,r", pack=1, result_shape_dtypes=results
        )[0]

    def _way(self, access: Access, way: int) -> Ref:
        *rows, column = access.indices
        column = jnp.broadcast_to(column + way, access.shape)
        if self._interpreted and access.mask is not None:
            # The interpreter writes masked elements back, which would race with the real ones. It drops these.
            column = jnp.where(access.mask, column, access.ref.shape[-1])
        return access.ref.at[*(jnp.broadcast_to(row, access.shape) for row in rows), column]


@dataclasses.dataclass(frozen=True)
class Triton(Target):
    """With `interpret`, a CPU runs the GPU targets' indexing and masking."""

    interpret: bool = False

    is_gpu = True

    def _run(self, launch: Launch) -> Sequence[Any]:
        for array in (*launch.operands, *launch.results):
            # Pallas widens its signed offsets only past 2**32 bytes, which is too late for one-byte elements.
            if jnp.dtype(array.dtype).itemsize == 1 and 2**31 < array.size <= 2**32:
                raise ValueError(f"before Hopper, an array of bytes cannot have 2 to 4 GiB, got shape {array.shape}")

        def kernel(operands: list[Ref], _: list[Ref], results: list[Ref]) -> None:
            ids = [pl.program_id(axis) for axis in range(len(launch.grid))]
            token = _IS_TRACING.set(True)
            try:
                TritonProgram(ids, self.interpret).run(launch, [*operands, *results])
            finally:
                _IS_TRACING.reset(token)

        warps = 4
        if launch.tile is not None and launch.tile != LIST:
            warps = min(max(next_power_of_2(math.prod(launch.tile)) // 512, 1), 16)
        settings = pltriton.CompilerParams(num_warps=warps, num_stages=1)
        return launch.pallas_call(kernel, grid=launch.grid, compiler_params=settings, interpret=self.interpret)
