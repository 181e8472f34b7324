"""The attention body of one warpgroup, for Hopper. `docs/kernels.md` explains its two schedules."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..targets import mosaic_rows, mosaic_warps
from ..targets.base import Ref, iota, spread
from ..targets.mosaic import MosaicProgram, swizzled
from ..targets.mosaic_warps import WARP_ROWS, WARPS, WarpProgram
from ..targets.pages import Pages, Span, gather_block
from .operands import decoded, load_queries
from .problem import Problem, Refs
from .scores import Scoring
from .softmax import Softmax
from .streams import Stream
from .work import Work

WGMMA_ROWS, WGMMA_COLUMNS = 64, 256
_SHARED_BYTES = 226 * 1024


class Tiling(NamedTuple):
    """Launch settings. The rows are those of a warp or a warpgroup, and so decide the schedule."""

    rows: int
    keys: int
    stages: int
    programs_per_processor: int


class Task(NamedTuple):
    """All that a schedule is given."""

    problem: Problem
    tiling: Tiling
    refs: Refs
    work: Work
    pages: Pages

    def with_streams[T](self, use: Callable[..., T], *scratch: Any) -> T:
        """Call `use(keys, values, *scratch)`, with shared memory for them all."""
        caches, scales, tiling = self.pages.arrays[:2], self.pages.arrays[2:] or (None, None), self.tiling

        def scoped(buffers: list[tuple[Ref, ...]], *scratch: Ref) -> T:
            owned = zip(caches, scales, buffers, strict=True)
            return use(*(Stream(cache, own, self.work.begin, *parts) for cache, own, parts in owned), *scratch)

        copies = tiling.keys // math.gcd(tiling.keys, self.problem.page_size)
        shapes = [(tiling.stages, tiling.keys, cache.width) for cache in caches]
        buffers = [Stream.buffers(shape, self.problem.stored, copies, consumers=1) for shape in shapes]
        return pl.run_scoped(scoped, buffers, *scratch)

    def fill(self, *streams: Stream) -> None:
        """Fetch a block into each slot."""

        @pl.loop(self.work.begin, jnp.minimum(self.work.begin + self.tiling.stages, self.work.end))
        def _(block: Array) -> None:
            runs = self.pages.runs(block, self.tiling.keys)
            for stream in streams:
                stream.fetch(block, runs)

    def refiller(self, block: Array) -> Callable[[Stream], None]:
        """Look up the block that follows this one in its slot, and return what fetches it into a stream."""
        following = block + self.tiling.stages
        runs = self.pages.runs(following, self.tiling.keys)
        return lambda stream: pl.when(following < self.work.end)(lambda: stream.fetch(following, runs))

    def first_key(self, block: Array) -> Array:
        """Where a block starts."""
        return self.work.span.first_key(block, self.tiling.keys)


def supports(operands: str, stored: str, head_size: int, value_size: int, value_width: int) -> bool:
    """The tensor cores read shared memory as 16-bit elements, 16 at a time. Codes are decoded 64 at a time."""
    multiple = 16 if stored == operands else 64
    fits = head_size % multiple == value_width % multiple == value_size % value_width == 0
    return fits and operands != "float32" and stored != "uint8"


def choose_tiling(rows_per_sequence: int, head_size: int, value_width: int, quantized: bool, scaled: bool) -> Tiling:
    """Few rows are bound by reading the cache. Wide heads get less, to fit shared memory.

    A `scaled` cache has a scale for each token.
    """
    widest, block = max(head_size, value_width), 64 * (head_size + value_width)
    if rows_per_sequence <= WARP_ROWS and widest <= 128 and quantized and not scaled:
        return Tiling(WARP_ROWS, keys=128, stages=2, programs_per_processor=2)
    programs = 2 if widest <= 128 else 1
    room = _SHARED_BYTES // programs - 2 * WGMMA_ROWS * head_size
    stages = min(room // block - 2, 3) if quantized else min(room // (2 * block), 2)
    return Tiling(WGMMA_ROWS, keys=64, stages=stages, programs_per_processor=programs)


def choices(tiling: Tiling) -> dict[str, tuple[int, ...]]:
    """The settings worth measuring. Warps need a block of 128 keys to share."""
    keys = {} if tiling.rows == WARP_ROWS else {"keys": (64, 128)}
    return keys | {"stages": (2, 3, 4), "programs_per_processor": (1, 2, 3)}


def body(problem: Problem, tiling: Tiling) -> Callable[..., None]:
    """The kernel for `problem`."""
    schedule = {WARP_ROWS: _by_warps, WGMMA_ROWS: _by_one_warpgroup}[tiling.rows]

    def attention_kernel(p: MosaicProgram, *arguments: Ref) -> None:
        refs = Refs.of(*arguments)
        work = Work.of(p, problem, refs)
        task = Task(problem, tiling, refs, work, work.pages(problem, refs))
        pl.when(work.first_row < work.end_row)(lambda: schedule(task))

    return attention_kernel


def _by_warps(task: Task) -> None:
    """Each warp decodes a quarter of every block of fp8 codes, for a softmax of its own. They are merged at the end."""
    (problem, _, refs, work, _), p = task, WarpProgram()

    def consume(k: Stream, v: Stream) -> Softmax:
        task.fill(k, v)
        query, scale = load_queries(p, problem, refs, work, WGMMA_ROWS)
        scoring = Scoring(p, problem, refs, work, WGMMA_ROWS, scale)

        def attend(block: Array, state: Softmax) -> Softmax:
            refill, first_key = task.refiller(block), task.first_key(block)
            k.wait(block)
            products = mosaic_warps.times_transposed(query, k.ring, k.slot(block))
            refill(k)
            weights, state = state.weigh(*scoring(products, first_key))
            used = work.span.counted_from(first_key).holds(scoring.offsets(weights.shape))
            v.wait(block)
            total = mosaic_warps.add_product(state.weighted, weights.astype(query.dtype), v.ring, v.slot(block), used)
            refill(v)
            return state._replace(weighted=total)

        sinks = scoring.by_head("sinks")  # Each warp starts with its share.
        state = Softmax.start(
            WGMMA_ROWS, problem.value_width, work, None if sinks is None else sinks - math.log2(WARPS)
        )
        return lax.fori_loop(work.begin, work.end, attend, state)

    own = task.with_streams(consume)
    peak = mosaic_warps.across_warps("max", own.peak)
    decay = jnp.exp2(own.peak - peak)
    parts = own.total * decay, own.weighted * spread(decay, own.weighted)
    Softmax(peak, *(mosaic_warps.across_warps("sum", part) for part in parts)).store(p, problem, refs, work)


def _by_one_warpgroup(task: Task) -> None:
    """The products and the softmax run one after another, while another program has the same processor."""
    problem, tiling, refs, work, pages = task

    def consume(k: Stream, v: Stream, query: Ref, k_floats: Ref | None, v_floats: Ref | None) -> None:
        task.fill(k, v)
        scoring, state = _start(task, query)

        def attend(block: Array, state: Softmax) -> Softmax:
            refill, first_key = task.refiller(block), task.first_key(block)

            def operand(stream: Stream, floats: Ref | None) -> Ref:
                stored = stream.wait(block)
                return stored if floats is None else _decode(task, stream, stored, floats, first_key)

            products = product(query, operand(k, k_floats))
            refill(k)
            weights, state = state.weigh(*scoring(products, first_key))
            weights = weights.astype(problem.operands)
            weighted = accumulate(state.weighted, weights, _cleared(operand(v, v_floats), work.span, first_key))
            refill(v)
            return state._replace(weighted=weighted)

        lax.fori_loop(work.begin, work.end, attend, state).store(mosaic_rows.WideningProgram(), problem, refs, work)

    floats = (
        None if problem.stored == problem.operands else swizzled((tiling.keys, cache.width), problem.operands)
        for cache in pages.arrays[:2]
    )
    task.with_streams(consume, swizzled((WGMMA_ROWS, problem.head_size), problem.operands), *floats)


def _start(task: Task, query: Ref) -> tuple[Scoring, Softmax]:
    """Put a warpgroup's queries into shared memory, 16 bytes at a time if they need no scale for each row."""
    (problem, _, refs, work, _), p = task, MosaicProgram((), None)
    if problem.stored == problem.operands and problem.head_size % 64 == 0:
        loader = MosaicProgram((), (WGMMA_ROWS, 64))
        tile, scale = load_queries(loader, problem, refs, work, WGMMA_ROWS)
        mosaic_rows.stage(loader, query, jnp.int32(0), tile)
    else:
        query[...], scale = load_queries(p, problem, refs, work, WGMMA_ROWS)
    plgpu.commit_smem()
    scoring = Scoring(p, problem, refs, work, WGMMA_ROWS, scale)
    return scoring, Softmax.start(WGMMA_ROWS, problem.value_width, work, scoring.by_head("sinks"))


def _decode(task: Task, stream: Stream, stored: Ref, floats: Ref, first_key: Array) -> Ref:
    """Turn a block's codes into `floats`.

    No warp still reads the last block's: each has waited for that product, and then for the others at the other
    stream's `commit_smem`.
    """
    keys, width = floats.shape
    decoder = MosaicProgram((), (keys, math.gcd(width, 128)))
    codes = plgpu.load(stored, layout=decoder.layout, optimized=False)
    scales = None if stream.scales is None else gather_block(decoder, task.pages, stream.scales, first_key, keys)
    mosaic_rows.stage(decoder, floats, jnp.int32(0), decoded(task.problem, codes, scales))
    plgpu.commit_smem()
    return floats


def product(query: Ref, keys: Ref) -> Array:
    """`query @ keys.T`, of two blocks in shared memory."""

    def multiply(total: Ref) -> Array:
        plgpu.wgmma(total, query, keys.transpose((1, 0)))
        return total[...]

    return pl.run_scoped(multiply, plgpu.WGMMAAccumulatorRef((query.shape[0], keys.shape[0]), jnp.float32))


def accumulate(total: Array, a: Array, b: Ref) -> Array:
    """`total + a @ b`."""
    return pl.run_state(lambda total: plgpu.wgmma(total, a, b))(plgpu.WGMMAAccumulatorRef.init(total))


def _cleared(values: Ref, span: Span, first_key: Array) -> Ref:
    """Unused rows may hold NaN, which a weight of 0 would not remove."""
    span = span.counted_from(first_key)
    is_cut = span.end < values.shape[0]

    @pl.when(is_cut if span.lowest is None else is_cut | (span.lowest > 0))
    def _() -> None:
        for first in range(0, values.shape[0], WGMMA_ROWS):
            part = values.at[pl.ds(first, WGMMA_ROWS)]
            part[...] = jnp.where(span.holds(first + iota(part.shape, 0)), part[...], 0)
        plgpu.commit_smem()

    return values
