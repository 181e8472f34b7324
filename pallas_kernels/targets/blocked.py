"""The targets that bring each program's blocks to it: the TPU, and the interpreter that runs on a CPU."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from .base import Block, Launch, Listed, Program, Ref, Scalar, Target, divide, iota


class InterpretedProgram(Program):
    """Tiles are exactly their refs' size, and main memory is indexed like any other."""

    def __init__(self, ids: Sequence[Scalar]) -> None:
        self.ids = ids

    def load(self, ref: Ref, shape: tuple[int, int] | None = None) -> Array:
        return jnp.broadcast_to(ref[...], shape or ref.shape)

    def store(self, ref: Ref, tile: Array) -> None:
        ref[...] = tile[: ref.shape[0], : ref.shape[1]].astype(ref.dtype)

    def load_pairs(self, ref: Ref, rows: int) -> tuple[Array, Array]:
        pairs = self.load(ref, (rows, ref.shape[1])).astype(jnp.float32).reshape(rows, -1, 2)
        return pairs[:, :, 0], pairs[:, :, 1]

    def store_pairs(self, ref: Ref, even: Array, odd: Array) -> None:
        self.store(ref, jnp.concatenate([even[:, :, None], odd[:, :, None]], 2).reshape(ref.shape))

    def load_rows(self, ref: Ref, first: Scalar, end: Scalar, rows: int) -> Array:
        _, group, width = ref.shape

        def gather(buffer: Ref) -> Array:
            buffer[...] = jnp.zeros(buffer.shape, buffer.dtype)
            _each_group(first, end, rows, group, lambda far, near: self._copy(ref.at[far], buffer.at[near]))
            # A TPU merges axes of any size only for 32-bit elements.
            return buffer[...].astype(jnp.float32).reshape(rows, width).astype(ref.dtype)

        return pl.run_scoped(gather, pltpu.VMEM((rows // group, group, width), ref.dtype))

    def store_rows(self, ref: Ref, first: Scalar, end: Scalar, tile: Array) -> None:
        rows, (_, group, width) = len(tile), ref.shape

        def scatter(buffer: Ref) -> None:
            buffer[...] = tile[:, :width].reshape(buffer.shape).astype(ref.dtype)
            _each_group(first, end, rows, group, lambda far, near: self._copy(buffer.at[near], ref.at[far]))

        pl.run_scoped(scatter, pltpu.VMEM((rows // group, group, width), ref.dtype))

    def load_listed(self, ref: Ref, rows: Listed, width: int | None = None) -> Array:
        def gather(buffer: Ref) -> Array:
            buffer[...] = jnp.zeros(buffer.shape, buffer.dtype)
            _each_listed(rows, lambda far, near: self._copy(ref.at[far], buffer.at[near]))
            return self.load(buffer, (rows.count, width or ref.shape[1]))

        return pl.run_scoped(gather, pltpu.VMEM((rows.count, ref.shape[1]), ref.dtype))

    def store_listed(self, ref: Ref, rows: Listed, tile: Array) -> None:
        def scatter(buffer: Ref) -> None:
            self.store(buffer, tile)
            _each_listed(rows, lambda far, near: self._copy(buffer.at[near], ref.at[far]))

        pl.run_scoped(scatter, pltpu.VMEM((rows.count, ref.shape[1]), ref.dtype))

    def load_at(self, vector: Ref, index: Array, valid: Array) -> Array:
        return jnp.where(valid, jnp.take(vector[...], index, mode="clip"), 0)

    def store_at(self, vector: Ref, index: Array, values: Scalar, valid: Array) -> None:
        vector[...] = vector[...].at[jnp.where(valid, index, vector.shape[0])].set(values, mode="drop")

    def fetch(self, ref: Ref, shape: tuple[int, int]) -> Array:
        def staged(buffer: Ref) -> Array:
            self._copy(ref, buffer)
            return self.load(buffer, shape)

        return pl.run_scoped(staged, pltpu.VMEM(ref.shape, ref.dtype))

    def fill(self, ref: Ref, write: Callable[[Ref], None]) -> None:
        # A TPU has no other way. On a CPU, two partial stores would make XLA copy the whole array.
        def staged(buffer: Ref) -> None:
            write(buffer)
            self._copy(buffer, ref)

        pl.run_scoped(staged, pltpu.VMEM(ref.shape, ref.dtype))

    def _copy(self, source: Ref, destination: Ref) -> None:
        destination[...] = source[...]


class TpuProgram(InterpretedProgram):
    """Main memory is reached only by DMA, and scalar refs only by the scalar unit."""

    def load_at(self, vector: Ref, index: Array, valid: Array) -> Array:
        def gather(staged: Ref, entries: Ref) -> Array:
            staged[...] = jnp.where(valid, index, 0)
            self._copy(staged, entries)

            @pl.loop(0, _through_last(valid))
            def _(i: Array) -> None:
                entries[0, i] = vector[entries[0, i]]

            self._copy(entries, staged)
            return jnp.where(valid, staged[...], 0)

        return pl.run_scoped(gather, pltpu.VMEM(index.shape, jnp.int32), pltpu.SMEM(index.shape, jnp.int32))

    def store_at(self, vector: Ref, index: Array, values: Scalar, valid: Array) -> None:
        def scatter(staged: Ref, entries: Ref) -> None:
            staged[:1], staged[1:] = jnp.where(valid, index, -1), jnp.full_like(index, values)
            self._copy(staged, entries)

            @pl.loop(0, _through_last(valid))
            def _(i: Array) -> None:
                @pl.when((entry := entries[0, i]) >= 0)
                def _() -> None:
                    vector[entry] = entries[1, i]

        pl.run_scoped(scatter, pltpu.VMEM((2, index.size), jnp.int32), pltpu.SMEM((2, index.size), jnp.int32))

    def _copy(self, source: Ref, destination: Ref) -> None:
        pltpu.sync_copy(source, destination)


@dataclasses.dataclass(frozen=True)
class Blocked(Target):
    """`interpret` is True on a CPU, False on a TPU, and the simulator's settings for a simulated TPU."""

    interpret: Any

    is_gpu = False

    def _run(self, launch: Launch) -> Sequence[Any]:
        program = InterpretedProgram if self.interpret is True else TpuProgram
        # The interpreter writes each input block back, for which XLA copies its whole array. A view avoids that.
        viewed = [self.interpret is True and _divides(block) for block in launch.inputs]
        inputs = [Block(block.array) if view else block for block, view in zip(launch.inputs, viewed, strict=True)]

        def kernel(operands: list[Ref], old: list[Ref], results: list[Ref]) -> None:
            p = program([pl.program_id(axis) for axis in range(len(launch.grid))])
            # An output block starts out undefined, even when its array is aliased.
            for contents, i in zip(old, launch.updated, strict=True):
                if i >= len(launch.outputs):
                    pl.when(sum(p.ids) == 0)(functools.partial(p._copy, contents, results[i]))
                elif launch.outputs[i].shape is not None:
                    results[i][...] = contents[...]
            scalars, refs = operands[: len(launch.scalars)], operands[len(launch.scalars) :]
            blocks = [
                _view(ref, block, *p.ids, *scalars) if view else ref
                for ref, block, view in zip(refs, launch.inputs, viewed, strict=True)
            ]
            launch.body(p, *scalars, *blocks, *results)

        out_specs = [_spec(block) for block in launch.outputs]
        old_specs = out_specs + [pl.BlockSpec(memory_space=pl.ANY)] * len(launch.scalar_outputs)
        # Scalar memory is written back whole, so only one core may hold it.
        order = pltpu.ARBITRARY if launch.scalar_outputs else pltpu.PARALLEL
        return launch.pallas_call(
            kernel,
            grid_spec=pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=len(launch.scalars),
                grid=launch.grid,
                in_specs=[*map(_spec, inputs), *(old_specs[i] for i in launch.updated)],
                out_specs=out_specs + [pl.BlockSpec(memory_space=pltpu.SMEM)] * len(launch.scalar_outputs),
            ),
            compiler_params=pltpu.CompilerParams(dimension_semantics=[order] * len(launch.grid)),
            interpret=self.interpret,
        )


def _spec(block: Block) -> pl.BlockSpec:
    return pl.BlockSpec(memory_space=pl.ANY) if block.shape is None else pl.BlockSpec(block.shape, block.place)


def _divides(block: Block) -> bool:
    """Whether the array is cut into blocks, none of which overhangs it."""
    if block.shape is None:
        return False
    return all(length % (size or 1) == 0 for length, size in zip(block.array.shape, block.shape, strict=True))


def _view(ref: Ref, block: Block, *arguments: Any) -> Ref:
    assert block.shape and block.place
    places = zip(block.place(*arguments), block.shape, strict=True)
    return ref.at[tuple(place if size is None else pl.ds(place * size, size) for place, size in places)]


def _each_group(first: Scalar, end: Scalar, rows: int, group: int, copy: Callable[[Array, Array], None]) -> None:
    """Call `copy(index in the array, index in the tile)` for whole groups; these targets' tiles never cut one."""

    @pl.loop(0, divide(jnp.minimum(end - first, rows), group))
    def _(near: Array) -> None:
        copy(divide(first, group) + near, near)


def _each_listed(rows: Listed, copy: Callable[[Any, Any], None]) -> None:
    """Call `copy(row of the array, row of the tile)` for each entry that names a row."""

    @pl.loop(0, rows.length)
    def _(near: Array) -> None:
        far, named = rows.row(rows.entry(near))
        pl.when(named)(lambda: copy(pl.ds(far, 1), pl.ds(near, 1)))


def _through_last(valid: Array) -> Array:
    """How many of a list's entries it takes to reach the last valid one."""
    return jnp.max(jnp.where(valid, iota(valid.shape, 1) + 1, 0))
