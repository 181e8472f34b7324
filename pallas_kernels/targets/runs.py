"""Reductions over short runs of adjacent columns, in a fixed order, for tiles of any layout."""

from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import arith

from .base import Program, Ref, divide, iota
from .exact import Exact
from .gpu import Access, GpuProgram
from .mosaic import MosaicProgram
from .mosaic_memory import lane_of, vector_of

RUN = 8


def reduce_runs(p: Program, exact: Exact, kind: Literal["sum", "max"], tile: Array, run: int = RUN) -> Array:
    """Give each float32 the reduction of its aligned `run` columns, pair by pair. One warp must hold them."""
    if isinstance(p, MosaicProgram):
        return _across_threads(p, arith.addf if kind == "sum" else arith.maxnumf, tile, run)
    rows, runs = len(tile), tile.shape[1] // run
    reduced = tile
    while reduced.shape[1] > runs:
        reduced = exact.held(getattr(jnp, kind)(reduced.reshape(rows, -1, 2), 2))
    return jnp.broadcast_to(reduced[:, :, None], (rows, runs, run)).reshape(tile.shape)


def store_runs(p: Program, ref: Ref, tile: Array, run: int) -> None:
    """Store one element of each `run` columns, which are all equal, in a two-dimensional ref."""
    if not isinstance(p, GpuProgram):
        return p.store(ref, jnp.max(tile.reshape(len(tile), -1, run), 2))
    (down, _), (rows, runs) = ref.axes, ref.ref.shape
    row, column = down.start + iota(tile.shape, 0), iota(tile.shape, 1)
    leads = (row < jnp.minimum(down.start + down.size, rows)) & (column < runs * run) & (column & run - 1 == 0)
    return p.scatter(Access(ref.ref, p.padded(tile.shape), (row, divide(column, run)), leads, 1, 1), [tile])


def _across_threads(p: MosaicProgram, combine: Any, tile: Array, run: int) -> Array:
    # A run that is wider than the layout's unit lies in several of a thread's registers.
    layout, unit = p.layout, min(p.padded((1, 1))[1], run)

    def in_warp(_: Any, tile: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        length = layout.to_mgpu().vector_length

        def reduced(*registers: Any) -> Any:
            terms = [lane_of(register, lane) for register in registers for lane in range(length)]
            while len(terms) > 1:
                terms = [*map(combine, terms[0::2], terms[1::2])]
            [total] = terms
            for step in range((unit // length).bit_length() - 1):
                total = combine(total, mgpu.utils.shfl_bfly(total, 1 << step))
            return vector_of([total] * length)

        totals = np.frompyfunc(reduced, run // unit, 1)(*tile.registers.reshape(-1, run // unit).T)
        registers = totals.repeat(run // unit).reshape(tile.registers.shape)
        return mgpu.FragmentedArray(_registers=registers, _layout=tile.layout, _is_signed=None)

    result = plgpu.ShapeDtypeStruct(tile.shape, tile.dtype, layout=layout)
    return plgpu.inline_mgpu(arg_types=(layout,), return_type=result)(in_warp)(tile)
