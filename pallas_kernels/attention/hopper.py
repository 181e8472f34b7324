"""The attention body for Hopper's copy engine and tensor cores. `docs/kernels.md` explains the schedule."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..targets.base import Pages, Program, Ref, iota
from ..targets.mosaic import WARPGROUP_AXIS, swizzled
from .tiles import Problem, Softmax, Work

WGMMA_ROWS = 64
# A processor has 512 registers for each thread of a warpgroup, which the consumers take from the producer.
_REGISTERS, _PRODUCER_REGISTERS = 512, 40


class Tiling(NamedTuple):
    """Launch settings. Each consumer warpgroup takes 64 rows. One fetches for itself; several get a producer."""

    consumers: int
    keys: int
    stages: int
    programs_per_processor: int

    @property
    def warpgroups(self) -> int:
        """The consumers and their producer, if any."""
        return self.consumers + (self.consumers > 1)


class Stream(NamedTuple):
    """The keys or the values on their way through a ring of shared memory."""

    cache: Ref
    ring: Ref
    arrived: Ref
    released: Ref


def supports(q: Array) -> bool:
    """The tensor cores read shared memory as 16-bit elements, 16 at a time."""
    return q.dtype.itemsize == 2 and q.shape[-1] % 16 == 0


def choose_tiling(rows_per_sequence: int, head_size: int) -> Tiling:
    """Few rows are bound by reading the cache, many by the tensor cores. Wide heads get less, to fit shared memory."""
    if rows_per_sequence <= WGMMA_ROWS:
        return Tiling(consumers=1, keys=64, stages=2, programs_per_processor=2 if head_size <= 128 else 1)
    return Tiling(consumers=2, keys=128 if head_size <= 128 else 64, stages=2, programs_per_processor=1)


def body(problem: Problem, tiling: Tiling) -> Callable[..., None]:
    """The kernel for `problem`."""
    keys, stages = tiling.keys, tiling.stages
    run = math.gcd(keys, problem.page_size)

    def attention_kernel(p: Program, block_table: Ref, query_starts: Ref, kv_lengths: Ref, *refs: Ref) -> None:
        q, k_cache, v_cache, out, lse = refs
        head_size = q.shape[-1]
        work = Work.of(p, problem, query_starts, kv_lengths)
        first_entry = work.sequence * problem.max_pages
        pages = Pages(k_cache, v_cache, problem.layout, block_table, first_entry, work.kv_head, work.length)

        def slot_of(block: Array) -> Array:
            return lax.rem(block - work.begin, stages)

        def locate(block: Array) -> list[tuple[Array, ...]]:
            starts = (pages.run(block * keys + offset, run) for offset in range(0, keys, run))
            return [pages.rows(page, pl.ds(pl.multiple_of(row, run), run)) for page, row in starts]

        def fetch(stream: Stream, block: Array, runs: list[tuple[Array, ...]]) -> None:
            slot = slot_of(block)
            for i, rows in enumerate(runs):
                destination = stream.ring.at[slot, pl.ds(i * run, run)]
                plgpu.copy_gmem_to_smem(stream.cache.at[rows], destination, stream.arrived.at[slot])

        def produce(streams: list[Stream], end: Array) -> None:
            @pl.loop(work.begin, end)
            def _(block: Array) -> None:
                runs = locate(block)
                for stream in streams:
                    if tiling.consumers > 1:
                        reused = block - work.begin >= stages
                        pl.when(reused)(functools.partial(plgpu.barrier_wait, stream.released.at[slot_of(block)]))
                    fetch(stream, block, runs)

        def consume(streams: list[Stream], query: Ref, work: Work) -> None:
            k, v = streams

            def attend(block: Array, state: Softmax, masked: bool) -> Softmax:
                slot, refill = slot_of(block), block + stages
                runs = locate(refill) if tiling.consumers == 1 else []

                def release(stream: Stream) -> None:
                    if tiling.consumers == 1:
                        pl.when(refill < work.end)(lambda: fetch(stream, refill, runs))
                    else:
                        plgpu.barrier_arrive(stream.released.at[slot])

                plgpu.barrier_wait(k.arrived.at[slot])
                scores = _product(query, k.ring.at[slot].transpose((1, 0)))
                release(k)
                if masked:
                    scores = work.masked(scores, block, problem.plan.group)
                weights, state = state.weigh(scores, problem.scale)
                plgpu.barrier_wait(v.arrived.at[slot])
                if masked:
                    _clear_unused(v.ring.at[slot], work.length - block * keys)
                weighted = _accumulate(state.weighted, weights.astype(q.dtype), v.ring.at[slot])
                release(v)
                return state._replace(weighted=weighted)

            query[...] = p.load_rows(q.at[:, work.kv_head], work.first_row, work.end_row, WGMMA_ROWS)
            plgpu.commit_smem()
            state = Softmax.empty(WGMMA_ROWS, head_size)
            begin = work.begin
            # A loop without the mask pays where arithmetic is the bound. For decoding it is only more code to fetch.
            if tiling.consumers > 1:
                state = lax.fori_loop(begin, work.unmasked_end, functools.partial(attend, masked=False), state)
                begin = work.unmasked_end
            state = lax.fori_loop(begin, work.end, functools.partial(attend, masked=True), state)
            state.store(p, problem, work, query_starts, out, lse)

        def assign_roles(queries: Ref, *buffers: tuple[Ref, Ref, Ref]) -> None:
            streams = [Stream(cache.ref, *parts) for cache, parts in zip((k_cache, v_cache), buffers, strict=True)]
            role = lax.axis_index(WARPGROUP_AXIS) if tiling.consumers > 1 else 0
            busy = work.first_row < work.end_row

            @pl.when(busy & (role < tiling.consumers))
            def _() -> None:
                if tiling.consumers == 1:
                    produce(streams, jnp.minimum(work.begin + stages, work.end))
                else:
                    share = (_REGISTERS - _PRODUCER_REGISTERS) // tiling.consumers
                    plgpu.set_max_registers(share - share % 8, action="increase")
                consume(streams, queries.at[role], work._replace(first_row=work.first_row + role * WGMMA_ROWS))

            if tiling.consumers > 1:

                @pl.when(busy & (role == tiling.consumers))
                def _() -> None:
                    plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")
                    produce(streams, work.end)

        buffers = (
            swizzled((stages, keys, head_size), q.dtype),
            plgpu.Barrier(num_arrivals=keys // run, num_barriers=stages),
            plgpu.Barrier(num_arrivals=tiling.consumers, num_barriers=stages),
        )
        queries = swizzled((tiling.consumers, WGMMA_ROWS, head_size), q.dtype)
        shared_by = (WARPGROUP_AXIS,) if tiling.consumers > 1 else ()
        pl.run_scoped(assign_roles, queries, buffers, buffers, collective_axes=shared_by)

    return attention_kernel


def _product(a: Ref, b: Ref) -> Array:
    def multiply(total: Ref) -> Array:
        plgpu.wgmma(total, a, b)
        return total[...]

    return pl.run_scoped(multiply, plgpu.WGMMAAccumulatorRef((a.shape[0], b.shape[1]), jnp.float32))


def _accumulate(total: Array, a: Array, b: Ref) -> Array:
    return pl.run_state(lambda total: plgpu.wgmma(total, a, b))(plgpu.WGMMAAccumulatorRef.init(total))


def _clear_unused(values: Ref, used: Array) -> None:
    """Unused rows may hold NaN, which a weight of 0 would not remove. All consumers write the same bytes."""

    @pl.when(used < values.shape[0])
    def _() -> None:
        for first in range(0, values.shape[0], WGMMA_ROWS):
            part = values.at[pl.ds(first, WGMMA_ROWS)]
            part[...] = jnp.where(first + iota(part.shape, 0) < used, part[...], 0)
        plgpu.commit_smem()
