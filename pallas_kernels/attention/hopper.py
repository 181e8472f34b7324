"""The attention body for Hopper's copy engine and tensor cores. `docs/kernels.md` explains the schedule."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..targets import mosaic_rows
from ..targets.base import Ref, Scalar, iota
from ..targets.mosaic import WARPGROUP_AXIS, MosaicProgram, swizzled
from ..targets.pages import Paged, Pages, Span, gather_block
from .operands import decoded, load_queries
from .problem import Problem, Refs
from .scores import Scoring
from .softmax import Softmax
from .work import Work

WGMMA_ROWS, WGMMA_COLUMNS = 64, 256
_SHARED_BYTES = 226 * 1024
# A processor has 512 registers for each thread of a warpgroup, which the consumers take from the producer.
_REGISTERS, _PRODUCER_REGISTERS = 512, 40


class Tiling(NamedTuple):
    """Launch settings. Each consumer warpgroup takes 64 rows. One fetches for itself; several get a producer.

    Two may `take_turns`: one has the tensor cores while the other does its softmax.
    """

    consumers: int
    keys: int
    stages: int
    programs_per_processor: int
    take_turns: bool = False

    @property
    def warpgroups(self) -> int:
        """The consumers and their producer, if any."""
        return self.consumers + (self.consumers > 1)


class Stream(NamedTuple):
    """The keys or the values on their way through a ring of shared memory. Codes go on from there to `floats`."""

    cache: Paged
    scales: Paged | None
    ring: Ref
    floats: Ref | None
    arrived: Ref
    released: Ref


def supports(operands: str, stored: str, head_size: int, value_size: int, value_width: int) -> bool:
    """The tensor cores read shared memory as 16-bit elements, 16 at a time. Codes are decoded 64 at a time."""
    multiple = 16 if stored == operands else 64
    fits = head_size % multiple == value_width % multiple == value_size % value_width == 0
    return fits and operands != "float32" and stored != "uint8"


def choose_tiling(rows_per_sequence: int, head_size: int, value_width: int, quantized: bool) -> Tiling:
    """Few rows are bound by reading the cache, many by the tensor cores. Wide heads get less, to fit shared memory."""
    widest, block = max(head_size, value_width), 64 * (head_size + value_width)
    if rows_per_sequence > WGMMA_ROWS and widest <= WGMMA_COLUMNS and not quantized:
        return Tiling(
            consumers=2, keys=128 if widest <= 128 else 64, stages=2, programs_per_processor=1, take_turns=True
        )
    programs = 2 if widest <= 128 else 1
    room = _SHARED_BYTES // programs - 2 * WGMMA_ROWS * head_size
    stages = min(room // block - 2, 3) if quantized else min(room // (2 * block), 2)
    return Tiling(consumers=1, keys=64, stages=stages, programs_per_processor=programs)


def body(problem: Problem, tiling: Tiling) -> Callable[..., None]:
    """The kernel for `problem`."""
    keys, stages, quantized = tiling.keys, tiling.stages, problem.stored != problem.operands
    run = math.gcd(keys, problem.page_size)

    def attention_kernel(p: MosaicProgram, *arguments: Ref) -> None:
        refs = Refs.of(*arguments)
        work = Work.of(p, problem, refs)
        pages = work.pages(problem, refs)

        def slot_of(block: Array) -> Array:
            return lax.rem(block - work.begin, stages)

        def fetch(stream: Stream, block: Array, runs: list[tuple[Array, ...]]) -> None:
            slot, (cache, size, width, first, _) = slot_of(block), stream.cache
            columns = (pl.ds(pl.multiple_of(jnp.int32(first), width), width),) if width < size else ()
            for i, rows in enumerate(runs):
                destination = stream.ring.at[slot, pl.ds(i * run, run)]
                plgpu.copy_gmem_to_smem(cache.ref.at[*rows, *columns], destination, stream.arrived.at[slot])

        def produce(streams: list[Stream], end: Array) -> None:
            @pl.loop(work.begin, end)
            def _(block: Array) -> None:
                runs = pages.runs(block, keys)
                for stream in streams:
                    if tiling.consumers > 1:
                        reused = block - work.begin >= stages
                        pl.when(reused)(functools.partial(plgpu.barrier_wait, stream.released.at[slot_of(block)]))
                    fetch(stream, block, runs)

        def consume(streams: list[Stream], query: Ref, work: Work, role: Scalar, turn: Ref) -> None:
            k, v = streams

            def change_turns() -> None:
                if tiling.take_turns:
                    plgpu.barrier_arrive(turn)
                    plgpu.barrier_wait(turn)

            def attend(block: Array, state: Softmax, masked: bool) -> Softmax:
                slot, refill, first_key = slot_of(block), block + stages, work.span.first_key(block, keys)
                runs = pages.runs(refill, keys) if tiling.consumers == 1 else []

                def release(stream: Stream) -> None:
                    if tiling.consumers == 1:
                        pl.when(refill < work.end)(lambda: fetch(stream, refill, runs))
                    else:
                        plgpu.barrier_arrive(stream.released.at[slot])

                def await_operand(stream: Stream) -> Ref:
                    plgpu.barrier_wait(stream.arrived.at[slot])
                    return _decode(problem, pages, stream, slot, first_key) if quantized else stream.ring.at[slot]

                products = _product(query, await_operand(k).transpose((1, 0)), meanwhile=change_turns)
                release(k)
                weights, state = state.weigh(*scoring(products, first_key, masked))
                weights = weights.astype(problem.operands)
                if tiling.take_turns:  # Or the compiler may move the softmax into the next turn.
                    weights, state = lax.optimization_barrier((weights, state))
                values = await_operand(v)
                if masked:
                    _clear_unused(values, work.span, first_key)
                change_turns()
                weighted = _accumulate(state.weighted, weights, values)
                release(v)
                return state._replace(weighted=weighted)

            query[...], scale = load_queries(p, problem, refs, work, WGMMA_ROWS)
            plgpu.commit_smem()
            scoring = Scoring(p, problem, refs, work, WGMMA_ROWS, scale)
            state = Softmax.start(WGMMA_ROWS, problem.value_width, work, scoring.by_head("sinks"))
            stretches = [(work.begin, work.end, True)]
            # A loop without the mask pays where arithmetic is the bound. For decoding it is only more code to fetch.
            if tiling.consumers > 1:
                stretches = [] if work.span.lowest is None else [(work.begin, work.unmasked_begin, True)]
                stretches += [(work.unmasked_begin, work.unmasked_end, False), (work.unmasked_end, work.end, True)]
            pl.when(role == 1)(change_turns)  # It runs half a block behind.
            for begin, end, masked in stretches:
                state = lax.fori_loop(begin, end, functools.partial(attend, masked=masked), state)
            pl.when(role == 0)(change_turns)
            state.store(p, problem, refs, work)

        def assign_roles(queries: Ref, turn: Ref, *buffers: tuple[Ref, ...]) -> None:
            caches, scales = pages.arrays[:2], pages.arrays[2:] or (None, None)
            streams = [Stream(cache, own, *parts) for cache, own, parts in zip(caches, scales, buffers, strict=True)]
            role = lax.axis_index(WARPGROUP_AXIS) if tiling.consumers > 1 else 0
            busy = work.first_row < work.end_row

            @pl.when(busy & (role < tiling.consumers))
            def _() -> None:
                if tiling.consumers == 1:
                    produce(streams, jnp.minimum(work.begin + stages, work.end))
                else:
                    share = (_REGISTERS - _PRODUCER_REGISTERS) // tiling.consumers
                    plgpu.set_max_registers(share - share % 8, action="increase")
                own = work._replace(first_row=work.first_row + role * WGMMA_ROWS)
                consume(streams, queries.at[role], own, role, turn)

            if tiling.consumers > 1:

                @pl.when(busy & (role == tiling.consumers))
                def _() -> None:
                    plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")
                    produce(streams, work.end)

        def buffers(width: int) -> tuple[Any, ...]:
            return (
                swizzled((stages, keys, width), problem.stored),
                swizzled((keys, width), problem.operands) if quantized else None,
                plgpu.Barrier(num_arrivals=keys // run, num_barriers=stages),
                plgpu.Barrier(num_arrivals=tiling.consumers, num_barriers=stages),
            )

        queries = swizzled((tiling.consumers, WGMMA_ROWS, problem.head_size), problem.operands)
        shared_by = (WARPGROUP_AXIS,) if tiling.consumers > 1 else ()
        streams = buffers(problem.head_size), buffers(problem.value_width)
        turn = plgpu.Barrier(num_arrivals=tiling.consumers)
        pl.run_scoped(assign_roles, queries, turn, *streams, collective_axes=shared_by)

    return attention_kernel


def _decode(problem: Problem, pages: Pages, stream: Stream, slot: Array, first_key: Array) -> Ref:
    """Turn a stage's codes into the stream's floats.

    No warp still reads the last block's: each has waited for that product, and then for the others at the other
    stream's `commit_smem`.
    """
    assert stream.floats is not None
    keys, width = stream.floats.shape
    decoder = MosaicProgram((), (keys, math.gcd(width, 128)))
    codes = plgpu.load(stream.ring.at[slot], layout=decoder.layout, optimized=False)
    scales = None if stream.scales is None else gather_block(decoder, pages, stream.scales, first_key, keys)
    mosaic_rows.stage(decoder, stream.floats, jnp.int32(0), decoded(problem, codes, scales))
    plgpu.commit_smem()
    return stream.floats


def _product(a: Ref, b: Ref, meanwhile: Callable[[], None]) -> Array:
    def multiply(total: Ref) -> Array:
        plgpu.wgmma(total, a, b)
        meanwhile()
        return total[...]

    return pl.run_scoped(multiply, plgpu.WGMMAAccumulatorRef((a.shape[0], b.shape[1]), jnp.float32))


def _accumulate(total: Array, a: Array, b: Ref) -> Array:
    return pl.run_state(lambda total: plgpu.wgmma(total, a, b))(plgpu.WGMMAAccumulatorRef.init(total))


def _clear_unused(values: Ref, span: Span, first_key: Array) -> None:
    """Unused rows may hold NaN, which a weight of 0 would not remove. All consumers write the same bytes."""
    span = span.counted_from(first_key)
    is_cut = span.end < values.shape[0]

    @pl.when(is_cut if span.lowest is None else is_cut | (span.lowest > 0))
    def _() -> None:
        for first in range(0, values.shape[0], WGMMA_ROWS):
            part = values.at[pl.ds(first, WGMMA_ROWS)]
            part[...] = jnp.where(span.holds(first + iota(part.shape, 0)), part[...], 0)
        plgpu.commit_smem()
