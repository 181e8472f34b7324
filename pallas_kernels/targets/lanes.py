"""Tiles whose columns are lanes, for a body that gives each thread a few elements of a short row.

On a GPU, a tile has one element for each thread, and a lane may read any column. A TPU has a lane for every column.
"""

import operator
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from .base import Listed, Program, Ref, iota, spread
from .gpu import Access, GpuProgram
from .mosaic import MosaicProgram

type Reduction = Literal["sum", "max", "min"]

_WARP = 32


def reduce_lanes(p: Program, kind: Reduction, tile: Array, span: int | None = None) -> Array:
    """Give each lane the reduction of its aligned run of `span` lanes: at most a warp, or else the whole row."""
    rows, lanes = tile.shape
    span = span or lanes
    if span == 1:
        return tile
    if isinstance(p, MosaicProgram) and span <= _WARP:
        return _reduce_in_warp(p.layout, kind, tile, span)
    if span == lanes:
        return spread(getattr(jnp, kind)(tile, 1), tile)
    runs = tile.reshape(rows, lanes // span, span)
    return jnp.broadcast_to(getattr(jnp, kind)(runs, 2, keepdims=True), runs.shape).reshape(tile.shape)


def load_columns(p: Program, ref: Ref, first: Array, run: int) -> list[Array]:
    """For each lane, `run` columns from its `first`, a multiple of `run`. Those past the end of a row hold anything.

    A ref of one row stands for all. Off a GPU, `first` must be each lane's own column.
    """
    if not isinstance(p, GpuProgram):
        return [p.load(ref, (first.shape[0], first.shape[1]))]
    (down, _), (rows, columns) = ref.axes, ref.ref.shape
    # Clamped, where a mask would cost an instruction for each element.
    row = down.start if ref.shape[0] == 1 else jnp.minimum(down.start + iota(first.shape, 0), rows - 1)
    first, shape = jnp.minimum(first, columns - run), (first.shape[0], first.shape[1])
    return [*p.gather(Access(ref.ref, shape, (row, first), None, run, run))]


def take_columns(p: Program, ref: Ref, columns: Array, count: int) -> Array:
    """For each of the first `count` lanes, the element of its row at its column, as float32."""
    if isinstance(p, GpuProgram):
        return load_columns(p, ref, columns, 1)[0].astype(jnp.float32)
    row, lane = p.load(ref).astype(jnp.float32), iota(columns.shape, 1)
    taken = jnp.zeros_like(row)
    for i in range(count):
        element = reduce_lanes(p, "sum", jnp.where(lane == columns[:, i : i + 1], row, 0))
        taken = jnp.where(lane == i, element, taken)
    return taken


def take_rows(p: Program, table: Ref, rows: Array, listed: Listed) -> Array:
    """Rows of a table in main memory, in the first lanes. A row outside the table holds anything.

    A GPU reads their numbers from the tile `rows`. The other targets need the same numbers `listed`.
    """
    (height, width), shape = table.shape, (rows.shape[0], rows.shape[1])
    if isinstance(p, GpuProgram):
        lane = iota(shape, 1)
        named = (rows >= 0) & (rows < height) & (lane < width)
        return p.gather(Access(table.ref, shape, (rows, lane), named, run=1, ways=1))[0]
    taken = p.load_listed(table, listed)
    return taken if width == shape[1] else jnp.concatenate([taken, rows[:, width:]], 1)


def _reduce_in_warp(layout: Any, kind: Reduction, tile: Array, span: int) -> Array:
    combine: Any = {"sum": operator.add, "max": mgpu.FragmentedArray.max, "min": mgpu.FragmentedArray.min}[kind]
    whole_warp = span == _WARP and tile.dtype == jnp.int32

    def in_warp(_: Any, tile: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        def each(function: Any, *arguments: Any) -> mgpu.FragmentedArray:
            registers = np.frompyfunc(lambda register: function(register, *arguments), 1, 1)(tile.registers)
            return mgpu.FragmentedArray(_registers=registers, _layout=tile.layout, _is_signed=tile.is_signed)

        if whole_warp:
            everyone = mgpu.c(0xFFFFFFFF, tile.mlir_dtype)
            return each(
                mgpu.utils.redux, everyone, getattr(mgpu.utils.ReductionKind, "ADD" if kind == "sum" else kind.upper())
            )
        for step in range(span.bit_length() - 1):
            tile = combine(tile, each(mgpu.utils.shfl_bfly, 1 << step))
        return tile

    result = plgpu.ShapeDtypeStruct(tile.shape, tile.dtype, layout=layout)
    return plgpu.inline_mgpu(arg_types=(layout,), return_type=result)(in_warp)(tile)
