"""The quantizers' tiles on a GPU, where a lane may read or write any place in main memory."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ...interop.formats import FP8
from ...interop.plans.quantization import SMALL_RUN, SMALL_TILE, prefetched_row
from ..targets.base import Block, Ref, Scalar, Target, divide, iota, next_power_of_2, output_buffer
from ..targets.exact import Exact
from ..targets.gpu import Access, GpuProgram
from ..targets.lanes import Reduction, reduce_lanes
from ..targets.located import quotient_and_rest
from ..targets.mosaic import MosaicGpu
from ..targets.prefetching import prefetch_row
from .epilogue import Body, Job, Operands, Outputs, Tile, largest_magnitude, neutral, swizzled

# The elements of a tile, unless a scale or a norm needs more, and the adjacent ones that a thread of Hopper takes.
_TILE, _WAYS = 2048, 8
# The search of a whole tensor has few programs, which must keep memory busy.
_MAXIMA, _MAXIMA_TILE = 512, 8192
# With `counts`, this many programs for each processor stride over the rows, so that unused capacity costs nothing.
_COUNTED_PROGRAMS = 32
_THREADS, _WARP = 128, 32


class _Plan(NamedTuple):
    """How a matrix is cut. A tile has `rows` by `groups` runs of `group` columns, each in `span` lanes."""

    ways: int
    group: int
    span: int
    rows: int
    groups: int
    all_groups: int
    launch_tile: tuple[int, int]

    @property
    def across(self) -> int:
        return pl.cdiv(self.all_groups, self.groups)


def _plan(job: Job, elements: int, hopper: bool) -> _Plan:
    most_ways = SMALL_RUN if job.small_tiles else _WAYS
    group = job.group or (job.width if job.whole_rows else min(job.width, elements, _TILE))
    # Pallas-Triton finds its own vectors.
    ways = math.gcd(most_ways, job.width, group, job.form.columns or 0) if hopper else job.form.element.per_byte
    all_groups = job.form.padded_scales_shape(1, job.width)[1] if job.group else pl.cdiv(job.width, group)
    span = next_power_of_2(group // ways)
    groups = all_groups if job.whole_rows else min(next_power_of_2(all_groups), max(elements // (span * ways), 1))
    if groups == 1 or (hopper and span > _WARP) or not job.group:
        groups, span = 1, group // ways
    lanes = max(next_power_of_2(groups * span), 2)
    rows = max(elements // (lanes * ways), 1)
    if not hopper:
        return _Plan(ways, group, span, rows, groups, all_groups, (rows, lanes * ways))
    # A tile of one element for each thread makes that the layout.
    unit = max(_THREADS // lanes, 1), min(lanes, _THREADS)
    rows = max(min(rows, next_power_of_2(job.rows)), unit[0])
    return _Plan(ways, group, span, rows, groups, all_groups, unit)


class _GpuTile(Tile):
    """A mask is None where it would hold everywhere, and an index that would be constant is a number."""

    p: GpuProgram

    def __init__(
        self, target: Target, p: GpuProgram, job: Job, plan: _Plan, refs: Sequence[Ref], where: tuple[Any, ...]
    ) -> None:
        expert, down, across, count = where
        self.p, self.exact, self.job, self.plan = p, Exact(target, p), job, plan
        self.operands, self.outputs = Operands(*refs[: len(Operands._fields)]), Outputs(*refs[len(Operands._fields) :])
        self.shape = shape = p.padded((plan.rows, plan.groups * plan.span))
        self.span = plan.span if plan.groups > 1 else shape[1]

        lane = iota(shape, 1)
        self.place: Any = lane if plan.groups == 1 else lane & plan.span - 1 if plan.span > 1 else 0
        self.group = across * plan.groups + (lane >> plan.span.bit_length() - 1 if plan.groups > 1 else 0)
        self.lane = self.group * (plan.group // plan.ways) + self.place
        self.own_row = down * plan.rows + iota(shape, 0)
        self.row = expert * job.rows + self.own_row

        exact_rows = count is None and job.rows % plan.rows == 0 and job.form.layout != "swizzled"
        self.exists = None if exact_rows else self.own_row < (job.rows if count is None else count)
        covered = plan.across * (shape[1] // self.span) * plan.group
        self.in_row = _all(
            self.place < plan.group // plan.ways if self.span * plan.ways > plan.group else None,
            self.lane < job.width // plan.ways if covered > job.width else None,
        )
        self.wanted = self.exists
        self.owner: Scalar = 0
        if (offsets := self.operands.offsets) is not None:
            self.owner, ends = self._owner(offsets), [self._read(offsets, i) for i in (0, offsets.shape[0] - 1)]
            self.wanted = _all(self.exists, self.row >= ends[0], self.row < ends[1])

    def load(self, ref: Ref, start: int = 0, step: int = 1) -> list[Array]:
        ways, one_row = self.plan.ways * step, ref.shape[0] == 1
        index = (0 if one_row else self.row, self.lane * ways + start)
        tiles = self.p.gather(self._access(ref, index, _all(self.exists, self.in_row), ways))
        return [tile.astype(jnp.float32) for tile in tiles]

    def prefetch(self, ref: Ref) -> None:
        if self.plan.rows == 1 and (later := prefetched_row(self.job.rows, ref.shape[1] * ref.dtype.itemsize)):
            prefetch_row(self.p, ref.at[pl.ds(self.p.ids[0], 1)], later)

    def store(self, ref: Ref, ways: Sequence[Array]) -> None:
        self._write(ref, (self.row, self.lane * len(ways)), _all(self.wanted, self.in_row), ways)

    def reduce(self, kind: Reduction, lanes: Array) -> Array:
        if self.in_row is not None and self.job.rule.scales == "range":
            lanes = jnp.where(self.in_row, lanes, neutral(kind))
        return reduce_lanes(self.p, kind, lanes, self.span)

    def spread(self, groups: Array) -> Array:
        return groups

    def load_blocks(self, ref: Ref) -> Array:
        (down, across), form = ref.shape, self.job.form
        row = jnp.minimum(divide(self.row, form.rows or 1), down - 1) if down > 1 else 0
        column = jnp.minimum(divide(self.lane * self.plan.ways, form.columns or 1), across - 1) if across > 1 else 0
        return self._read(ref, row, column)

    def load_number(self, ref: Ref) -> Array:
        return self._read(ref, self.owner)

    def load_maximum(self, ref: Ref) -> Array:
        return jnp.full(self.shape, self.p.reduce("max", self.p.load(ref)))

    def store_groups(self, ref: Ref, groups: Array) -> None:
        job, row, group = self.job, self.row, self.group
        is_real = group < pl.cdiv(job.width, self.plan.group)
        if job.group is None:
            self._write(ref, (0, 0), (row == 0) & (self.lane == 0), [groups])
        elif job.form.layout != "swizzled":
            if job.form.layout == "packed":
                groups = jnp.where(jnp.broadcast_to(is_real, self.shape), groups, 0)
            self._write(ref, (row, group), _all(self.wanted, self.leads), [groups])
        else:
            # The scale of a block of zeros is 0, as the padding must be.
            stored = self.leads
            first: Scalar = 0
            if self.operands.scale_offsets is not None:
                row -= self.load_number(self.operands.offsets)
                first, stored = self.load_number(self.operands.scale_offsets), _all(stored, self.wanted, is_real)
            line, place = swizzled(row, group, self.plan.all_groups)
            line += first
            self._write(ref, (line, place), _all(stored, line >= 0, line < ref.shape[0]), [groups])

    def fill_unused(self, count: Array, scale: float) -> None:
        """Give the rows from `count` on one scale."""
        unused = _all(self.exists, self.leads, self.own_row >= count)
        self._write(self.outputs.scales, (self.row, self.group), unused, [jnp.float32(scale)])

    @property
    def leads(self) -> Array | None:
        """The first lane of each group that has a scale."""
        overhangs = self.plan.across * (self.shape[1] // self.span) > self.plan.all_groups
        return _all(
            self.place == 0 if self.span > 1 else None, self.group < self.plan.all_groups if overhangs else None
        )

    def _owner(self, offsets: Ref) -> Scalar:
        """The last expert that starts at or before each row, by bisection."""
        last = offsets.shape[0] - 2
        expert: Scalar = 0
        for bit in reversed(range(last.bit_length())):
            probe = jnp.minimum(expert + (1 << bit), last)
            expert = jnp.where(self._read(offsets, probe) <= self.row, probe, expert)
        return expert

    def _access(self, ref: Ref, index: tuple[Scalar, ...], mask: Array | None, ways: int) -> Access:
        mask = None if mask is None else jnp.broadcast_to(mask, self.shape)
        return Access(ref.ref, self.shape, index, mask, min(ways, 16 // ref.dtype.itemsize), ways)

    def _read(self, ref: Ref, *index: Scalar) -> Array:
        return self.p.gather(self._access(ref, index, None, 1))[0]

    def _write(self, ref: Ref, index: tuple[Scalar, ...], mask: Array | None, ways: Sequence[Array]) -> None:
        dtype = jnp.uint8 if ref.dtype == FP8 else ref.dtype
        self.p.scatter(self._access(ref, index, mask, len(ways)), [way.astype(dtype) for way in ways])


def run(target: Target, job: Job, body: Body, operands: Operands, buffers: Outputs) -> list[Array | None]:
    """Run `body` on every tile, and return the results as matrices."""
    plan = _plan(job, SMALL_TILE if job.small_tiles else _TILE, isinstance(target, MosaicGpu))
    # The padding of swizzled scales has programs too.
    padded = job.form.layout == "swizzled" and operands.offsets is None
    down = pl.cdiv(job.form.padded_scales_shape(job.rows, job.width)[0] if padded else job.rows, plan.rows)
    grid = (down * plan.across, 1)
    if job.counts is not None:
        programs = job.experts * plan.across
        grid = (programs, min(down, pl.cdiv(_COUNTED_PROGRAMS * target.processors, programs or 1)))

    def kernel(p: Any, counts: Ref | None, *refs: Ref) -> None:
        first, across = quotient_and_rest(p.ids[0], plan.across)
        if counts is None:
            return body(_GpuTile(target, p, job, plan, refs, (0, first, across, None)))
        count = jnp.clip(counts[first], 0, pl.cdiv(job.rows, job.rows_per_count or 1)) * job.rows_per_count
        count = jnp.minimum(count, job.rows)

        def tiles_between(start: Scalar, stop: Scalar, count: Array | None, visit: Any) -> None:
            @pl.loop(0, divide(stop - start - p.ids[1] + (grid[1] - 1), grid[1]))
            def _(step: Array) -> None:
                visit(_GpuTile(target, p, job, plan, refs, (first, start + p.ids[1] + step * grid[1], across, count)))

        tiles_between(0, divide(count + (plan.rows - 1), plan.rows), count, body)
        if (scale := job.unused_scale) is not None:
            tiles_between(divide(count, plan.rows), down, None, lambda tile: tile.fill_unused(count, scale))
        return None

    def matrix(result: Any, buffer: Array | None) -> Block:
        split = 1 if job.counts is None or operands.x.ndim == 2 else 2
        shape = math.prod(result.shape[:split]), math.prod(result.shape[split:])
        if result.dtype != FP8 or isinstance(target, MosaicGpu):
            return Block(output_buffer(buffer, shape, result.dtype))
        # Ampere lacks fp8.
        return Block(output_buffer(None if buffer is None else buffer.view(jnp.uint8), shape, jnp.uint8))

    kernel.__name__ = body.__name__
    inputs = operands._replace(x=operands.x.reshape(job.experts * job.rows, operands.x.shape[-1]))
    return target.launch(
        kernel,
        grid=grid,
        tile=plan.launch_tile,
        scalars=[job.counts],
        inputs=[None if array is None else Block(array) for array in inputs],
        outputs=[result and matrix(result, buffer) for result, buffer in zip(job.results, buffers, strict=True)],
    )


def maxima(target: Target, job: Job, x: Array) -> Array:
    """The largest magnitudes of some parts that cover `x`."""
    plan = _plan(job, _MAXIMA_TILE, isinstance(target, MosaicGpu))
    tiles = pl.cdiv(job.rows, plan.rows) * plan.across
    programs = min(tiles, _MAXIMA)

    def maxima_kernel(p: Any, x: Ref, maxima: Ref) -> None:
        refs = [*Operands(x), *Outputs(None)]

        def fold(step: Array, largest: Array) -> Array:
            down, across = quotient_and_rest(p.ids[0] + step * programs, plan.across)
            tile = _GpuTile(target, p, job, plan, refs, (0, down, across, None))
            return jnp.maximum(largest, p.reduce("max", largest_magnitude(tile.load(x))))

        maxima[p.ids[0]] = lax.fori_loop(0, divide(tiles - p.ids[0] + (programs - 1), programs), fold, jnp.float32(0))

    found = jax.ShapeDtypeStruct((programs,), jnp.float32)
    [result] = target.launch(
        maxima_kernel, grid=(programs,), tile=plan.launch_tile, inputs=[Block(x)], scalar_outputs=[found]
    )
    return result


def _all(*masks: Any) -> Array | None:
    needed = [mask for mask in masks if mask is not None and mask is not True]
    return functools.reduce(operator.and_, needed) if needed else None
