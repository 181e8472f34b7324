"""Rows in main memory as columns of a tile, for a state whose rows are a token's elements."""

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from .base import Listed, Program, Ref, Scalar, iota
from .gpu import Access, GpuProgram, View


def load_column(p: Program, ref: Ref, row: Scalar, shape: tuple[int, int]) -> Array:
    """Read a row of a two-dimensional ref into every column of a float32 tile. A row of one element fills it."""
    if isinstance(p, GpuProgram):
        return p.gather(_access(ref, row, shape, None, ref.shape[1] == 1))[0].astype(jnp.float32)
    # A TPU transposes only 32-bit elements.
    return jnp.broadcast_to(p.fetch(ref.at[pl.ds(row, 1)], (1, shape[0])).astype(jnp.float32), shape[::-1]).T


def store_column(p: Program, ref: Ref, row: Scalar, tile: Array, valid: Array | None = None) -> None:
    """Write the row that `load_column` would read, if it is `valid`."""
    if isinstance(p, GpuProgram):
        leads = iota(tile.shape, 1) == 0
        leads = leads if valid is None else leads & jnp.broadcast_to(valid, tile.shape)
        p.scatter(_access(ref, row, (tile.shape[0], tile.shape[1]), leads), [tile.astype(ref.dtype)])
    else:
        pl.when(valid is None or valid)(lambda: p.fill(ref.at[pl.ds(row, 1)], lambda near: p.store(near, tile.T)))


def load_columns(p: Program, ref: Ref, first: Scalar, end: Scalar, shape: tuple[int, int]) -> Array:
    """Read rows from `first` as the columns of a float32 tile. Those from `end` on are not read, and hold zeros."""
    if isinstance(p, GpuProgram):
        row = first + iota(shape, 1)
        return p.gather(_access(ref, row, shape, row < end, ref.shape[1] == 1))[0].astype(jnp.float32)
    return p.load_listed(ref, Listed(None, first, shape[1], end), shape[0]).astype(jnp.float32).T


def _access(view: View, row: Scalar, shape: tuple[int, int], mask: Array | None, fills: bool = False) -> Access:
    """With `fills`, the view's single column stands for every row of the tile."""
    (down, across), offset, size = view.axes, iota(shape, 0), view.shape[1]
    column = across.start if fills else across.start + offset
    limits = [offset < size] if size < shape[0] and not fills else []
    for limit in limits + ([] if across.stop is None else [jnp.broadcast_to(column < across.stop, shape)]):
        mask = limit if mask is None else mask & limit
    return Access(view.ref, shape, (down.start + row, column), mask, run=1, ways=1)
