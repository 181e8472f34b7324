"""The quantizers' tiles on a TPU or a CPU, where a program has whole rows.

Neither can gather or scatter bytes in a kernel. So the kernel takes and gives plain matrices, which XLA rearranges.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl

from ...interop.formats import FP8
from ..targets.base import Block, Program, Ref, Target, iota
from ..targets.exact import Exact
from ..targets.lanes import Reduction
from .epilogue import Body, Job, Operands, Outputs, Tile, neutral, swizzled


class _BlockedTile(Tile):
    """A lane has the columns of one byte of codes. New scales have a column for each group."""

    def __init__(self, target: Target, p: Program, job: Job, refs: Sequence[Ref]) -> None:
        self.p, self.exact, self.job = p, Exact(target, p), job
        self.operands, self.outputs = Operands(*refs[: len(Operands._fields)]), Outputs(*refs[len(Operands._fields) :])
        self.ways = job.form.element.per_byte
        self.rows, self.lanes = self.outputs.codes.shape
        self.span = (job.group or job.width) // self.ways
        self.groups = pl.cdiv(self.lanes, self.span)

    def load(self, ref: Ref, start: int = 0, step: int = 1) -> list[Array]:
        width, ways = self.job.width * step, self.ways * step
        values = self.p.load(ref.at[:, pl.ds(start, width)], (self.rows, width)).astype(jnp.float32)
        return [values] if ways == 1 else [values.reshape(self.rows, -1, ways)[:, :, way] for way in range(ways)]

    def store(self, ref: Ref, ways: Sequence[Array]) -> None:
        whole = ways[0] if len(ways) == 1 else jnp.concatenate([way[:, :, None] for way in ways], 2).reshape(ref.shape)
        self.p.store(ref, whole)

    def reduce(self, kind: Reduction, lanes: Array) -> Array:
        if self.groups == 1:
            return getattr(jnp, kind)(lanes, 1, keepdims=True)
        if missing := self.groups * self.span - self.lanes:
            lanes = jnp.concatenate([lanes, jnp.full((self.rows, missing), neutral(kind))], 1)
        return getattr(jnp, kind)(lanes.reshape(self.rows, self.groups, self.span), 2)

    def spread(self, groups: Array) -> Array:
        runs = jnp.broadcast_to(groups[:, :, None], (self.rows, self.groups, self.span))
        return runs.reshape(self.rows, -1)[:, : self.lanes]

    def load_blocks(self, ref: Ref) -> Array:
        return self.p.load(ref, (self.rows, self.lanes))

    def load_number(self, ref: Ref) -> Array:
        return self.p.load(ref, (self.rows, self.groups))

    def load_maximum(self, ref: Ref) -> Array:
        return jnp.full((self.rows, 1), jnp.max(self.p.load(ref)))

    def store_groups(self, ref: Ref, groups: Array) -> None:
        self.p.store(ref, groups)


def run(target: Target, job: Job, body: Body, operands: Operands, buffers: Outputs) -> list[Array | None]:
    """Run `body` on every tile, and return the results as matrices."""
    form, rows, offsets = job.form, job.experts * job.rows, operands.offsets
    tile_rows, row = target.rows_per_program(rows, job.width), np.arange(rows, dtype=np.int32)
    owner, wanted = None, None
    if offsets is not None:
        owner = jnp.sum(offsets[1:-1] <= row[:, None], 1)
        wanted = (offsets[0] <= row) & (row < offsets[-1])
    if job.counts is not None:
        wanted = (
            (np.arange(job.rows) // (job.rows_per_count or 1) < job.counts[:, None]) & (job.rows_per_count > 0)
        ).ravel()

    def for_each_lane(blocks: Array | None) -> Array | None:
        if blocks is not None and form.rows:
            blocks = blocks[row // form.rows]
        if blocks is not None and form.columns:
            blocks = blocks[:, np.arange(0, job.width, form.element.per_byte) // form.columns]
        return blocks

    def for_each_row(numbers: Array | None) -> Array | None:
        return None if numbers is None else (numbers if owner is None else numbers[owner])[:, None]

    def block(array: Any) -> Block | None:
        if array is not None and array.shape[0] == 1:
            return Block(array, array.shape, lambda _: (0, 0))
        return None if array is None else Block(array, (tile_rows, array.shape[1]), lambda i: (i, 0))

    def plain(result: Any, columns: int) -> Any:
        return result and jax.ShapeDtypeStruct((rows, columns), jnp.uint8 if result.dtype == FP8 else result.dtype)

    def kernel(p: Program, *refs: Ref) -> None:
        body(_BlockedTile(target, p, job, refs))

    kernel.__name__ = body.__name__
    inputs = Operands(
        operands.x.reshape(rows, operands.x.shape[-1]),
        operands.weight,
        for_each_lane(operands.scales),
        for_each_lane(operands.zeros),
        for_each_row(operands.global_scale),
        for_each_row(operands.max_amax),
        for_each_row(operands.max_scale),
        maxima=operands.maxima,
    )
    _, groups = form.scales_shape(rows, job.width)
    outputs = [*map(plain, job.results, (job.width // form.element.per_byte, groups, groups)), buffers.residual]
    codes, scales, zeros, residual = target.launch(
        kernel,
        grid=(pl.cdiv(rows, tile_rows),),
        tile=(tile_rows, job.width),
        inputs=[*map(block, inputs)],
        outputs=[*map(block, outputs)],
    )
    if scales is not None:
        scales = _laid_out(job, scales, buffers.scales, operands, owner, wanted)
    return [_merged(codes, buffers.codes, wanted), scales, zeros, residual]


def maxima(target: Target, job: Job, x: Array) -> Array:
    """The largest magnitudes of some parts that cover `x`."""
    tile_rows = target.rows_per_program(*x.shape)
    programs = pl.cdiv(job.rows, tile_rows)

    def maxima_kernel(p: Program, x: Ref, maxima: Ref) -> None:
        exists = p.ids[0] * tile_rows + iota(x.shape, 0) < job.rows
        maxima[p.ids[0]] = jnp.max(jnp.where(exists, jnp.abs(p.load(x).astype(jnp.float32)), 0))

    [result] = target.launch(
        maxima_kernel,
        grid=(programs,),
        tile=(tile_rows, job.width),
        inputs=[Block(x, (tile_rows, job.width), lambda i: (i, 0))],
        scalar_outputs=[jax.ShapeDtypeStruct((programs,), jnp.float32)],
    )
    return result


def _laid_out(
    job: Job, scales: Array, buffer: Array | None, operands: Operands, owner: Array | None, wanted: Array | None
) -> Array:
    assert job.results[1]
    _, groups = job.form.padded_scales_shape(1, job.width)
    if job.form.rows is None:
        return scales[:1]
    if job.form.layout != "swizzled":
        scales = jnp.pad(scales, ((0, 0), (0, groups - scales.shape[1])))
        return _merged(scales, buffer if job.unused_scale is None else jnp.full_like(scales, job.unused_scale), wanted)
    row, group = jnp.indices(scales.shape)
    whole = jnp.zeros(job.results[1].shape, jnp.uint8)
    if owner is None or wanted is None:
        return whole.at[swizzled(row, group, groups)].set(scales)
    line, place = swizzled(row - operands.offsets[owner, None], group, groups)
    line = jnp.where(wanted[:, None], line + operands.scale_offsets[owner, None], -1)
    whole = whole if buffer is None else buffer.view(jnp.uint8)
    return whole.at[line, place].set(scales, mode="drop", wrap_negative_indices=False)


def _merged(new: Array, buffer: Array | None, wanted: Array | None) -> Array:
    """The `wanted` rows of `new`, among those of `buffer`."""
    if buffer is None or wanted is None:
        return new
    return jnp.where(wanted[:, None], new, buffer.view(new.dtype).reshape(new.shape))
