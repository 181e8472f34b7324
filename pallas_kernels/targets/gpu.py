"""What the two GPU targets share: a block is only a view of main memory, read and written by masked accesses."""

import abc
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from .base import Block, Launch, Listed, Program, Ref, Scalar, divide, iota


class Axis(NamedTuple):
    """A stretch of one axis. `start` is a multiple of `multiple`; `stop` is set if the stretch may overhang."""

    start: Scalar
    size: int | None
    multiple: int = 0
    stop: Scalar | None = None

    def narrow(self, index: Any) -> "Axis":
        """Apply one entry of an index. A `pl.ds` with a traced start must start at a multiple of its size."""
        assert self.size is not None
        if isinstance(index, slice):
            index = pl.Slice.from_slice(index, self.size)
        if not isinstance(index, pl.Slice):
            return Axis(self.start + index, None)
        start, size = index.start, int(index.size)
        if isinstance(start, int):
            multiple, overhangs = start, start + size > self.size
        else:
            multiple, overhangs = size, self.size % size != 0
        stop = self.stop
        if overhangs:
            stop = self.start + self.size if stop is None else jnp.minimum(stop, self.start + self.size)
            multiple = math.gcd(multiple, self.size)
        return Axis(self.start + start, size, math.gcd(self.multiple, multiple), stop)


@dataclasses.dataclass(frozen=True)
class View:
    """Part of an array in main memory. Unlike a ref, it knows where the array ends and how it is aligned."""

    ref: Ref
    axes: tuple[Axis, ...]

    @staticmethod
    def of(ref: Ref, block: Block, where: Sequence[Any]) -> "View":
        """The part of `ref` that `block` gives a program. `where` is its ids, then the scalar refs."""
        whole = View(ref, tuple(Axis(0, size) for size in ref.shape))
        if block.shape is None or block.place is None:
            return whole
        places = zip(block.place(*where), block.shape, strict=True)
        return whole[tuple(place if size is None else pl.ds(place * size, size) for place, size in places)]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes if axis.size is not None)

    @property
    def dtype(self) -> jnp.dtype:
        return self.ref.dtype

    @property
    def at(self) -> "View":
        return self

    def __getitem__(self, index: Any) -> "View":
        entries = iter(index if isinstance(index, tuple) else (index,))
        axes = (axis if axis.size is None else axis.narrow(next(entries, slice(None))) for axis in self.axes)
        return View(self.ref, tuple(axes))


class Access(NamedTuple):
    """Where each element of a tile lies.

    `indices` has a scalar or a tile for each axis of `ref`. With `ways` tiles, tile `w` lies `w` elements further on.
    Along a row, aligned runs of `run` elements are contiguous and share their `mask`. In a load, each element of
    `ref` may fill `repeat` adjacent places of a run, as a byte of packed codes or a group's scale does. A `remote` ref
    may lie across a slow link, so a masked run must read nothing at all.
    """

    ref: Ref
    shape: tuple[int, int]
    indices: tuple[Scalar, ...]
    mask: Array | None
    run: int
    ways: int
    repeat: int = 1
    remote: bool = False


class GpuProgram(Program):
    """Builds every load and store from `gather` and `scatter`."""

    @abc.abstractmethod
    def padded(self, shape: Sequence[int]) -> tuple[int, int]:
        """The shape of the tile that holds `shape`."""

    @abc.abstractmethod
    def gather(self, access: Access) -> Sequence[Array]:
        """Load `access.ways` tiles, with zeros where masked."""

    @abc.abstractmethod
    def scatter(self, access: Access, tiles: Sequence[Array]) -> None:
        """Store `access.ways` tiles."""

    @abc.abstractmethod
    def synchronize(self) -> None:
        """Let each of the program's threads load what the others have stored."""

    def run(self, launch: Launch, refs: Sequence[Ref]) -> None:
        """Run the body on the whole arrays' `refs`, each block's narrowed to this program's view."""
        scalars, rest = refs[: len(launch.scalars)], iter(refs[len(launch.scalars) :])
        views = [View.of(next(rest), block, (*self.ids, *scalars)) for block in (*launch.inputs, *launch.outputs)]
        launch.body(self, *scalars, *views, *rest)

    def load(self, ref: View, shape: tuple[int, int] | None = None) -> Array:
        return self.gather(self._rectangle(ref, shape or ref.shape))[0]

    def store(self, ref: View, tile: Array) -> None:
        self.scatter(self._rectangle(ref, ref.shape, tile.shape), [tile.astype(ref.dtype)])

    def load_pairs(self, ref: View, rows: int) -> tuple[Array, Array]:
        even, odd = self.gather(self._rectangle(ref, (rows, ref.shape[1] // 2), ways=2))
        return even, odd

    def store_pairs(self, ref: View, even: Array, odd: Array) -> None:
        access = self._rectangle(ref, (ref.shape[0], ref.shape[1] // 2), even.shape, ways=2)
        self.scatter(access, [even.astype(ref.dtype), odd.astype(ref.dtype)])

    def load_rows(self, ref: View, first: Scalar, end: Scalar, rows: int) -> Array:
        return self.gather(self._merged_rows(ref, first, end, self.padded((rows, ref.shape[-1]))))[0]

    def store_rows(self, ref: View, first: Scalar, end: Scalar, tile: Array) -> None:
        self.scatter(self._merged_rows(ref, first, end, tile.shape), [tile.astype(ref.dtype)])

    def load_listed(self, ref: View, rows: Listed, width: int | None = None) -> Array:
        width = width or ref.shape[1]
        return self.gather(self.listed(ref, rows, self.padded((rows.count, width)), width))[0]

    def store_listed(self, ref: View, rows: Listed, tile: Array) -> None:
        self.scatter(self.listed(ref, rows, tile.shape), [tile.astype(ref.dtype)])

    def load_at(self, vector: Ref, index: Array, valid: Array) -> Array:
        return self.gather(Access(vector, (1, index.shape[1]), (index,), valid, run=1, ways=1))[0]

    def store_at(self, vector: Ref, index: Array, values: Scalar, valid: Array) -> None:
        self.scatter(Access(vector, (1, index.shape[1]), (index,), valid, run=1, ways=1), [jnp.int32(values)])

    def update_where(self, ref: View, chosen: Array, change: Callable[[Array], Array]) -> None:
        whole = self._rectangle(ref, ref.shape)
        access = whole._replace(mask=chosen if whole.mask is None else chosen & whole.mask, run=1, remote=True)
        self.scatter(access, [change(self.gather(access)[0].astype(jnp.float32)).astype(ref.dtype)])

    def listed(self, view: View, rows: Listed, tile: Sequence[int], width: int = 0) -> Access:
        """Where the listed rows of a view lie."""
        place = iota(tile, 0)
        in_list = place < rows.length if rows.overhangs or rows.count < tile[0] else None
        entry = rows.first + place
        if rows.table is not None:
            [entry] = self.gather(Access(rows.table, (tile[0], tile[1]), (entry,), in_list, run=1, ways=1))
        row, named = rows.row(entry)
        return _access(view, tile, (row,), [named if in_list is None else named & in_list], width)

    def _rectangle(self, view: View, shape: Sequence[int], tile: Sequence[int] = (), ways: int = 1) -> Access:
        """A two-dimensional view, broadcast to `shape`, as the top left of a tile."""
        tile = tile or self.padded(shape)
        row = iota(tile, 0)
        conditions = [row < shape[0]] if shape[0] < tile[0] else []
        return _access(view, tile, (row if view.shape[0] == shape[0] else 0,), conditions, shape[1], ways)

    def _merged_rows(self, view: View, first: Scalar, end: Scalar, tile: Sequence[int]) -> Access:
        row, group = first + iota(tile, 0), view.shape[1]
        # Mosaic GPU cannot compile an index tile that folds to a constant, as the remainder by 1 would.
        return _access(view, tile, (divide(row, group), lax.rem(row, group)) if group > 1 else (row, 0), [row < end])


def _access(
    view: View, tile: Sequence[int], rows: Sequence[Scalar], conditions: list[Any], width: int = 0, ways: int = 1
) -> Access:
    """Index the view's last axis by the tile's first `width` columns, and its other axes by `rows`."""
    column, last = iota(tile, 1), view.axes[-1]
    width = width or view.shape[-1]
    if width < tile[1]:
        conditions = [*conditions, column < width]
    broadcast = view.shape[-1] != width * ways
    offsets = iter((*rows, 0 if broadcast else column * ways if ways > 1 else column))
    index = tuple(axis.start if axis.size is None else axis.start + next(offsets) for axis in view.axes)
    conditions = conditions + [i < axis.stop for i, axis in zip(index, view.axes, strict=True) if axis.stop is not None]
    mask = None
    if conditions:
        mask = jnp.broadcast_to(functools.reduce(operator.and_, conditions), tile)
    run = math.gcd(view.ref.shape[-1], last.multiple, view.shape[-1], 16 // view.dtype.itemsize)
    return Access(view.ref, (tile[0], tile[1]), index, mask, run, ways)
