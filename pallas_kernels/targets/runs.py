"""Reductions over short runs of adjacent columns, in a fixed order, for tiles of any layout."""

from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import arith

from .base import Program
from .exact import Exact
from .mosaic import MosaicProgram
from .mosaic_memory import lane_of, vector_of

RUN = 8


def reduce_runs(p: Program, exact: Exact, kind: Literal["sum", "max"], tile: Array) -> Array:
    """Give each float32 the reduction of its aligned `RUN` columns, pair by pair. The launch's tile must be as wide."""
    if isinstance(p, MosaicProgram):
        return _across_threads(p.layout, arith.addf if kind == "sum" else arith.maxnumf, tile)
    rows, runs = len(tile), tile.shape[1] // RUN
    reduced = tile
    while reduced.shape[1] > runs:
        reduced = exact.held(getattr(jnp, kind)(reduced.reshape(rows, -1, 2), 2))
    return jnp.broadcast_to(reduced[:, :, None], (rows, runs, RUN)).reshape(tile.shape)


def _across_threads(layout: Any, combine: Any, tile: Array) -> Array:
    def in_warp(_: Any, tile: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        length = layout.to_mgpu().vector_length

        def reduced(register: Any) -> Any:
            terms = [lane_of(register, lane) for lane in range(length)]
            while len(terms) > 1:
                terms = [*map(combine, terms[0::2], terms[1::2])]
            [total] = terms
            for step in range((RUN // length).bit_length() - 1):
                total = combine(total, mgpu.utils.shfl_bfly(total, 1 << step))
            return vector_of([total] * length)

        registers = np.frompyfunc(reduced, 1, 1)(tile.registers)
        return mgpu.FragmentedArray(_registers=registers, _layout=tile.layout, _is_signed=None)

    result = plgpu.ShapeDtypeStruct(tile.shape, tile.dtype, layout=layout)
    return plgpu.inline_mgpu(arg_types=(layout,), return_type=result)(in_warp)(tile)
