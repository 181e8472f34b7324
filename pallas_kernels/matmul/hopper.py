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

from ...interop.decoding_plan import Plan
from ...interop.matmul_plan import tiles_per_item
from ..targets import mosaic_rows
from ..targets.base import Block, Listed, Ref, divide, iota
from ..targets.mosaic import WARPGROUP_AXIS, MosaicGpu, MosaicProgram, swizzled
from .decoding import IndexedRows, Rows, decoded, operands, rescaled, scales_of
from .projection import Blocks, Projection, locate

WGMMA_ROWS = 64
_SHARED_BYTES, _MAX_STAGES = 225 * 1024, 8
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 56, 224
_DECODED_RUN = 32  # A thread's adjacent codes: 16 bytes of 4-bit ones.


class Tiling(NamedTuple):
    """Launch settings: the rows of weights in a tile (both parts of a gate), a stage's inputs, and an item's tiles."""

    outputs: int
    depth: int
    tiles: int


def supports(job: Projection) -> bool:
    """The tensor cores read operands of 8 or 16 bits, in tiles of 8 rows by 128 bytes."""
    if job.quantization:
        return job.width % 8 == 0 and _plan(job) is not None
    dtype = job.weights.dtype
    return job.x.dtype == dtype and dtype.itemsize == 2 and job.inputs % 64 == 0 and job.width % 8 == 0


def _plan(job: Projection) -> Plan | None:
    """The narrowest plan whose sums and steps are whole tiles, if there is one."""
    plans = (job.quantization.plan("8-bit"), job.quantization.plan("bfloat16")) if job.quantization else ()
    fits = (plan for plan in plans if plan.itemsize <= 2 and math.gcd(job.inputs, plan.step) * plan.itemsize % 128 == 0)
    return next(fits, None)


def _decodes(plan: Plan | None) -> tuple[bool, bool]:
    """Whether the producer's threads decode `x`, and the weights."""
    return bool(plan and plan.x and not plan.x.as_stored), bool(plan and not plan.weights.as_stored)


def block_size(routes_per_expert: float) -> int:
    """64 routes for each consumer warpgroup."""
    return WGMMA_ROWS if routes_per_expert <= 64 else 2 * WGMMA_ROWS


def choose_tiling(job: Projection, blocks: Blocks, processors: int) -> Tiling:
    """The widest tile that leaves work for every processor. A narrow one goes deeper, to keep as much in flight."""
    likely_blocks = min(blocks.most(job), len(job.weights) + job.out.shape[0] // blocks.size)
    all_outputs, large = job.weights.shape[1], blocks.size > WGMMA_ROWS
    plan = _plan(job)
    # Decoding and partial sums both take registers from the accumulator.
    outputs = 256 if large and not (plan and (plan.step or any(_decodes(plan)))) else 128
    while outputs > 16 * job.parts and (
        likely_blocks * all_outputs < outputs * processors or outputs >= 2 * all_outputs
    ):
        outputs //= 2
    depth = math.gcd(job.inputs, 64 if large else 128 if outputs > 32 else 256)
    if plan:
        depth = plan.step or math.gcd(job.inputs, 128 if large or outputs > 64 else 256)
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
    plan = _plan(job)
    (decodes_x, decodes_weights), dtype = _decodes(plan), jnp.dtype(plan.dtype if plan else job.x.dtype)
    decodes = decodes_x or decodes_weights
    stages = min(_SHARED_BYTES // (dtype.itemsize * depth * (rows + tiling.outputs)), _MAX_STAGES)

    def blocks_kernel(p: MosaicProgram, routes: Ref, experts: Ref, used: Ref, x: Ref, weights: Ref, *refs: Ref) -> None:
        bias, factors, addend, *scalings, out = refs
        if plan:
            left, right = operands(plan, x, weights, scalings)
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
                listed = listed._replace(divisor=job.divisor)
                x_decoder, decoder = (MosaicProgram((), (size, depth), _DECODED_RUN) for size in (rows, columns))
                if decodes_x:
                    x_rows = IndexedRows.listed(x_decoder, job.inputs, x, listed, (rows, depth))
                else:
                    copy_rows = mosaic_rows.row_copier(x, listed, depth)

                def decode(column_tile: Array, start: Array, slot: Array) -> None:
                    if decodes_x:
                        mosaic_rows.stage(x_decoder, x_ring, slot * rows, decoded(left, x_rows, start, (rows, depth)))
                    for part in range(job.parts if decodes_weights else 0):
                        outputs = job.outputs(decoder, expert, part, column_tile * columns + iota((columns, depth), 0))
                        tile = decoded(right, outputs, start, (columns, depth))
                        mosaic_rows.stage(decoder, weight_ring, slot * tiling.outputs + part * columns, tile)
                    plgpu.commit_smem()
                    plgpu.barrier_arrive(arrived.at[slot])

                def fetch(before: Array, column_tile: Array) -> None:
                    @pl.loop(0, steps)
                    def _(step: Array) -> None:
                        slot = lax.rem(before + step, stages)
                        pl.when(before + step >= stages)(lambda: plgpu.barrier_wait(released.at[slot]))
                        for part in range(0 if decodes_weights else job.parts):
                            source = job.part(weights.ref.at[expert], part)
                            plgpu.copy_gmem_to_smem(
                                source.at[pl.ds(column_tile * columns, columns), pl.ds(step * depth, depth)],
                                weight_ring.at[slot, pl.ds(part * columns, columns)],
                                arrived.at[slot],
                            )
                        if not decodes_x:
                            copy_rows(step * depth, x_ring, arrived, slot)
                        if decodes:
                            decode(column_tile, step * depth, slot)

                return fetch

            def release(step: Array) -> None:
                plgpu.barrier_arrive(released.at[lax.rem(step, stages)])

            def start_product(step: Array, total: Ref) -> None:
                slot = lax.rem(step, stages)
                plgpu.barrier_wait(arrived.at[slot])
                mosaic_rows.order_after_copies()
                own_rows = x_ring.at[slot, pl.ds(role * WGMMA_ROWS, WGMMA_ROWS)]
                plgpu.wgmma(total, own_rows, weight_ring.at[slot].transpose((1, 0)))

            def multiply(before: Array, count: int = steps) -> list[Array]:
                """Each part's sums over `count` steps."""

                def into(total: Ref) -> Array:
                    @pl.loop(0, count)
                    def _(step: Array) -> None:
                        start_product(before + step, total)
                        plgpu.wgmma_wait(1)
                        pl.when(step > 0)(lambda: release(before + step - 1))

                    sums = total[...]
                    release(before + count - 1)
                    return sums

                total = plgpu.WGMMAAccumulatorRef(
                    (WGMMA_ROWS, tiling.outputs), jnp.int32 if dtype == "int8" else jnp.float32
                )
                sums = pl.run_scoped(into, total)
                return [sums[:, part * columns : (part + 1) * columns] for part in range(job.parts)]

            def multiply_codes(plan: Plan, x_rows: Rows, expert: Array, before: Array, first: Array) -> list[Array]:
                shape, parts = (WGMMA_ROWS, columns), range(job.parts)
                outputs = [job.outputs(p, expert, part, first + iota(shape, 1)) for part in parts]
                # A part that lies in one block of weights has one scale a step.
                is_aligned = job.parts == 1 or (job.width % columns == 0 and not job.interleaved)
                in_one_block = is_aligned and plan.weights.rows % columns == 0
                scaled = [job.outputs(p, expert, part, first) for part in parts] if in_one_block else outputs

                def add_step(step: Array, totals: list[Array]) -> list[Array]:
                    scales = [
                        scales_of("step", [(left, x_rows), (right, part)], shape, step * depth) for part in scaled
                    ]
                    terms = zip(totals, multiply(before + step, 1), scales, strict=True)
                    return [total + sums.astype(jnp.float32) * scale for total, sums, scale in terms]

                zeros = [jnp.zeros(shape, jnp.float32)] * job.parts
                totals = lax.fori_loop(0, steps, add_step, zeros) if plan.step else multiply(before)
                return [rescaled(totals[part], left, x_rows, right, outputs[part]) for part in parts]

            def pass_over(before: Array, column_tile: Array) -> None:
                @pl.loop(0, steps)
                def _(step: Array) -> None:
                    plgpu.barrier_wait(arrived.at[lax.rem(before + step, stages)])
                    release(before + step)

            def consume(listed: Listed, expert: Array) -> Callable[[Array, Array], None]:
                listed = listed._replace(first=listed.first + role * WGMMA_ROWS, count=WGMMA_ROWS)
                factor = None if factors is None else p.load_listed(factors, listed, columns)
                store = mosaic_rows.row_storer(out, listed, columns)
                if plan:
                    x_rows = IndexedRows.listed(
                        p, job.inputs, x, listed._replace(divisor=job.divisor), (WGMMA_ROWS, columns)
                    )

                def compute(before: Array, column_tile: Array) -> None:
                    result = job.finish(
                        multiply_codes(plan, x_rows, expert, before, column_tile * columns)
                        if plan
                        else multiply(before),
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
                if consumers > 1 and not decodes:
                    plgpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")
                each_tile(consume)

            @pl.when(role == consumers)
            def _() -> None:
                if consumers > 1 and not decodes:
                    plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")
                each_tile(produce)
                mosaic_rows.finish_copies()

        pl.run_scoped(
            assign_roles,
            swizzled((stages, rows, depth), dtype),
            swizzled((stages, tiling.outputs, depth), dtype),
            plgpu.Barrier(
                num_arrivals=(0 if decodes_weights else job.parts) + (not decodes_x) + decodes, num_barriers=stages
            ),
            plgpu.Barrier(num_arrivals=consumers, num_barriers=stages),
            collective_axes=WARPGROUP_AXIS,
        )

    factors = None if job.factors is None else job.factors.reshape(-1, 1)
    weights = job.weights if decodes_weights else job.in_parts(job.weights)
    inputs = (job.x, weights, job.bias_rows(), factors, job.addend, *job.scalings())
    [out] = dataclasses.replace(target, warpgroups=consumers + 1).launch(
        blocks_kernel,
        grid=(programs,),
        tile=None,
        scalars=[blocks.routes, blocks.experts, blocks.used],
        inputs=[None if array is None else Block(array) for array in inputs],
        outputs=[Block(job.out)],
    )
    return out
