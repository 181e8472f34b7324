"""Tiles whose rows lie wherever an index says, in arrays `[pages, rows, columns]` that stay in main memory.

On a GPU each row of a tile has an index of its own. The other targets take adjacent rows of one page, by DMA.
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from .base import Program, Ref, Scalar, divide, iota
from .gpu import Access, GpuProgram
from .mosaic import MosaicProgram

type Shape = tuple[int, ...]

# The entries that a GPU's `largest` looks at in one step.
_SEARCHED = 32


class Slot(NamedTuple):
    """Where rows lie, as scalars or as tiles. A row that is not `valid` is loaded as zeros, and is not stored."""

    page: Scalar
    row: Scalar
    valid: Array


# Gives the slots for tiles of a shape.
type Locator = Callable[[Shape], Slot]


class Span(NamedTuple):
    """`ways` tiles of `size` columns. Column `c` of tile `w` is element `start + place(c // step) * ways + w` of a row.

    With a `pitch`, the array has only two axes, and a page's rows lie that far apart on the second.
    """

    start: int
    size: int
    ways: int = 1
    step: int = 1
    place: Callable[[Any], Any] = lambda group: group
    pitch: int = 0


class Piece(NamedTuple):
    """A span's tiles."""

    span: Span
    tiles: Sequence[Array]


@dataclasses.dataclass(frozen=True)
class Located(abc.ABC):
    """`count` rows, numbered from `first`."""

    p: Any
    first: Scalar
    count: int

    @staticmethod
    def of(p: Program, first: Scalar, tile: tuple[int, int]) -> "Located":
        """The rows of `tile`, from which a GPU also decides how threads share elements."""
        if isinstance(p, MosaicProgram):
            p = MosaicProgram(p.ids, tile)
        return (_Gathered if isinstance(p, GpuProgram) else _Copied)(p, first, tile[0])

    @abc.abstractmethod
    def shape(self, columns: int) -> Shape:
        """That of a tile."""

    @abc.abstractmethod
    def numbers(self, shape: Shape) -> Array:
        """Each row's number, or the first's if rows must be adjacent."""

    @abc.abstractmethod
    def look_up(self, vector: Ref, index: Array, valid: Array) -> Array:
        """The entries of a scalar ref at indices made from `numbers`, and -1 where not `valid`."""

    @abc.abstractmethod
    def largest(self, entries: int, terms: Callable[[Array, Array], Sequence[Array]]) -> Callable[[Shape], list[Array]]:
        """For each row, the largest of -1 and of each of `terms(number, i)`, for `i` up to at least `entries`."""

    @abc.abstractmethod
    def load(self, array: Ref, locate: Locator, span: Span) -> Piece:
        """Read a span. Tiles of several ways may come widened."""

    @abc.abstractmethod
    def store(self, array: Ref, locate: Locator, pieces: Sequence[Piece]) -> None:
        """Write pieces of the array's dtype."""

    def zeros(self, span: Span, dtype: Any) -> Piece:
        """Mosaic GPU fails on a tile that it knows to be constant."""
        return Piece(span, [jnp.minimum(iota(self.shape(span.size), 1), 0).astype(jnp.float32).astype(dtype)])


class _Gathered(Located):
    def shape(self, columns: int) -> Shape:
        return self.p.padded((self.count, columns))

    def numbers(self, shape: Shape) -> Array:
        return self.first + iota(shape, 0)

    def look_up(self, vector: Ref, index: Array, valid: Array) -> Array:
        [entries] = self.p.gather(Access(vector, (index.shape[0], index.shape[1]), (index,), valid, run=1, ways=1))
        return jnp.where(valid, entries, -1)

    def largest(self, entries: int, terms: Callable[[Array, Array], Sequence[Array]]) -> Callable[[Shape], list[Array]]:
        _, width = shape = self.shape(_SEARCHED)

        def step(i: Scalar) -> list[Array]:
            return [*terms(self.numbers(shape), i * width + iota(shape, 1))]

        found = step(0)
        if entries > width:
            found = lax.fori_loop(1, pl.cdiv(entries, width), lambda i, old: [*map(jnp.maximum, old, step(i))], found)
        reduced = [jnp.max(tile, 1) for tile in found]
        return lambda shape: [lax.broadcast_in_dim(vector, shape, (0,)) for vector in reduced]

    def load(self, array: Ref, locate: Locator, span: Span) -> Piece:
        return Piece(span, self.p.gather(self._access(array, locate, span, stores=False)))

    def store(self, array: Ref, locate: Locator, pieces: Sequence[Piece]) -> None:
        accesses = [self._access(array, locate, span, stores=True) for span, _ in pieces]
        for access, (_, tiles) in zip(accesses, pieces, strict=True):
            self.p.scatter(access, tiles)

    def _access(self, array: Ref, locate: Locator, span: Span, stores: bool) -> Access:
        rows, columns = shape = self.shape(span.size)
        (page, row, mask), column = locate(shape), iota(shape, 1)
        if span.size < columns:
            mask &= column < span.size
        adjacent = span.size * span.ways
        if span.step > 1:
            mask = mask & (column & span.step - 1 == 0) if stores else mask
            column, adjacent = span.place(column >> span.step.bit_length() - 1), span.ways
        column = span.start + column * span.ways
        index = (page, row * span.pitch + column) if span.pitch else (page, row, column)
        run = math.gcd(span.start, span.pitch, adjacent, array.shape[-1], 16 // array.dtype.itemsize)
        return Access(array.ref, (rows, columns), index, mask, run, span.ways)


class _Copied(Located):
    def shape(self, columns: int) -> Shape:
        return self.count, columns

    def numbers(self, shape: Shape) -> Array:
        return jnp.int32(self.first)

    def look_up(self, vector: Ref, index: Array, valid: Array) -> Array:
        return jnp.where(valid, vector[jnp.where(valid, index, 0)], -1)

    def largest(self, entries: int, terms: Callable[[Array, Array], Sequence[Array]]) -> Callable[[Shape], list[Array]]:
        step = functools.partial(terms, self.numbers(()))
        found = lax.fori_loop(1, entries, lambda i, old: [*map(jnp.maximum, old, step(i))], [*step(jnp.int32(0))])
        return lambda _: found

    def load(self, array: Ref, locate: Locator, span: Span) -> Piece:
        page, row, valid = locate(self.shape(span.size))
        groups, inside = pl.cdiv(span.size, span.step), Slot(jnp.where(valid, page, 0), jnp.where(valid, row, 0), valid)
        tile = self.p.fetch(self._stretch(array, inside, span, groups * span.ways), (self.count, groups * span.ways))
        tiles = [jnp.where(valid, tile, jnp.zeros_like(tile))]
        if span.ways > 1:
            # A TPU splits an axis only of 32-bit elements.
            wide = tiles[0].astype(jnp.int32 if tile.dtype == jnp.uint8 else jnp.float32)
            tiles = [wide.reshape(self.count, groups, span.ways)[:, :, way] for way in range(span.ways)]
        if span.step > 1:
            places, shape = [*map(span.place, range(groups))], (self.count, span.step)
            tiles = [jnp.concatenate([jnp.broadcast_to(t[:, i : i + 1], shape) for i in places], 1) for t in tiles]
            tiles = [tile[:, : span.size] for tile in tiles]
        return Piece(span, tiles)

    def store(self, array: Ref, locate: Locator, pieces: Sequence[Piece]) -> None:
        slot = locate(self.shape(pieces[0].span.size))

        @pl.when(slot.valid)
        def _() -> None:
            stretches: list[tuple[int, int, list[Array]]] = []
            end = None
            for start, pitch, part in sorted((each for piece in pieces for each in _parts(piece)), key=itemgetter(0)):
                if (start, pitch) != end:
                    stretches.append((start, pitch, []))
                stretches[-1][2].append(part)
                end = start + part.shape[1], pitch
            for start, pitch, parts in stretches:
                tile = jnp.concatenate(parts, 1)
                stretch = self._stretch(array, slot, Span(start, tile.shape[1], pitch=pitch), tile.shape[1])
                self.p.fill(stretch, functools.partial(self.p.store, tile=tile))

    def _stretch(self, array: Ref, slot: Slot, span: Span, size: int) -> Ref:
        if span.pitch:
            return array.at[pl.ds(slot.page, 1), pl.ds(span.start + slot.row * span.pitch, size)]
        # A page of one row stands for all.
        return array.at[slot.page, pl.ds(slot.row, min(self.count, array.shape[1])), pl.ds(span.start, size)]


def _parts(piece: Piece) -> list[tuple[int, int, Array]]:
    """The start, pitch and elements of each unbroken part of a piece."""
    (start, size, ways, step, place, pitch), tiles = piece
    woven = tiles[0] if ways == 1 else jnp.stack(tiles, 2).reshape(len(tiles[0]), -1)
    if step == 1:
        return [(start, pitch, woven)]
    return [(start + place(i) * ways, pitch, woven[:, i * step * ways :][:, :ways]) for i in range(size // step)]


def quotient_and_rest(number: Array, size: int) -> tuple[Array, Scalar]:
    """`divmod` of counts. Mosaic GPU cannot compile a tile that folds to a constant, as the remainder by 1 would."""
    return (number, 0) if size == 1 else (divide(number, size), lax.rem(number, size))
