"""The product of blocks of routes, for Hopper's copy engine and tensor cores. `docs/kernels.md` has the schedule."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ...interop.matmul_plan import tiles_per_item
from ..targets import mosaic_rows
from ..targets.base import Block, Listed, Ref, divide
from ..targets.mosaic import WARPGROUP_AXIS, MosaicGpu, MosaicProgram, swizzled
from .projection import Blocks, Projection, locate

WGMMA_ROWS = 64
_SHARED_BYTES, _MAX_STAGES = 225 * 1024, 8
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 56, 224


class Tiling(NamedTuple):
    """Launch settings: the rows of weights in a tile (both parts of a gate), a stage's inputs, and an item's tiles."""

    outputs: int
    depth: int
    tiles: int


def supports(job: Projection) -> bool:
    """The copy engine moves 16-bit weights in tiles of 8 rows by 128 bytes."""
    dtype = job.weights.dtype
    return job.x.dtype == dtype and dtype.itemsize == 2 and job.inputs % 64 == 0 and job.width % 8 == 0


def block_size(routes_per_expert: float) -> int:
    """64 routes for each consumer warpgroup."""
    return WGMMA_ROWS if routes_per_expert <= 64 else 2 * WGMMA_ROWS


def choose_tiling(job: Projection, blocks: Blocks, processors: int) -> Tiling:
    """The widest tile that leaves work for every processor. A narrow one goes deeper, to keep as much in flight."""
    likely_blocks = min(blocks.most(job), len(job.weights) + job.out.shape[0] // blocks.size)
    all_outputs, large = job.weights.shape[1], blocks.size > WGMMA_ROWS
    outputs = 256 if large else 128
    while outputs > 16 * job.parts and (
        likely_blocks * all_outputs < outputs * processors or outputs >= 2 * all_outputs
    ):
        outputs //= 2
    depth = math.gcd(job.inputs, 64 if large else 128 if outputs > 32 else 256)
    column_tiles = pl.cdiv(all_outputs, outputs)
    most_tiles = min(3072 // job.inputs, 8) if large else 1
    return Tiling(outputs, depth, tiles_per_item(column_tiles, most_tiles, likely_blocks, processors))


def project(target: MosaicGpu, job: Projection, blocks: Blocks) -> Array:
    """Run `job` with a producer warpgroup that fetches for one or two consumers."""
    tiling = choose_tiling(job, blocks, target.processors)
    rows, depth, columns = blocks.size, tiling.depth, tiling.outputs // job.parts
    consumers, column_tiles, steps = rows // WGMMA_ROWS, pl.cdiv(job.width, columns), job.inputs // depth
    across = column_tiles // tiling.tiles
    # Bound by memory, programs stay and take turns at the items, so that loads never pause. Bound by the tensor cores,
    # each takes one item: turn by turn they would drift apart, and stop sharing what is in L2.
    programs = min(blocks.most(job) * across, target.processors) if consumers == 1 else blocks.most(job) * across
    stages = min(_SHARED_BYTES // (2 * depth * (rows + tiling.outputs)), _MAX_STAGES)

    def blocks_kernel(p: MosaicProgram, routes: Ref, experts: Ref, used: Ref, x: Ref, weights: Ref, *refs: Ref) -> None:
        bias, factors, addend, out = refs
        blocks_used = blocks.most(job) if used is None else divide(used[0], rows)

        def each_tile(prepare: Callable[[Listed, Array], Callable[[Array, Array], None]]) -> None:
            """Call `prepare(routes, expert)` for each item, and its result with each tile's first step and place."""

            @pl.loop(0, divide(blocks_used * across - p.ids[0] + programs - 1, programs))
            def _(turn: Array) -> None:
                block, place = locate(p.ids[0] + turn * programs, blocks_used, across)
                expert = jnp.int32(0) if experts is None else experts[block]
                visit = prepare(Listed(routes, block * rows, rows, job.out.shape[0]), expert)

                @pl.loop(0, tiling.tiles)
                def _(tile: Array) -> None:
                    visit((turn * tiling.tiles + tile) * steps, place * tiling.tiles + tile)

        def assign_roles(x_ring: Ref, weight_ring: Ref, arrived: Ref, released: Ref) -> None:
            role = lax.axis_index(WARPGROUP_AXIS)

            def produce(listed: Listed, expert: Array) -> Callable[[Array, Array], None]:
                copy_rows = mosaic_rows.row_copier(x, listed._replace(divisor=job.divisor), depth)

                def fetch(before: Array, column_tile: Array) -> None:
                    @pl.loop(0, steps)
                    def _(step: Array) -> None:
                        slot = lax.rem(before + step, stages)
                        pl.when(before + step >= stages)(lambda: plgpu.barrier_wait(released.at[slot]))
                        for part in range(job.parts):
                            source = job.part(weights.ref.at[expert], part)
                            plgpu.copy_gmem_to_smem(
                                source.at[pl.ds(column_tile * columns, columns), pl.ds(step * depth, depth)],
                                weight_ring.at[slot, pl.ds(part * columns, columns)],
                                arrived.at[slot],
                            )
                        copy_rows(step * depth, x_ring, arrived, slot)

                return fetch

            def release(step: Array) -> None:
                plgpu.barrier_arrive(released.at[lax.rem(step, stages)])

            def multiply(before: Array, total: Ref) -> Array:
                @pl.loop(0, steps)
                def _(step: Array) -> None:
                    slot = lax.rem(before + step, stages)
                    plgpu.barrier_wait(arrived.at[slot])
                    mosaic_rows.order_after_copies()
                    own_rows = x_ring.at[slot, pl.ds(role * WGMMA_ROWS, WGMMA_ROWS)]
                    plgpu.wgmma(total, own_rows, weight_ring.at[slot].transpose((1, 0)))
                    plgpu.wgmma_wait(1)
                    pl.when(step > 0)(lambda: release(before + step - 1))

                sums = total[...]
                release(before + steps - 1)
                return sums

            def pass_over(before: Array, column_tile: Array) -> None:
                @pl.loop(0, steps)
                def _(step: Array) -> None:
                    plgpu.barrier_wait(arrived.at[lax.rem(before + step, stages)])
                    release(before + step)

            def consume(listed: Listed, expert: Array) -> Callable[[Array, Array], None]:
                listed = listed._replace(first=listed.first + role * WGMMA_ROWS, count=WGMMA_ROWS)
                factor = None if factors is None else p.load_listed(factors, listed, columns)
                store = mosaic_rows.row_storer(out, listed, columns)

                def compute(before: Array, column_tile: Array) -> None:
                    total = plgpu.WGMMAAccumulatorRef((WGMMA_ROWS, tiling.outputs), jnp.float32)
                    sums = pl.run_scoped(functools.partial(multiply, before), total)
                    result = job.finish(
                        [sums[:, part * columns : (part + 1) * columns] for part in range(job.parts)],
                        None if bias is None else job.load_bias(p, bias.at[expert], column_tile, (WGMMA_ROWS, columns)),
                        factor,
                    )
                    if addend is not None:
                        in_tile = addend.at[:, pl.ds(column_tile * columns, columns)]
                        result += p.load_listed(in_tile, listed).astype(jnp.float32)
                    store(column_tile * columns, result)

                if consumers == 1:
                    return compute
                # An expert's last block is often half padding, which then leaves the tensor cores alone.
                _, has_rows = listed.row(listed.entry(0))
                return functools.partial(lax.cond, has_rows, compute, pass_over)

            @pl.when(role < consumers)
            def _() -> None:
                if consumers > 1:
                    plgpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")
                each_tile(consume)

            @pl.when(role == consumers)
            def _() -> None:
                if consumers > 1:
                    plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")
                each_tile(produce)
                mosaic_rows.finish_copies()

        pl.run_scoped(
            assign_roles,
            swizzled((stages, rows, depth), x.dtype),
            swizzled((stages, tiling.outputs, depth), x.dtype),
            plgpu.Barrier(num_arrivals=job.parts + 1, num_barriers=stages),
            plgpu.Barrier(num_arrivals=consumers, num_barriers=stages),
            collective_axes=WARPGROUP_AXIS,
        )

    factors = None if job.factors is None else job.factors.reshape(-1, 1)
    inputs = (job.x, job.in_parts(job.weights), job.bias_rows(), factors, job.addend)
    [out] = dataclasses.replace(target, warpgroups=consumers + 1).launch(
        blocks_kernel,
        grid=(programs,),
        tile=None,
        scalars=[blocks.routes, blocks.experts, blocks.used],
        inputs=[None if array is None else Block(array) for array in inputs],
        outputs=[Block(job.out)],
    )
    return out
