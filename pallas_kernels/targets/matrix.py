"""A float32 matrix that stays in registers, and meets vectors along both of its axes.

A vector is a tile of one row, in a launch whose tile is `LIST`. On Hopper each thread has its own elements of a vector,
so that nothing is computed twice, and vectors reach the matrix's layout through shared memory.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from .base import Program, Ref, iota, spread
from .gpu import Access, GpuProgram
from .mosaic import MosaicProgram
from .mosaic_memory import element_of, operands_of, pointer_to, runs_of, vector_of

# Eight lanes take a whole cache line of a row, and sum that row in three shuffles.
_RUN_BYTES, _LINE_BYTES = 16, 128

# The index of one of a thread's registers. It starts with the row and column of the layout's unit tile.
type _Register = tuple[int, ...]


class Matrix:
    """The tile for a two-dimensional ref in main memory, and for others of its shape and dtype."""

    def __init__(self, p: Program, like: Ref) -> None:
        self.p, self.shape = p, p.padded(like.shape) if isinstance(p, GpuProgram) else like.shape

    @staticmethod
    def of(p: Program, like: Ref) -> "Matrix":
        """The target's own kind."""
        return _Exchanged(p, like) if isinstance(p, MosaicProgram) else Matrix(p, like)

    def load(self, ref: Ref) -> Array:
        """Read and widen."""
        return self.p.fetch(ref, ref.shape).astype(jnp.float32)

    def store(self, ref: Ref, tile: Array) -> None:
        """Round and write."""
        self.p.fill(ref, functools.partial(self.p.store, tile=tile))

    def spread(self, across: Sequence[Array], down: Sequence[Array] = ()) -> list[Array]:
        """Tiles whose every row is a vector of `across`, then those whose every column is one of `down`."""
        return [jnp.broadcast_to(vector, self.shape) for vector in (*across, *(vector.T for vector in down))]

    def row_sums(self, tile: Array) -> Array:
        """As a vector."""
        return jnp.sum(tile, 1)[None]


class _Exchanged(Matrix):
    p: MosaicProgram

    def __init__(self, p: MosaicProgram, like: Ref) -> None:
        itemsize = like.dtype.itemsize
        super().__init__(_Evenly(p.ids, (128, _LINE_BYTES // itemsize), _RUN_BYTES // itemsize), like)
        self._vectors = p

    def spread(self, across: Sequence[Array], down: Sequence[Array] = ()) -> list[Array]:
        given = [_Laid(vector, iota(vector.shape, 1), 1) for vector in (*across, *down)]
        axes = [1] * len(across) + [0] * len(down)
        return _exchange(self._vectors, given, self.p, [(iota(self.shape, axis), axis) for axis in axes])

    def row_sums(self, tile: Array) -> Array:
        rows, place = self.shape[0], iota(self._vectors.padded((1, self.shape[0])), 1)
        sums = _Laid(spread(jnp.sum(tile, 1), tile), iota(self.shape, 0), 0)
        [vector] = _exchange(self.p, [sums], self._vectors, [(jnp.minimum(place, rows - 1), 1)])
        return vector if rows == place.size else jnp.where(place < rows, vector, 0)


class _Evenly(MosaicProgram):
    """Reaches all of an unmasked rectangle from one address. With one for each register, a state would spill."""

    def gather(self, access: Access) -> Sequence[Array]:
        if not self._is_even(access):
            return super().gather(access)
        where, types = operands_of(access, self.layout)
        result = plgpu.ShapeDtypeStruct(access.shape, access.ref.dtype, layout=self.layout)

        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), types), return_type=result)
        def load(_: Any, ref: ir.Value, where: Any) -> mgpu.FragmentedArray:
            run, pointer = ir.VectorType.get((access.run,), ref.type.element_type), self._pointers(access, ref, where)
            return _tile(self, access.shape, lambda register: llvm.load(run, pointer(register), alignment=_RUN_BYTES))

        return [load(access.ref, where)]

    def scatter(self, access: Access, tiles: Sequence[Array]) -> None:
        if not self._is_even(access):
            return super().scatter(access, tiles)
        where, types = operands_of(access, self.layout)

        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), types, self.layout))
        def store(_: Any, ref: ir.Value, where: Any, tile: mgpu.FragmentedArray) -> None:
            pointer = self._pointers(access, ref, where)
            for register, run in np.ndenumerate(tile.registers):
                llvm.store(run, pointer(register), alignment=_RUN_BYTES)

        return store(access.ref, where, *tiles)

    def _is_even(self, access: Access) -> bool:
        return access.mask is None and access.run * access.ref.dtype.itemsize == _RUN_BYTES

    def _pointers(self, access: Access, ref: ir.Value, where: Any) -> Callable[[_Register], ir.Value]:
        fragments, (down, across) = self.layout.to_mgpu(), self.padded((1, 1))
        [(offset, _, _)] = runs_of(access, fragments, ref, where, (0,) * len(fragments.registers_shape(access.shape)))
        first, down = pointer_to(ref, offset), down * access.ref.shape[-1]
        return lambda at: mgpu.utils.getelementptr(first, [at[0] * down + at[1] * across], ref.type.element_type)


class _Laid(NamedTuple):
    """A tile that holds a vector along one axis, and each element's place in that vector."""

    tile: Array
    places: Array
    axis: int


def _exchange(
    source: MosaicProgram, given: Sequence[_Laid], destination: MosaicProgram, wanted: Sequence[tuple[Array, int]]
) -> list[Array]:
    """Lay each vector out anew, through shared memory. `wanted` has its new places and axis."""
    pitch = max(max(tile.shape) for tile in (*(laid.tile for laid in given), *(places for places, _ in wanted)))
    results = [plgpu.ShapeDtypeStruct(places.shape, jnp.float32, layout=destination.layout) for places, _ in wanted]
    layouts = ([source.layout] * len(given), [source.layout] * len(given), [destination.layout] * len(given))

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), *layouts), return_type=results)
    def through(_: Any, scratch: ir.Value, tiles: list[Any], old: list[Any], new: list[Any]) -> list[Any]:
        def pointers(vector: int, places: Any, axis: int) -> Iterator[tuple[_Register, ir.Value]]:
            """For the first of the registers that hold the same elements."""
            for register in np.ndindex(places.registers.shape):
                if register[1 - axis] == 0:
                    place = element_of(places, register, 0)
                    yield register, pointer_to(scratch, arith.addi(place, mgpu.c(vector * pitch, place.type)))

        def read(vector: int, places: Any, axis: int) -> mgpu.FragmentedArray:
            length, f32 = places.layout.vector_length, ir.F32Type.get()
            runs = [
                llvm.load(ir.VectorType.get((length,), f32), pointer, alignment=min(4 * length, _RUN_BYTES))
                if axis == 1
                else vector_of([llvm.load(f32, pointer)] * length)
                for _, pointer in pointers(vector, places, axis)
            ]
            return _tile(destination, places.shape, lambda register: runs[register[axis]])

        for vector, tile in enumerate(tiles):
            for register, pointer in pointers(vector, old[vector], given[vector].axis):
                llvm.store(element_of(tile, register, 0), pointer)
        mgpu.warpgroup_barrier()
        loaded = [read(vector, places, wanted[vector][1]) for vector, places in enumerate(new)]
        # The next exchange is given the same memory.
        mgpu.warpgroup_barrier()
        return loaded

    operands = ([each.tile for each in given], [each.places for each in given], [places for places, _ in wanted])
    return pl.run_scoped(lambda scratch: through(scratch, *operands), plgpu.SMEM((len(given) * pitch,), jnp.float32))


def _tile(p: MosaicProgram, shape: tuple[int, ...], make: Callable[[_Register], ir.Value]) -> mgpu.FragmentedArray:
    fragments = p.layout.to_mgpu()
    registers = np.empty(fragments.registers_shape(shape), object)
    for register in np.ndindex(registers.shape):
        registers[register] = make(register)
    return mgpu.FragmentedArray(_registers=registers, _layout=fragments, _is_signed=None)
