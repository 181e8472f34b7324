"""Pallas-Triton, for the NVIDIA GPUs that Mosaic GPU's Hopper instructions do not reach."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from .base import Block, Ref, Scalar, Target, is_updated, next_power_of_2
from .gpu import Access, GpuProgram, as_views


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

    def _launch(
        self,
        body: Callable[..., None],
        grid: tuple[int, ...],
        tile: tuple[int, int] | None,
        scalars: Sequence[Array],
        inputs: Sequence[Block],
        outputs: Sequence[Block],
        scalar_outputs: Sequence[jax.ShapeDtypeStruct],
    ) -> Sequence[Any]:
        updated = [i for i, block in enumerate(outputs) if is_updated(block.array)]
        first_updated = len(scalars) + len(inputs)

        def kernel(*refs: Ref) -> None:
            program = TritonProgram([pl.program_id(axis) for axis in range(len(grid))], self.interpret)
            refs = (*refs[:first_updated], *refs[first_updated + len(updated) :])
            body(program, *as_views(refs, len(scalars), [*inputs, *outputs], program.ids))

        warps = 4 if tile is None else min(max(next_power_of_2(math.prod(tile)) // 512, 1), 16)
        return pl.pallas_call(
            kernel,
            out_shape=[*(jax.ShapeDtypeStruct(b.array.shape, b.array.dtype) for b in outputs), *scalar_outputs],
            grid=grid,
            input_output_aliases={first_updated + place: i for place, i in enumerate(updated)},
            compiler_params=pltriton.CompilerParams(num_warps=warps, num_stages=1),
            interpret=self.interpret,
            name=body.__name__,
        )(*scalars, *(block.array for block in inputs), *(outputs[i].array for i in updated))
