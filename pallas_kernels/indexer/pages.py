"""Reading blocks of the indexer's keys. A GPU's threads read any rows, and the other targets fetch a whole page."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ...interop.plans.index import KeyPages
from ..targets.base import Block, Listed, Program, Ref, Scalar, divide, iota
from ..targets.gpu import Access, GpuProgram

type Shape = tuple[int, int]


def as_pages(cache: Array) -> Block:
    """A cache left in main memory, with each page as one row."""
    return Block(cache.reshape(len(cache), -1))


def run_of(cache: Ref) -> int:
    """How many of a key's elements make the longest aligned access."""
    return math.gcd(cache.shape[1], 16 // cache.dtype.itemsize)


class PagedKeys(NamedTuple):
    """A sequence's keys below `end`. Its pages are `table[first_entry:]`."""

    cache: Ref
    layout: KeyPages
    table: Ref
    first_entry: Scalar
    end: Array

    def values(self, p: Program, first: Array, shape: Shape) -> Array:
        """A row of floats or of codes' bytes for each key from `first`. Rows from `end` on may hold anything."""
        size = self.layout.size
        if not isinstance(p, GpuProgram):
            return self._fetch(p, first, 0, size)
        (page, row), column = self._find(p, first, shape), iota(shape, 1)
        inside = column < size if size < shape[1] else None
        return p.gather(Access(self.cache.ref, shape, (page, row * size + column), inside, run_of(self.cache), 1))[0]

    def scales(self, p: Program, first: Array, shape: Shape, group: int = 0) -> Array | None:
        """A group's float32 scale for each key, in all of its columns."""
        start, groups = self.layout.first_scale, self.layout.groups
        if not groups:
            return None
        if isinstance(p, GpuProgram):
            page, row = self._find(p, first, shape)
            parts = p.gather(Access(self.cache.ref, shape, (page, start + 4 * (row * groups + group)), None, 4, 4))
        else:
            stored = self._fetch(p, first, start, 4 * groups)
            parts = [jnp.broadcast_to(stored[:, i : i + 1], shape) for i in range(4 * group, 4 * group + 4)]
        a, b, c, d = (part.astype(jnp.int32) for part in parts)
        return lax.bitcast_convert_type(a | b << 8 | c << 16 | d << 24, jnp.float32)

    def _find(self, p: GpuProgram, first: Array, shape: Shape) -> tuple[Any, Array]:
        # Keys past the end repeat the last, which needs no mask.
        key = jnp.minimum(first + iota(shape, 0), self.end - 1).astype(jnp.uint32)
        entry, row = (part(key, jnp.uint32(self.layout.page_size)).astype(jnp.int32) for part in (lax.div, lax.rem))
        [page] = p.gather(Access(self.table, shape, (self.first_entry + entry,), None, run=1, ways=1))
        return self._safe(page), row

    def _fetch(self, p: Program, first: Array, start: int, width: int) -> Array:
        rows = self.layout.page_size
        page = self._safe(self.table[self.first_entry + divide(first, rows)])
        stored = p.fetch(self.cache.at[pl.ds(page, 1), pl.ds(start, rows * width)], (1, rows * width))
        # A TPU moves only 32-bit elements between lanes.
        wide = stored.astype(jnp.int32 if stored.dtype == jnp.uint8 else jnp.float32)
        return wide.reshape(rows, width).astype(stored.dtype)

    def _safe(self, page: Array) -> Any:
        """A bad page id reads some other page. Mosaic GPU cannot compile an index tile that folds to a constant."""
        return jnp.clip(page, 0, self.cache.shape[0] - 1) if self.cache.shape[0] > 1 else 0


class PlainKeys(NamedTuple):
    """The rows of an array below `end`, and perhaps a column of scales. It is read as `PagedKeys` is."""

    k: Ref
    k_scale: Ref | None
    end: Array

    def values(self, p: Program, first: Array, shape: Shape) -> Array:
        if not isinstance(p, GpuProgram):
            return p.load_listed(self.k, Listed(None, first, shape[0], self.end))
        key, column = jnp.minimum(first + iota(shape, 0), self.end - 1), iota(shape, 1)
        inside = column < self.k.shape[1] if self.k.shape[1] < shape[1] else None
        return p.gather(Access(self.k.ref, shape, (key, column), inside, run_of(self.k), 1))[0]

    def scales(self, p: Program, first: Array, shape: Shape) -> Array | None:
        if self.k_scale is None:
            return None
        if not isinstance(p, GpuProgram):
            return p.load_listed(self.k_scale, Listed(None, first, shape[0], self.end), shape[1])
        key = jnp.minimum(first + iota(shape, 0), self.end - 1)
        return p.gather(Access(self.k_scale.ref, shape, (key, 0), None, run=1, ways=1))[0]
