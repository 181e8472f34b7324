"""Streaming one sequence's rows out of paged arrays, a block of keys at a time."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from ...interop.contracts.cache import SWIZZLE_ROWS, CacheShape, Layout, in_layout, swizzled_place
from .base import Program, Ref, Scalar, divide, iota
from .blocked import TpuProgram
from .gpu import Access, GpuProgram

type Step[C] = Callable[[Array, list[Array], C], C]


class Paged(NamedTuple):
    """An array of pages, whose rows stand for `size` columns. A scale or a byte of packed codes fills several.

    A tile has `width` of those columns, from `first`. Only a GPU's may have fewer than all.
    """

    ref: Ref
    size: int
    width: int
    first: Scalar = 0
    swizzled: bool = False

    @property
    def repeat(self) -> int:
        """The columns that an element fills."""
        return self.size // self.ref.shape[-1]


class Span(NamedTuple):
    """The keys that are used: `[lowest, end)`, and perhaps also the `kept` ones, `[floor, kept)`.

    A `lowest` of None is 0. Blocks of kept keys are numbered `origin` too high, so that they lie just before the rest.
    """

    end: Array
    lowest: Array | None = None
    floor: Scalar = 0
    kept: Array | None = None
    origin: Scalar = 0

    def first_key(self, block: Array, keys: int) -> Array:
        """Where a block of `keys` keys starts."""
        if self.kept is not None and self.lowest is not None:
            block -= jnp.where(block < divide(self.lowest, keys), self.origin, 0)
        return block * keys

    def counted_from(self, key: Array) -> "Span":
        """The same keys, with `key` as 0."""
        lowest, kept = (None if bound is None else bound - key for bound in (self.lowest, self.kept))
        return Span(self.end - key, lowest, self.floor - key, kept)

    def or_kept(self, condition: Array, key: Array) -> Array:
        """Whether `condition` holds for each key, or the key is kept."""
        return condition if self.kept is None else condition | (key >= self.floor) & (key < self.kept)

    def holds(self, key: Array) -> Array:
        """Whether each key is used."""
        return key < self.end if self.lowest is None else (key < self.end) & self.or_kept(key >= self.lowest, key)

    def stand_in(self, key: Array, size: int) -> Array:
        """The first of an aligned run of `size` keys, or if none of them is used, of a run that is."""
        if self.lowest is not None:
            lowest = jnp.maximum(key, divide(self.lowest, size) * size)
            key = lowest if self.kept is None else jnp.where(key < self.kept, key, lowest)
        return jnp.minimum(key, divide(self.end - 1, size) * size)


class Pages(NamedTuple):
    """One KV head of one sequence. Its pages are `table[first_entry:]`, or without a table those from `first_entry`."""

    arrays: Sequence[Paged]
    layout: Layout
    table: Ref | None
    first_entry: Scalar
    head: Scalar
    span: Span

    @property
    def shape(self) -> CacheShape:
        """The first array's sizes."""
        return CacheShape.of(self.arrays[0].ref, self.layout)

    def entry(self, key: Scalar) -> Array:
        """Where the table names the page of `key`."""
        return self.first_entry + divide(key, self.shape.page_size)

    def rows(self, page: Array, row: Any) -> tuple[Any, ...]:
        """The index of `row` in `page`. A bad page id reads some other page, never other memory."""
        # Mosaic GPU cannot compile an index tile that folds to a constant.
        safe = jnp.clip(page, 0, self.shape.pages - 1) if self.shape.pages > 1 else 0
        return in_layout(self.layout, safe, row, self.head)

    def runs(self, block: Array, keys: int) -> list[tuple[Any, ...]]:
        """The indices of the equal runs of rows that make up a block. No page is named that has no used key."""
        size, first = math.gcd(keys, self.shape.page_size), self.span.first_key(block, keys)

        def run(offset: int) -> tuple[Any, ...]:
            key = self.span.stand_in(first + offset, size)
            page = self.entry(key) if self.table is None else self.table[self.entry(key)]
            row = lax.rem(divide(key, size), self.shape.page_size // size) * size
            return self.rows(page, pl.ds(pl.multiple_of(row, size), size))

        return [run(offset) for offset in range(0, keys, size)]


def fold_pages[C](p: Program, pages: Pages, begin: Array, end: Array, keys: int, step: Step[C], carry: C) -> C:
    """Run `step(first key, a tile of each array, carry)` over blocks of `keys` keys.

    Rows that are not used hold 0, except perhaps in the first array. Bytes may come widened to 32 bits.
    """
    if isinstance(p, TpuProgram):
        return _fold_by_dma(pages, begin, end, keys, step, carry)

    def fold(block: Array, carry: C) -> C:
        first = pages.span.first_key(block, keys)
        if isinstance(p, GpuProgram):
            return step(first, [gather_block(p, pages, array, first, keys) for array in pages.arrays], carry)
        runs = pages.runs(block, keys)
        stored = [jnp.concatenate([array.ref[run] for run in runs]) for array in pages.arrays]
        return step(first, _as_tiles(pages, stored, first), carry)

    return lax.fori_loop(begin, end, fold, carry)


def gather_block(p: GpuProgram, pages: Pages, array: Paged, first: Array, keys: int) -> Array:
    """One array's tile of the keys from `first`, read by the threads themselves."""
    shape = p.padded((keys, array.width))
    key, column = first + iota(shape, 0), array.first + iota(shape, 1)
    used, page, row = pages.span.holds(key), pages.entry(key), lax.rem(key, pages.shape.page_size)
    if pages.table is not None:
        [page] = p.gather(Access(pages.table, shape, (page,), used, run=1, ways=1))
    if array.width < shape[1] or array.size % array.width:
        used &= column < jnp.minimum(array.first + array.width, array.size)
    element: Any = 0 if array.repeat == array.size else divide(column, array.repeat) if array.repeat > 1 else column
    if array.swizzled:
        row, element = swizzled_place(row, element, array.ref.shape[-1])
    run = math.gcd(array.size, array.width, 2)  # The tensor cores' layout gives a thread two adjacent columns.
    return p.gather(Access(array.ref.ref, shape, (*pages.rows(page, row), element), used, run, 1, array.repeat))[0]


def _fold_by_dma[C](pages: Pages, begin: Array, end: Array, keys: int, step: Step[C], carry: C) -> C:
    def double_buffered(arrived: Ref, *buffers: Ref) -> C:
        def copies(block: Array) -> list[Any]:
            slot, runs = lax.rem(block, 2), pages.runs(block, keys)
            size = keys // len(runs)
            return [
                pltpu.make_async_copy(array.ref.at[run], buffer.at[slot, pl.ds(i * size, size)], arrived.at[slot])
                for array, buffer in zip(pages.arrays, buffers, strict=True)
                for i, run in enumerate(runs)
            ]

        def fetch(block: Array) -> None:
            @pl.when(block < end)
            def _() -> None:
                for copy in copies(block):
                    copy.start()

        def fold(block: Array, carry: C) -> C:
            fetch(block + 1)
            for copy in copies(block):
                copy.wait()
            first = pages.span.first_key(block, keys)
            return step(first, _as_tiles(pages, [buffer[lax.rem(block, 2)] for buffer in buffers], first), carry)

        fetch(begin)
        return lax.fori_loop(begin, end, fold, carry)

    buffers = (pltpu.VMEM((2, keys, array.ref.shape[-1]), array.ref.dtype) for array in pages.arrays)
    return pl.run_scoped(double_buffered, pltpu.SemaphoreType.DMA((2,)), *buffers)


def _as_tiles(pages: Pages, stored: Sequence[Array], first: Array) -> list[Array]:
    """From a block of each array as it is stored."""
    tiles: list[Array] = []
    for array, tile in zip(pages.arrays, stored, strict=True):
        keys, elements = tile.shape
        if tile.dtype.itemsize == 1:  # A TPU moves only 32-bit elements between lanes.
            tile = tile.astype(jnp.float32 if jnp.issubdtype(tile.dtype, jnp.floating) else jnp.int32)
        if array.swizzled:
            tile = tile.reshape(-1, elements, SWIZZLE_ROWS).swapaxes(1, 2).reshape(keys, elements)
        if array.repeat > 1:
            tile = jnp.broadcast_to(tile[:, :, None], (keys, elements, array.repeat)).reshape(keys, array.size)
        tiles.append(jnp.where(pages.span.holds(first + iota(tile.shape, 0)), tile, 0) if tiles else tile)
    return tiles
