"""Reading cache rows that a table names, by their pages or one by one, a block of keys at a time."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from .base import Program, Ref, Scalar, divide, iota
from .blocked import InterpretedProgram
from .gpu import Access, GpuProgram


class Strip(NamedTuple):
    """A part of each page in which every row has `stride` elements, after other parts in which it has `after`."""

    after: int
    stride: int


class Source(NamedTuple):
    """`count` keys, which the row `owner` of a table names in a cache. A program takes their blocks `[begin, end)`.

    The table has slots if `sparse`, and else pages. A GPU sees each page flat, as do the others if it has several
    `strips`.
    """

    cache: Ref
    table: Ref
    strips: Sequence[Strip]
    page_size: int
    sparse: bool
    owner: Scalar
    count: Array  # type: ignore[assignment]
    begin: Array
    end: Array

    def column(self, key: Array) -> Array:
        """Where the table's row has a key's entry."""
        return key if self.sparse else divide(key, self.page_size)

    def look_up(self, p: GpuProgram, key: Array) -> Array:
        """The entries of a tile of keys."""
        rows, columns = key.shape
        where = (self.owner, self.column(key))
        return p.gather(Access(self.table.ref, (rows, columns), where, key < self.count, run=1, ways=1))[0]

    def is_used(self, key: Array, entry: Array) -> Array:
        """Whether a key exists, and its entry names a part of the cache."""
        limit = self.cache.shape[0] * (self.page_size if self.sparse else 1)
        return (key < self.count) & (entry >= 0) & (entry <= min(limit, 2**31) - 1)

    def place(self, key: Array, entry: Array) -> tuple[Array, Scalar]:
        """The page and the row of a key that is used."""
        if self.page_size == 1:  # Mosaic GPU cannot compile an index tile that folds to a constant.
            return entry, 0
        if self.sparse:
            return divide(entry, self.page_size), lax.rem(entry, self.page_size)
        return entry, lax.rem(key, self.page_size)


class Keys(Protocol):
    """A block of a source's keys."""

    @property
    def first(self) -> Array:
        """The first of them."""

    def used(self, shape: tuple[int, int]) -> Array:
        """For a tile that has a column for each key of a sparse source, whether that is used."""

    def read(self, strip: Strip, width: int, elements: int | Callable[[Array], Array]) -> Array:
        """`width` elements of each key: those from a first one on, or the bytes that a function of the column names.

        Keys that are not used hold 0. Bytes may come widened to 32 bits.
        """


def fold_source[C](p: Program, source: Source, keys: int, step: Callable[[Keys, C], C], carry: C) -> C:
    """Run `step(block, carry)` over a program's blocks of `keys` keys."""
    if isinstance(p, GpuProgram):
        return lax.fori_loop(source.begin, source.end, lambda i, c: step(Gathered(p, source, i * keys, keys), c), carry)
    assert isinstance(p, InterpretedProgram)

    def fold(entries: Ref, *buffers: Ref) -> C:
        p._copy(source.table.at[source.owner], entries)
        return lax.fori_loop(
            source.begin, source.end, lambda i, c: step(_stage(p, source, entries, buffers, i * keys), c), carry
        )

    buffers = (pltpu.VMEM((keys, strip.stride), source.cache.dtype) for strip in source.strips)
    return pl.run_scoped(fold, pltpu.SMEM(source.table.shape[1:], jnp.int32), *buffers)


class Gathered(NamedTuple):
    """Keys that a GPU's threads read for themselves."""

    p: GpuProgram
    source: Source
    first: Array
    keys: int

    def used(self, shape: tuple[int, int]) -> Array:
        key = self.first + iota(shape, 1)
        return self.source.is_used(key, self.source.look_up(self.p, key))

    def read(self, strip: Strip, width: int, elements: int | Callable[[Array], Array]) -> Array:
        p, source, first, keys = self
        shape = p.padded((keys, width))
        key, column = first + iota(shape, 0), iota(shape, 1)
        entry = source.look_up(p, key)
        (page, row), used = source.place(key, entry), source.is_used(key, entry)
        element = strip.after * source.page_size + row * strip.stride
        element += elements(column) if callable(elements) else elements + column
        # The tensor cores' layout gives a thread two adjacent columns.
        run, mask = 1 if callable(elements) else 2, used & (column < width) if width < shape[1] else used
        return p.gather(Access(source.cache.ref, shape, (page, element), mask, run, ways=1))[0]


class Staged(NamedTuple):
    """Keys whose whole rows have been brought in."""

    first: Array
    flags: Array
    tiles: dict[Strip, Array]

    def used(self, shape: tuple[int, int]) -> Array:
        return jnp.broadcast_to(self.flags, shape) != 0

    def read(self, strip: Strip, width: int, elements: int | Callable[[Array], Array]) -> Array:
        tile = self.tiles[strip]
        if not callable(elements):
            return tile[:, elements : elements + width]
        # A TPU moves elements between lanes at will only in a product. bfloat16 holds any byte exactly.
        shape = (strip.stride, width)
        picks = jnp.where(iota(shape, 0) == elements(iota(shape, 1)), 1.0, 0.0).astype(jnp.bfloat16)
        picked = jnp.dot(tile.astype(jnp.float32).astype(jnp.bfloat16), picks, preferred_element_type=jnp.float32)
        return picked.astype(jnp.int32)


def _stage(p: InterpretedProgram, source: Source, entries: Ref, buffers: Sequence[Ref], first: Array) -> Staged:
    keys, is_flat = buffers[0].shape[0], len(source.strips) > 1
    run = 1 if source.sparse or is_flat else math.gcd(keys, source.page_size)

    def copy_run(i: Array, flags: Array) -> Array:
        key = first + i * run
        entry = entries[source.column(key)]
        (page, row), used = source.place(key, entry), source.is_used(key, entry)

        @pl.when(used)
        def _() -> None:
            for (after, stride), buffer in zip(source.strips, buffers, strict=True):
                far = (pl.ds(page, 1), pl.ds(after * source.page_size + row * stride, stride))
                p._copy(source.cache.at[far if is_flat else (page, pl.ds(row, run))], buffer.at[pl.ds(i * run, run)])

        return jnp.where(iota(flags.shape, 1) == i, used.astype(jnp.int32), flags)

    for buffer in buffers:
        buffer[...] = jnp.zeros(buffer.shape, buffer.dtype)
    runs = divide(jnp.minimum(source.count - first, keys) + run - 1, run)
    flags = lax.fori_loop(0, runs, copy_run, jnp.zeros((1, keys), jnp.int32))

    def tile_of(buffer: Ref) -> Array:
        tile = buffer[...]
        if tile.dtype.itemsize == 1:  # A TPU moves only 32-bit elements between lanes.
            tile = tile.astype(jnp.float32 if jnp.issubdtype(tile.dtype, jnp.floating) else jnp.int32)
        return jnp.where(first + iota(tile.shape, 0) < source.count, tile, 0) if run > 1 else tile

    return Staged(first, flags, dict(zip(source.strips, map(tile_of, buffers), strict=True)))
