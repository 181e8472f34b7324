"""Pallas-Triton, for the NVIDIA GPUs that Mosaic GPU's Hopper instructions do not reach."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from .base import Launch, Ref, Scalar, Target, next_power_of_2
from .gpu import Access, GpuProgram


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
            pltriton.store(self._way(access, way), tile, mask=access.mask)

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
        def kernel(operands: list[Ref], _: list[Ref], results: list[Ref]) -> None:
            ids = [pl.program_id(axis) for axis in range(len(launch.grid))]
            TritonProgram(ids, self.interpret).run(launch, [*operands, *results])

        warps = 4 if launch.tile is None else min(max(next_power_of_2(math.prod(launch.tile)) // 512, 1), 16)
        settings = pltriton.CompilerParams(num_warps=warps, num_stages=1)
        return launch.pallas_call(kernel, grid=launch.grid, compiler_params=settings, interpret=self.interpret)
