"""The prefill kernel for Hopper's copy engine and tensor cores. `docs/kernels.md` explains the schedule."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ...interop.plans.prefill import CONSUMER_ROWS, PrefillTiling, heads_in_section, prefill_registers
from ...interop.polynomials import LOG2_E
from ..sorting.lists import indices, or_new
from ..targets import mosaic_rows
from ..targets.base import LIST, Block, Program, Ref, divide, spread
from ..targets.mosaic import WARPGROUP_AXIS, MosaicGpu, MosaicProgram, swizzled
from ..targets.mosaic_warps import WARPS
from . import producer
from .hopper import accumulate, product
from .problem import Problem, Refs
from .scores import Scoring
from .softmax import Softmax
from .streams import Stream
from .work import Work

# The ticket that follows a program's last.
_DONE = -1


class Tiles(NamedTuple):
    """Tickets and their queries on their way to the consumers. A slot has a block of `queries` for each consumer."""

    tickets: Ref
    queries: Ref
    arrived: Ref
    released: Ref

    def slot(self, tile: Array) -> Array:
        """Where a program's tile lies, counted from its first."""
        return lax.rem(tile, self.tickets.shape[0])


class Job(NamedTuple):
    """All that a program's warpgroups share. A block of values that needs clearing has `landed` before it arrives."""

    problem: Problem
    tiling: PrefillTiling
    grid: tuple[int, ...]
    refs: Refs
    tiles: Tiles
    buffers: list[tuple[Ref, ...]]
    landed: Ref
    drawn: Ref

    def work_of(self, ticket: Array) -> Work:
        """That of a ticket's place in the plan's grid."""
        problem, (programs, splits, _) = self.problem, self.grid
        section = heads_in_section(problem.plan, problem.kv_heads, problem.target.processors)
        program = rank = divide(ticket, splits)
        if section < problem.kv_heads:
            length = programs // problem.kv_heads * section
            kv_head = divide(rank, length) * section + lax.rem(rank, section)
            program = divide(lax.rem(rank, length), section) * problem.kv_heads + kv_head
        place = MosaicProgram((program, lax.rem(ticket, splits) if splits > 1 else 0, 0), None)
        return Work.of(place, problem, self.refs)

    def streams(self, work: Work, steps: Array) -> list[Stream]:
        """The keys and values of a tile that follows so many blocks."""
        caches = work.pages(self.problem, self.refs).arrays
        return [Stream(cache, None, work.begin - steps, *own) for cache, own in zip(caches, self.buffers, strict=True)]


def launch(
    problem: Problem, tiling: PrefillTiling, *, grid: tuple[int, ...], inputs: Sequence[Block | None], **operands: Any
) -> list[Array]:
    """Run the work of `grid` on a program for each processor."""
    target, tickets = problem.target, math.prod(grid)
    assert isinstance(target, MosaicGpu)

    def reset_kernel(p: Program, *refs: Ref) -> None:
        p.store_at(refs[-1], indices(1), target.processors, indices(1) < 1)

    def prefill_kernel(p: MosaicProgram, *arguments: Ref) -> None:
        refs, counter, role = Refs.of(*arguments[:-1]), arguments[-1], lax.axis_index(WARPGROUP_AXIS)

        def assign_roles(*shared: Any) -> None:
            job = Job(problem, tiling, grid, refs, *shared)
            pl.when(role < tiling.consumers)(lambda: _consume(job, role))
            pl.when(role == tiling.consumers)(lambda: _produce(job, jnp.int32(p.ids[0]), counter))

        pl.run_scoped(assign_roles, *_shared_memory(problem, tiling), collective_axes=WARPGROUP_AXIS)

    counter = None
    if tickets > target.processors:
        # It takes the inputs only so that XLA does not make one counter of several calls'.
        [counter] = target.launch(reset_kernel, grid=(1,), tile=LIST, inputs=inputs, scalar_outputs=[or_new(None, 1)])
    launcher = dataclasses.replace(target, warpgroups=tiling.consumers + 1, reduction_bytes=0)
    programs = (min(tickets, target.processors),)
    return launcher.launch(prefill_kernel, grid=programs, inputs=inputs, scalar_outputs=[counter], **operands)[:-1]


def _copies(problem: Problem) -> int:
    """Those that make up a block. Each of the producer's warps fetches a quarter."""
    return problem.keys // math.gcd(problem.keys // WARPS, problem.page_size)


def _shared_memory(problem: Problem, tiling: PrefillTiling) -> tuple[Any, ...]:
    """What to allocate for the last fields of a `Job`."""
    slots, widths = tiling.query_slots(problem.head_size, problem.value_width), (problem.head_size, problem.value_width)
    tiles = Tiles(
        plgpu.SMEM((slots,), jnp.int32),
        swizzled((slots * tiling.consumers, CONSUMER_ROWS, problem.head_size), problem.operands),
        plgpu.Barrier(num_arrivals=2, num_barriers=slots),  # The copies arrive by themselves, beside their threads.
        plgpu.Barrier(num_arrivals=tiling.consumers, num_barriers=slots),
    )
    shapes = [(tiling.stages, tiling.keys, width) for width in widths]
    buffers = [Stream.buffers(shape, problem.stored, _copies(problem), tiling.consumers) for shape in shapes]
    landed = plgpu.Barrier(num_arrivals=_copies(problem), num_barriers=tiling.stages)
    return tiles, buffers, landed, plgpu.SMEM((1,), jnp.int32)


def _produce(job: Job, first_ticket: Array, counter: Ref | None) -> None:
    """Without a `counter`, a program has only its first ticket."""
    tiles, consumers, tickets = job.tiles, job.tiling.consumers, math.prod(job.grid)
    plgpu.set_max_registers(prefill_registers(consumers)[1], action="decrease")
    lag = int(consumers == 2)  # Two consumers need a block's keys a step before its values.

    def publish(tile: Array, ticket: Array, work: Work | None) -> None:
        slot = tiles.slot(tile)
        pl.when(tile >= tiles.tickets.shape[0])(lambda: plgpu.barrier_wait(tiles.released.at[slot]))
        if work is not None:

            @pl.loop(0, consumers)
            def _(role: Array) -> None:
                rows = work.first_row + role * CONSUMER_ROWS, work.end_row
                producer.copy_queries(job.refs.q, work.kv_head, *rows, tiles.queries, slot * consumers + role)

        mosaic_rows.arrive_after_copies(tiles.arrived, slot)
        tiles.tickets[slot] = ticket
        plgpu.barrier_arrive(tiles.arrived.at[slot])

    def serve(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        ticket, tile, steps = carry
        work = job.work_of(ticket)
        (k, v), busy = job.streams(work, steps), work.first_row < work.end_row
        end = jnp.where(busy, work.end, work.begin)
        pl.when(busy)(lambda: publish(tile, ticket, work))

        @pl.loop(work.begin, end + 1)
        def _(block: Array) -> None:
            pl.when(block < end)(lambda: _fetch(job, work, k, block))
            if counter is not None:
                pl.when(block == end)(lambda: producer.draw_ticket(counter, job.drawn))
            pl.when(block > work.begin if lag else block < end)(lambda: _fetch_values(job, work, v, block - lag))

        following = jnp.int32(tickets) if counter is None else job.drawn[0]
        return following, tile + busy.astype(jnp.int32), steps + end - work.begin

    _, tile, _ = lax.while_loop(lambda carry: carry[0] < tickets, serve, (first_ticket, jnp.int32(0), jnp.int32(0)))
    publish(tile, jnp.int32(_DONE), None)
    mosaic_rows.finish_copies()


def _fetch(job: Job, work: Work, stream: Stream, block: Array) -> None:
    """Start copying a block, once its slot is free."""
    pages, keys = work.pages(job.problem, job.refs), job.problem.keys // WARPS
    quarter = divide(work.span.first_key(block, job.problem.keys), keys) + producer.own_warp()
    runs = pages._replace(span=work.span._replace(origin=0)).runs(quarter, keys)
    stream.await_release(block)
    plgpu.warp_map(lambda warp: stream.fetch(block, runs, warp * keys))


def _fetch_values(job: Job, work: Work, v: Stream, block: Array) -> None:
    """Unused rows may hold NaN, which a weight of 0 would not remove. A block arrives once they are cleared."""
    keys, slot = job.problem.keys, v.slot(block)
    span = work.span.counted_from(work.span.first_key(block, keys))

    def fetch_and_clear() -> None:
        _fetch(job, work, v._replace(arrived=job.landed), block)
        plgpu.barrier_wait(job.landed.at[slot])
        producer.clear_unused(v.ring, slot, span)
        pl.loop(0, _copies(job.problem))(lambda _: plgpu.barrier_arrive(v.arrived.at[slot]))

    is_cut = span.end < keys if span.lowest is None else (span.end < keys) | (span.lowest > 0)
    lax.cond(is_cut, fetch_and_clear, lambda: _fetch(job, work, v, block))


def _consume(job: Job, role: Array) -> None:
    """Where it has no rows, as in a decode's tile, a consumer only lets the blocks pass."""
    tiles = job.tiles
    plgpu.set_max_registers(prefill_registers(job.tiling.consumers)[0], action="increase")

    def receive(tile: Array) -> Array:
        plgpu.barrier_wait(tiles.arrived.at[tiles.slot(tile)])
        return tiles.tickets[tiles.slot(tile)]

    def serve(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        ticket, tile, steps = carry
        work, slot = job.work_of(ticket), tiles.slot(tile)
        work = work._replace(first_row=work.first_row + role * CONSUMER_ROWS)
        k, v = job.streams(work, steps)

        def let_pass() -> None:
            plgpu.barrier_arrive(tiles.released.at[slot])

            @pl.loop(work.begin, work.end)
            def _(block: Array) -> None:
                for stream in (k, v):
                    stream.wait(block)
                    stream.release(block)

        lax.cond(work.first_row < work.end_row, lambda: _attend(job, work, k, v, slot, role), let_pass)
        return receive(tile + 1), tile + 1, steps + work.end - work.begin

    zero = jnp.int32(0)
    lax.while_loop(lambda carry: carry[0] != _DONE, serve, (receive(zero), zero, zero))


def _attend(job: Job, work: Work, k: Stream, v: Stream, slot: Array, role: Array) -> None:
    """Fold a tile's blocks into a consumer's rows, and store the result."""
    problem, query = job.problem, job.tiles.queries.at[slot * job.tiling.consumers + role]
    scoring = Scoring(MosaicProgram((), None), problem, job.refs, work, CONSUMER_ROWS, problem.scale * LOG2_E)
    state = Softmax.start(CONSUMER_ROWS, problem.value_width, work, scoring.by_head("sinks"))
    mosaic_rows.order_after_copies()

    def release_queries() -> None:
        plgpu.barrier_arrive(job.tiles.released.at[slot])

    def weigh(products: Array, block: Array, state: Softmax) -> tuple[Array, Array, Softmax]:
        k.release(block)
        first_key, products = work.span.first_key(block, problem.keys), -products if problem.negated else products
        return state.advance(*scoring(products, first_key, work.is_masked(block)))

    def add(state: Softmax, weights: Array, block: Array) -> Softmax:
        weighted = accumulate(state.weighted, weights, v.wait(block))
        v.release(block)
        return state._replace(weighted=weighted)

    def in_turn(block: Array, state: Softmax) -> Softmax:
        """The other two consumers keep the tensor cores busy during this one's softmax."""
        weights, decay, state = weigh(product(query, k.wait(block)), block, state)
        state = state._replace(weighted=state.weighted * spread(decay, state.weighted))
        return add(state, weights.astype(problem.operands), block)

    def await_keys(block: Array) -> None:
        pl.when(block < work.end)(lambda: plgpu.barrier_wait(k.arrived.at[k.slot(block)]))

    def overlapped(block: Array, carry: tuple[Array, Softmax]) -> tuple[Array, Softmax]:
        """A block's softmax runs while the tensor cores weigh the values of the block before."""
        earlier_weights, before = carry

        def scoped(scores: Ref, sums: Ref) -> tuple[Array, Softmax]:
            plgpu.wgmma(scores, query, k.ring.at[k.slot(block)].transpose((1, 0)))
            values = v.wait(block - 1)
            sums[...] = before.weighted
            plgpu.wgmma(sums, earlier_weights, values)
            weights, decay, (peak, total, _) = weigh(plgpu.wgmma_accumulator_load(scores, wait_n=1), block, before)
            # The compilers would put the softmax after the wait for the sums, but cannot pass a barrier's loop.
            weights, decay, peak, total = lax.optimization_barrier((weights, decay, peak, total))
            await_keys(block + 1)
            weighted = sums[...]
            v.release(block - 1)
            return weights.astype(problem.operands), Softmax(peak, total, weighted * spread(decay, weighted))

        widths = problem.keys, problem.value_width
        return pl.run_scoped(scoped, *(plgpu.WGMMAAccumulatorRef((CONSUMER_ROWS, n), jnp.float32) for n in widths))

    def all_overlapped(state: Softmax) -> Softmax:
        weights, _, state = weigh(product(query, k.wait(work.begin)), work.begin, state)
        await_keys(work.begin + 1)
        weights, state = lax.fori_loop(work.begin + 1, work.end, overlapped, (weights.astype(problem.operands), state))
        release_queries()
        return add(state, weights, work.end - 1)

    if job.tiling.consumers > 2:
        state = lax.fori_loop(work.begin, work.end, in_turn, state)
        release_queries()
    else:
        pl.when(work.begin >= work.end)(release_queries)
        state = lax.cond(work.begin < work.end, all_overlapped, lambda state: state, state)
    state.store(mosaic_rows.WideningProgram(), problem, job.refs, work)
