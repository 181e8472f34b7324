"""The prefill kernel for Hopper's copy engine and tensor cores. `docs/kernels.md` explains the schedule."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from ...interop.polynomials import LOG2_E
from ..sorting.lists import indices, or_new
from ..targets import mosaic_memory, mosaic_rows
from ..targets.base import LIST, Program, Ref, divide, iota, spread
from ..targets.gpu import Access
from ..targets.mosaic import WARPGROUP_AXIS, MosaicProgram, swizzled
from ..targets.mosaic_warps import WARPS
from .hopper import WGMMA_ROWS, Tiling, _accumulate, _cleared
from .problem import Problem, Refs
from .scores import Scoring
from .softmax import Softmax
from .streams import Stream
from .work import Work

X = dict(held=True, warps=True, section=0, late=True, turns=False, stages=0, consumers=2, overlap=True, slots=1)


class Queries(NamedTuple):
    tiles: Ref
    tickets: Ref
    arrived: Ref
    released: Ref


class Job(NamedTuple):
    problem: Problem
    grid: tuple[int, int, int]
    refs: Refs
    queries: Queries
    buffers: list[tuple[Ref, ...]]

    def work_of(self, ticket: Array) -> Work:
        programs, splits, parts = self.grid
        program, kv_heads = divide(ticket, parts * splits), self.problem.kv_heads
        if heads := X["section"]:
            length = programs // (kv_heads // heads)
            section, rest = divide(program, length), lax.rem(program, length)
            program = divide(rest, heads) * kv_heads + section * heads + lax.rem(rest, heads)
        ids = (program, lax.rem(divide(ticket, parts), splits) if splits > 1 else 0, lax.rem(ticket, parts) if parts > 1 else 0)
        return Work.of(MosaicProgram(ids, None), self.problem, self.refs)

    def streams(self, work: Work, steps: Array) -> list[Stream]:
        caches = work.pages(self.problem, self.refs).arrays
        return [Stream(cache, None, work.begin - steps, *own) for cache, own in zip(caches, self.buffers, strict=True)]


def launch(problem: Problem, tiling: Tiling, grid: tuple[int, int, int], **operands: Any) -> list[Array]:
    target, total = problem.target, math.prod(grid)

    def reset_kernel(p: Program, _: Ref, taken: Ref) -> None:
        p.store_at(taken, indices(1), target.processors, indices(1) < 1)

    taken = None
    if total > target.processors:
        [taken] = target.launch(reset_kernel, grid=(1,), tile=LIST, inputs=[operands["inputs"][-3]], scalar_outputs=[or_new(None, 1)])

    def prefill_kernel(p: MosaicProgram, *arguments: Ref) -> None:
        *arguments, taken = arguments
        refs, role = Refs.of(*arguments), lax.axis_index(WARPGROUP_AXIS)

        def assign_roles(queries: Queries, buffers: list[tuple[Ref, ...]]) -> None:
            job = Job(problem, grid, refs, queries, buffers)
            pl.when(role < X["consumers"])(lambda: _consume(job, role))
            pl.when(role == X["consumers"])(lambda: _produce(job, p.ids[0], taken))

        queries = Queries(
            swizzled((X["slots"] * X["consumers"], WGMMA_ROWS, problem.head_size), problem.operands),
            plgpu.SMEM((3,), jnp.int32),
            plgpu.Barrier(num_arrivals=2, num_barriers=X["slots"]),
            plgpu.Barrier(num_arrivals=X["consumers"], num_barriers=X["slots"]),
        )
        copies = tiling.keys // math.gcd(tiling.keys // (WARPS if X["warps"] else 1), problem.page_size)
        buffers = [
            Stream.buffers((X["stages"] or tiling.stages, tiling.keys, width), problem.stored, copies, X["consumers"])
            for width in (problem.head_size, problem.value_width)
        ]
        pl.run_scoped(assign_roles, queries, buffers, collective_axes=WARPGROUP_AXIS)

    launcher = dataclasses.replace(target, warpgroups=X["consumers"] + 1, reduction_bytes=0)
    return launcher.launch(prefill_kernel, grid=(min(total, target.processors),), tile=None, **operands, scalar_outputs=[taken])[:2]


def _produce(job: Job, first_ticket: Array, taken: Ref | None) -> None:
    problem, grid, refs, queries, _ = job
    plgpu.set_max_registers(40 if X["consumers"] == 2 else 32, action="decrease")

    def announce(ticket: Array, tiles: Array, work: Work | None) -> None:
        slot = lax.rem(tiles, X["slots"])
        pl.when(tiles >= X["slots"])(lambda: plgpu.barrier_wait(queries.released.at[slot]))
        if work is not None:
            pl.loop(0, X["consumers"])(lambda role: _fetch_queries(job, work, role, slot))
        mosaic_rows.arrive_after_copies(queries.arrived, slot)
        queries.tickets[slot] = ticket
        plgpu.barrier_arrive(queries.arrived.at[slot])

    def serve(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        ticket, tiles, steps = carry
        work = job.work_of(ticket)
        (k, v), pages, busy = job.streams(work, steps), work.pages(problem, refs), work.first_row < work.end_row
        end = jnp.where(busy, work.end, work.begin)
        pl.when(busy)(lambda: announce(ticket, tiles, work))

        def fetch(stream: Stream, block: Array) -> None:
            if not X["warps"]:
                runs = pages.runs(block, problem.keys)
                stream.await_release(block)
                return stream.fetch(block, runs)
            keys = problem.keys // WARPS
            first = divide(work.span.first_key(block, problem.keys), keys)
            runs = pages._replace(span=pages.span._replace(origin=0)).runs(first + _warp(), keys)
            stream.await_release(block)
            plgpu.warp_map(lambda warp: stream.fetch(block, runs, warp * keys))

        if not X["overlap"]:
            pl.loop(work.begin, end)(lambda block: (fetch(k, block), fetch(v, block))[0])
            if taken is not None:
                _take_ticket(taken, queries.tickets)

        @(pl.loop(work.begin, end + 1) if X["overlap"] else lambda f: None)
        def _(block: Array) -> None:
            pl.when(block < end)(lambda: fetch(k, block))
            if taken is not None:
                pl.when(block == end)(lambda: _take_ticket(taken, queries.tickets))
            pl.when(block > work.begin)(lambda: fetch(v, block - 1))

        following = jnp.int32(math.prod(grid)) if taken is None else queries.tickets[2]
        return following, tiles + jnp.where(busy, 1, 0), steps + end - work.begin

    _, tiles, _ = lax.while_loop(lambda carry: carry[0] < math.prod(grid), serve, (first_ticket, jnp.int32(0), jnp.int32(0)))
    announce(jnp.int32(-1), tiles, None)
    mosaic_rows.finish_copies()


def _warp() -> Array:
    @plgpu.inline_mgpu(return_type=plgpu.ShapeDtypeStruct((), jnp.dtype(jnp.int32), layout=plgpu.Layout.WG_SPLAT(())))
    def warp(_: Any) -> mgpu.FragmentedArray:
        index = mgpu.utils.warp_idx(sync=True)
        return mgpu.FragmentedArray.splat(index, (), is_signed=True) % WARPS

    return warp()


def _take_ticket(taken: Ref, tickets: Ref) -> None:
    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.RefType()))
    def take(_: Any, taken: ir.Value, tickets: ir.Value) -> None:
        mgpu.warpgroup_barrier()
        llvm.inline_asm(
            ir.Type.parse("!llvm.void"),
            [mgpu.utils.single_thread_predicate(mgpu.utils.ThreadSubset.WARPGROUP), mgpu.utils.memref_ptr(taken), mgpu.utils.memref_ptr(tickets)],
            "{ .reg .b32 ticket; @$0 atom.relaxed.gpu.add.s32 ticket, [$1], 1; @$0 st.shared.b32 [$2 + 8], ticket; }",
            "b,l,r,~{memory}",
            has_side_effects=True,
        )
        mgpu.warpgroup_barrier()

    take(taken, tickets)


def _fetch_queries(job: Job, work: Work, role: Array, slot) -> None:
    problem, ring = job.problem, job.queries.tiles
    shape, group, width = (WGMMA_ROWS, problem.head_size), problem.plan.group, math.gcd(problem.head_size, 64)
    layout = MosaicProgram((), (WGMMA_ROWS, width)).layout
    place, column = iota(shape, 0), iota(shape, 1)
    row = work.first_row + role * WGMMA_ROWS + place
    index = (divide(row, group), work.kv_head, lax.rem(row, group) if group > 1 else 0, column)
    access = Access(job.refs.q.ref, shape, index, row < work.end_row, run=8, ways=1)
    plain = (((place >> 3) * (shape[1] // width) + (column >> width.bit_length() - 1)) * 8 + (place & 7)) * width + (column & width - 1)
    offsets = (slot * X["consumers"] + role) * math.prod(shape) + (plain ^ (plain >> 3 & width - 8))
    where, where_types = mosaic_memory.operands_of(access, layout)
    ring_type = plgpu.RefType(swizzled(ring.shape, ring.dtype).transforms)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), where_types, ring_type, layout))
    def start(_: Any, far: ir.Value, where: Any, near: ir.Value, nears: Any) -> None:
        i32 = ir.IntegerType.get_signless(32)
        for place in np.ndindex(nears.registers.shape):
            [(offset, valid, _)] = mosaic_memory.runs_of(access, nears.layout, far, where, place)
            target = mosaic_memory.pointer_to(near, mosaic_memory.element_of(nears, place, 0))
            llvm.inline_asm(
                ir.Type.parse("!llvm.void"),
                [target, mosaic_rows._as_global(mosaic_memory.pointer_to(far, offset)), arith.select(valid, mgpu.c(16, i32), mgpu.c(0, i32))],
                "cp.async.cg.shared.global [$0], [$1], 16, $2;",
                "r,l,r",
                has_side_effects=True,
            )

    start(access.ref, where, ring, offsets)


def _turn(kind: str, role: Array) -> None:
    if X["turns"]:
        @plgpu.inline_mgpu(arg_types=(plgpu.Layout.WG_SPLAT(()),))
        def emit(_, barrier):
            llvm.inline_asm(ir.Type.parse("!llvm.void"), [barrier.registers.item()], f"bar.{kind} $0, 256;", "r", has_side_effects=True)
        emit(8 + (role if kind == "sync" else 1 - role))


def _consume(job: Job, role: Array) -> None:
    problem, _, refs, queries, _ = job
    plgpu.set_max_registers(232 if X["consumers"] == 2 else 160, action="increase")
    pl.when(role == 1)(lambda: _turn("arrive", role))

    def receive(tiles) -> Array:
        slot = lax.rem(tiles, X["slots"])
        plgpu.barrier_wait(queries.arrived.at[slot])
        return queries.tickets[slot]

    def serve(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        ticket, tiles, steps = carry
        slot = lax.rem(tiles, X["slots"])
        work = job.work_of(ticket)
        work = work._replace(first_row=work.first_row + role * WGMMA_ROWS)
        k, v = job.streams(work, steps)
        busy = work.first_row < work.end_row
        pl.when(busy)(lambda: _attend(job, work, k, v, role, slot))

        @pl.when(work.first_row >= work.end_row)
        def _() -> None:
            plgpu.barrier_arrive(queries.released.at[slot])

            @pl.loop(work.begin, work.end)
            def _(block: Array) -> None:
                for stream in (k, v):
                    stream.wait(block)
                    stream.release(block)
                if X["turns"]:
                    pl.when(block > work.begin)(lambda: (_turn("sync", role), _turn("arrive", role))[0])

        return receive(tiles + 1), tiles + 1, steps + work.end - work.begin

    lax.while_loop(lambda carry: carry[0] >= 0, serve, (receive(jnp.int32(0)), jnp.int32(0), jnp.int32(0)))


def _attend(job: Job, work: Work, k: Stream, v: Stream, role: Array, slot) -> None:
    """A block's softmax runs while the tensor cores weigh the values of the block before."""
    problem, _, refs, queries, _ = job
    span, keys = work.span, problem.keys
    scoring = Scoring(MosaicProgram((), None), problem, refs, work, WGMMA_ROWS, problem.scale * LOG2_E)
    state = Softmax.start(WGMMA_ROWS, problem.value_width, work, scoring.by_head("sinks"))
    held = X["held"] and max(problem.head_size, problem.value_width) <= 128
    query = queries.tiles.at[slot * X["consumers"] + role]
    if held:
        query = plgpu.load(query, layout=plgpu.Layout.WGMMA)
        plgpu.barrier_arrive(queries.released.at[slot])
    else:
        mosaic_rows.order_after_copies()

    def weigh(products: Array, block: Array, state: Softmax) -> tuple[Array, Array, Softmax]:
        products = -products if problem.negated else products
        return state.advance(*scoring(products, span.first_key(block, keys), work.is_masked(block)))

    def values_of(block: Array) -> Ref:
        return _cleared(v.wait(block), span, span.first_key(block, keys))

    def await_keys(block: Array) -> None:
        @pl.when(block < work.end)
        def _() -> None:
            k.wait(block)

    def attend(block: Array, carry: tuple[Array, Softmax]) -> tuple[Array, Softmax]:
        earlier_weights, before = carry
        late = X["late"] and not problem.options.forgets
        if not late:
            values = v.wait(block - 1) if span.lowest is None else values_of(block - 1)
        elif span.lowest is not None:
            pl.when(block == work.begin + 1)(lambda: (values_of(block - 1), None)[1])

        def overlapped(scores: Ref, sums: Ref) -> tuple[Array, Softmax]:
            _turn("sync", role)
            plgpu.wgmma(scores, query, k.ring.at[k.slot(block)].transpose((1, 0)))
            if late and span.lowest is None:
                v.wait(block - 1)
            elif late:
                pl.when(block > work.begin + 1)(lambda: (v.wait(block - 1), None)[1])
            sums[...] = before.weighted
            plgpu.wgmma(sums, earlier_weights, v.ring.at[v.slot(block - 1)])
            _turn("arrive", role)
            products = plgpu.wgmma_accumulator_load(scores, wait_n=1)
            k.release(block)
            weights, decay, (peak, total, _) = weigh(products, block, before)
            # The compilers would put the softmax after the wait for the sums, but cannot pass a barrier's loop.
            weights, decay, peak, total = lax.optimization_barrier((weights, decay, peak, total))
            await_keys(block + 1)
            weighted = sums[...]
            v.release(block - 1)
            return weights.astype(problem.operands), Softmax(peak, total, weighted * spread(decay, weighted))

        widths = keys, problem.value_width
        return pl.run_scoped(overlapped, *(plgpu.WGMMAAccumulatorRef((WGMMA_ROWS, n), jnp.float32) for n in widths))

    def attend_to_all(state: Softmax) -> Softmax:
        from .hopper import _product
        products = _product(query, k.wait(work.begin))
        k.release(work.begin)
        weights, _, state = weigh(products, work.begin, state)
        await_keys(work.begin + 1)
        weights, state = lax.fori_loop(work.begin + 1, work.end, attend, (weights.astype(problem.operands), state))
        if not held:
            plgpu.barrier_arrive(queries.released.at[slot])
        weighted = _accumulate(state.weighted, weights, values_of(work.end - 1))
        v.release(work.end - 1)
        return state._replace(weighted=weighted)

    if not held:
        pl.when(work.begin >= work.end)(lambda: plgpu.barrier_arrive(queries.released.at[slot]))

    def plain(block, state):
        from .hopper import _product
        products = _product(query, k.wait(block))
        k.release(block)
        if not held:
            pl.when(block == work.end - 1)(lambda: plgpu.barrier_arrive(queries.released.at[slot]))
        weights, decay, state = weigh(products, block, state)
        weights, weighted = weights.astype(problem.operands), state.weighted * spread(decay, state.weighted)
        weighted = _accumulate(weighted, weights, values_of(block))
        v.release(block)
        return state._replace(weighted=weighted)

    if X["overlap"]:
        state = lax.cond(work.begin < work.end, attend_to_all, lambda state: state, state)
    else:
        state = lax.fori_loop(work.begin, work.end, plain, state)
    state.store(mosaic_rows.WideningProgram(), problem, refs, work)
