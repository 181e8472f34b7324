"""For bodies that chain many small products: tiles that fit any side of one, transposes, and operands used twice."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from . import mosaic_rows
from .base import Listed, Program, Ref, Scalar, iota
from .gpu import Access, GpuProgram, View
from .mosaic import MosaicProgram, swizzled
from .triton import TritonProgram

type Times = Callable[[Array], Array]

_SQUARE = (64, 64)


class _SquareMosaic(MosaicProgram):
    """Moves listed 16-bit rows 16 bytes a thread. Shared memory turns that layout into the tensor cores', and back."""

    def __init__(self, ids: Sequence[Scalar]) -> None:
        super().__init__(ids, None)
        self._mover = MosaicProgram((), _SQUARE)
        self._unit = self._mover._unit = _SQUARE

    def load_listed(self, ref: View, rows: Listed, width: int | None = None) -> Array:
        if ref.dtype.itemsize != 2 or width:
            return super().load_listed(ref, rows, width)
        tile = self._mover.load_listed(ref, rows)

        def exchange(buffer: Ref) -> Array:
            self.synchronize()
            mosaic_rows.stage(self._mover, buffer, jnp.int32(0), tile)
            self.synchronize()
            return plgpu.load(buffer, layout=self.layout)

        return pl.run_scoped(exchange, swizzled(tile.shape, tile.dtype))

    def store_listed(self, ref: View, rows: Listed, tile: Array) -> None:
        def exchange(buffer: Ref) -> None:
            buffer[...] = plgpu.layout_cast(tile.astype(ref.dtype), self.layout)
            self.synchronize()
            self._mover.store_listed(ref, rows, plgpu.load(buffer, layout=self._mover.layout, optimized=False))

        if ref.dtype.itemsize != 2:
            super().store_listed(ref, rows, tile)
        else:
            pl.run_scoped(exchange, swizzled(tile.shape, ref.dtype))


class _SquareTriton(TritonProgram):
    def padded(self, shape: Sequence[int]) -> tuple[int, int]:
        return super().padded([max(size, 16) for size in shape])


def for_products(p: Program) -> Program:
    """The same program, with both axes of a tile padded alike and far enough for the tensor cores."""
    if isinstance(p, MosaicProgram):
        return _SquareMosaic(p.ids)
    return _SquareTriton(p.ids, p._interpreted) if isinstance(p, TritonProgram) else p


def tile_shape(p: Program, rows: int, columns: int) -> tuple[int, int]:
    """That of the tile that holds so many rows and columns."""
    return p.padded((rows, columns)) if isinstance(p, GpuProgram) else (rows, columns)


def narrowed(p: Program, tile: Array, dtype: Any) -> Array:
    """`tile` in `dtype`. Hopper's compiler would convert one element at a time, and keep float32 copies."""
    return lax.optimization_barrier(tile.astype(dtype)) if isinstance(p, MosaicProgram) else tile.astype(dtype)


def holding[T](p: Program, terms: Sequence[Array], use: Callable[[Times], T], *, transposed: bool = False) -> T:
    """Call `use(times)`, where `times(a)` is `a` times the sum of `terms`. Hopper stages them only once."""
    if not isinstance(p, MosaicProgram) or terms[0].dtype == jnp.float32:
        return use(lambda a: functools.reduce(operator.add, (p.dot(a, b, transpose_b=transposed) for b in terms)))

    def staged(*buffers: Ref) -> T:
        for buffer, term in zip(buffers, terms, strict=True):
            buffer[...] = term
        plgpu.commit_smem()

        def multiply(a: Array, total: Ref) -> Array:
            for buffer in buffers:
                plgpu.wgmma(total, a, buffer.transpose((1, 0)) if transposed else buffer)
            return total[...]

        def times(a: Array) -> Array:
            total = plgpu.WGMMAAccumulatorRef((len(a), terms[0].shape[0 if transposed else 1]), jnp.float32)
            return pl.run_scoped(functools.partial(multiply, a), total)

        return use(times)

    return pl.run_scoped(staged, *(swizzled(term.shape, term.dtype) for term in terms))


def fetch_transposed(p: Program, ref: Ref) -> Array:
    """The transpose of a two-dimensional ref in main memory, in float32. A TPU transposes nothing narrower."""
    if isinstance(p, GpuProgram):
        return p.gather(_transposed(p, ref))[0].astype(jnp.float32)
    return p.fetch(ref, ref.shape).astype(jnp.float32).T


def fill_transposed(p: Program, ref: Ref, tile: Array) -> None:
    """Write what `fetch_transposed` would read."""
    if isinstance(p, GpuProgram):
        p.scatter(_transposed(p, ref), [tile.astype(ref.dtype)])
    else:
        p.fill(ref, lambda buffer: p.store(buffer, tile.T))


def _transposed(p: GpuProgram, view: View) -> Access:
    shape = p.padded(view.shape[::-1])
    offsets = iota(shape, 1), iota(shape, 0)
    remaining = iter(offsets)
    index = tuple(axis.start if axis.size is None else axis.start + next(remaining) for axis in view.axes)
    inside: list[Any] = [i < n for i, n, room in zip(offsets, view.shape, shape[::-1], strict=True) if n < room]
    inside += [i < axis.stop for i, axis in zip(index, view.axes, strict=True) if axis.stop is not None]
    return Access(view.ref, shape, index, functools.reduce(operator.and_, inside) if inside else None, run=1, ways=1)
