"""The prefill kernel for Hopper's copy engine and tensor cores, in Gluon. `docs/kernels.md` explains the schedule."""

import dataclasses
import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ...interop.contracts.attention import Options, Tables
from ..runtime import Device, Strided, expect_one_device, launch
from ..tiles import at, await_inputs
from .problem import Call
from .scores import Scoring, scored, scoring_of
from .softmax import first_state, result_of, store_lse, store_result, weigh
from .work import Share, Span, find_share, find_span, is_used, unpack


@dataclasses.dataclass(frozen=True)
class Settings:
    consumers: int = 2
    overlap: bool = True
    held: int = 2  # pieces of the queries in registers
    turns: bool = False
    stages: int = 3
    section: int = 0
    ablate: str = ""
    warps: int = 1
    ahead: bool = True


X = Settings()
KEYS = 128
_SIZE, _KEYS = gl.constexpr(128), gl.constexpr(KEYS)
# Latent attention's expanded keys have this many further columns. Blocks are powers of two, so those lie apart.
_TAIL = gl.constexpr(64)
# A row of the swizzle, and so of each copy.
_STRIP = gl.constexpr(64)
_WARPS, _THREADS, _ROWS = gl.constexpr(4), gl.constexpr(128), gl.constexpr(64)

_COALESCED = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16))
_BOXED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=4))
_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))
_OPERAND = gl.constexpr(gl.DotOperandLayout(0, _SUMS.value, k_width=2))
# The rows of `_SUMS`, with 16 adjacent bytes to a thread. Shuffles lead from one to the other.
_WIDENED = gl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], [8, 0], [0, 16], [0, 32], [0, 64]],
        lane_bases=[[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[64, 128],
    )
)
_SCALAR = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class Batch(NamedTuple):
    query_starts: Strided
    kv_bounds: Strided
    schedule: Any
    tokens: int
    sequences: int
    max_keys: int
    programs: int
    splits: int


class Stream(NamedTuple):
    """Queries, keys or values on their way through a ring of shared memory."""

    rings: gl.tuple  # For the first columns, and for the tail if there is one
    arrived: gl.shared_memory_descriptor
    released: gl.shared_memory_descriptor


def supports(q: Tensor, k: Tensor, v: Tensor, options: Options, tables: Tables, device: Device) -> bool:
    """It is for 16-bit values of 128 and keys of 128 or 192, whose scores are only masked."""

    def fits(cache: Tensor, *sizes: int) -> bool:
        # Rows are copied 16 aligned bytes at a time.
        *strides, last = cache.stride()
        aligned = last == 1 and cache.data_ptr() % 16 == 0 and all(stride % 16 == 0 for stride in strides)
        return aligned and cache.itemsize == 2 and cache.shape[-1] in sizes and cache.numel() > 0

    plain = options.soft_cap is None and all(table is None for table in tables)
    return device.capability == 90 and plain and fits(q, 128, 192) and fits(k, 128, 192) and fits(v, _SIZE.value)


def attend(grid: tuple[int, int], k: Tensor, v: Tensor, device: Device, arguments: dict[str, Any]) -> None:
    expect_one_device(arguments | {"k_cache": k, "v_cache": v})
    box = [1, math.gcd(KEYS, arguments["PROBLEM"].page_size), 1, _STRIP.value]
    k_cache, v_cache = (TensorDescriptor.from_tensor(cache, box, _BOXED.value) for cache in (k, v))
    taken = arguments["query_starts"].base.new_empty(1)
    if math.prod(grid) > device.processors:
        launch(_reset_kernel, (1,), warps=1, taken=taken)
    launch(
        _prefill_kernel,
        (min(math.prod(grid), device.processors),),
        warps=4,
        **arguments,
        k_cache=k_cache,
        v_cache=v_cache,
        taken=taken,
        programs=grid[0],
        splits=grid[1],
        X=X if k.shape[-1] == 128 else dataclasses.replace(X, stages=2, held=X.held),
    )


@triton.jit
def _reset_kernel(taken: tl.tensor, PDL: tl.constexpr) -> None:
    await_inputs(PDL)
    tl.store(taken, 0)


@gluon.jit(do_not_specialize=["tokens", "sequences", "pages", "max_keys", "programs", "splits"])
def _prefill_kernel(
    q: Strided,
    k_cache: tma.tensor_descriptor,
    v_cache: tma.tensor_descriptor,
    block_table: Strided | None,
    query_starts: Strided,
    kv_bounds: Strided,
    schedule: gl.tensor | None,
    tables: Tables,
    out: Strided,
    lse: Strided | None,
    taken: gl.tensor,
    tokens: int,
    sequences: int,
    pages: int,
    max_keys: int,
    programs: int,
    splits: int,
    scale: float,
    OPTIONS: gl.constexpr,
    PROBLEM: gl.constexpr,
    X: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    DTYPE: gl.constexpr = q.base.dtype.element_ty
    Q_STAGES: gl.constexpr = 2 if X.held == 0 and PROBLEM.head_size == 128 and X.stages == 2 else 1
    streams = (
        _new_stream(DTYPE, Q_STAGES, X.consumers, _ROWS, PROBLEM.head_size, 32 * X.warps + 1, X.consumers),
        _new_stream(DTYPE, X.stages, 1, _KEYS, PROBLEM.head_size, 1, X.consumers),
        _new_stream(DTYPE, X.stages, 1, _KEYS, _SIZE, 1, X.consumers),
    )
    tickets = gl.allocate_shared_memory(gl.int32, [Q_STAGES, 1], _PLAIN)
    await_inputs(PDL)
    _specialize(
        Call(q, k_cache, v_cache, block_table, tables, out, lse, pages, scale, 0),
        Batch(query_starts, kv_bounds, schedule, tokens, sequences, max_keys, programs, splits),
        streams, tickets, taken, OPTIONS, PROBLEM, X,
    )  # fmt: skip


@gluon.jit
def _specialize(call, batch, streams, tickets, taken, OPTIONS: gl.constexpr, PROBLEM: gl.constexpr, X: gl.constexpr):
    if X.consumers == 2:
        gl.warp_specialize(
            [
                (_consume, (call, batch, streams, tickets, 0, OPTIONS, PROBLEM, X)),
                (_consume, (call, batch, streams, tickets, 1, OPTIONS, PROBLEM, X)),
                (_produce, (call, batch, streams, tickets, taken, OPTIONS, PROBLEM, X)),
            ],
            [_WARPS, X.warps],
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (call, batch, streams, tickets, 0, OPTIONS, PROBLEM, X)),
                (_consume, (call, batch, streams, tickets, 1, OPTIONS, PROBLEM, X)),
                (_consume, (call, batch, streams, tickets, 2, OPTIONS, PROBLEM, X)),
                (_produce, (call, batch, streams, tickets, taken, OPTIONS, PROBLEM, X)),
            ],
            [_WARPS, _WARPS, X.warps],
            [160, 160, 32],
        )


@gluon.jit
def _share_of(batch: Batch, ticket: gl.tensor, PROBLEM: gl.constexpr, X: gl.constexpr) -> gl.tuple:
    program, split = ticket // batch.splits, ticket % batch.splits
    if X.section:
        length = batch.programs // (PROBLEM.kv_heads // X.section)
        section, rest = program // length, program % length
        program = rest // X.section * PROBLEM.kv_heads + section * X.section + rest % X.section
    place = (program, batch.programs, split, batch.splits)
    return find_share(
        batch.query_starts, batch.kv_bounds, batch.schedule, batch.tokens, batch.sequences, batch.max_keys, place, PROBLEM
    )


@gluon.jit
def _produce(call, batch, streams, tickets, taken, OPTIONS: gl.constexpr, PROBLEM: gl.constexpr, X: gl.constexpr):
    q, k, v = streams
    ticket, total, tiles, steps = gl.program_id(0), batch.programs * batch.splits, 0, 0
    while ticket < total:
        share, idle = _share_of(batch, ticket, PROBLEM, X)
        span = find_span(call, share, None, OPTIONS, PROBLEM)
        blocks = gl.where(idle, 0, gl.maximum(span.end - span.begin, 0))
        if not idle:
            _await_release(q, tiles)
            _fetch_queries(call, share, q, tiles, PROBLEM, X)
            _announce(q, tickets, tiles, ticket)
            tiles += 1
        # Keys are needed a step before their values.
        if not X.ahead:
            for i in range(blocks):
                runs = _runs_of(call, share, span, (span.begin + i) * _KEYS, OPTIONS, PROBLEM)
                _fetch(k, steps + i, call.k_cache, runs, share.kv_head)
                _fetch(v, steps + i, call.v_cache, runs, share.kv_head)
            ticket = total
            if total > gl.num_programs(0):
                ticket = gl.num_programs(0) + gl.atomic_add(taken, 1, sem="relaxed")
        for i in range(blocks + 1 if X.ahead else 0):
            if i < blocks:
                runs = _runs_of(call, share, span, (span.begin + i) * _KEYS, OPTIONS, PROBLEM)
                _fetch(k, steps + i, call.k_cache, runs, share.kv_head)
            elif total > gl.num_programs(0):
                ticket = gl.num_programs(0) + gl.atomic_add(taken, 1, sem="relaxed")
            else:
                ticket = total
            if i > 0:
                runs = _runs_of(call, share, span, (span.begin + i - 1) * _KEYS, OPTIONS, PROBLEM)
                _fetch(v, steps + i - 1, call.v_cache, runs, share.kv_head)
        steps += blocks
    _await_release(q, tiles)
    _announce(q, tickets, tiles, -1)
    # A thread's copies must not outlive it.
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _announce(q, tickets, tile, ticket):
    slot = _slot(q, tile)
    async_copy.mbarrier_arrive(q.arrived.index(slot), increment_count=False)
    tickets.index(slot).store(gl.full([1], ticket, gl.int32, gl.BlockedLayout([1], [32], [gl.num_warps()], [0])))
    mbarrier.arrive(q.arrived.index(slot))


@gluon.jit
def _receive(q, tickets, tile):
    _await(q, tile)
    return gl.max(tickets.index(_slot(q, tile)).load(_SCALAR), 0)


@gluon.jit
def _fetch_queries(call, share, q, tile, PROBLEM: gl.constexpr, X: gl.constexpr):
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [X.warps, 1], [1, 0])
    STEP: gl.constexpr = 16 * X.warps
    for part in range(X.consumers * _ROWS // STEP):
        row = share.first_row + part * STEP + gl.arange(0, STEP, gl.SliceLayout(1, LAYOUT))
        token, head, owned = unpack(share, row[:, None].to(gl.uint32), PROBLEM.group)
        for i in gl.static_range(len(q.rings)):
            for strip in gl.static_range(q.rings[i].shape[2] // _STRIP):
                column = i * _SIZE + strip * _STRIP + gl.arange(0, _STRIP, gl.SliceLayout(0, LAYOUT))
                block = q.rings[i].index(_slot(q, tile) * X.consumers + part // (_ROWS // STEP))
                pieces = block._reinterpret(block.dtype, [block.numel // (STEP * _STRIP), STEP, _STRIP], _SWIZZLED)
                target = pieces.index(strip * (_ROWS // STEP) + part % (_ROWS // STEP))
                async_copy.async_copy_global_to_shared(target, at(call.q, (token, head, column[None, :])), owned)


@gluon.jit
def _runs_of(call, share, span, start, OPTIONS: gl.constexpr, PROBLEM: gl.constexpr):
    """The page and row of each of a block's runs. One with no used key names no page, and arrives as zeros."""
    if call.block_table is None:
        return ((0, share.first_key + start),)
    else:  # noqa: RET505
        RUN: gl.constexpr = call.k_cache.block_shape[1]
        runs = ()
        for i in gl.static_range(_KEYS // RUN):
            key = (start + i * RUN).to(gl.uint32)
            page = gl.load(at(call.block_table, (share.sequence, key // PROBLEM.page_size)), key < span.seen_by_any, -1)
            runs += ((page, (key % PROBLEM.page_size).to(gl.int32)),)
        return runs


@gluon.jit
def _fetch(stream: Stream, step: gl.tensor, cache, runs, head) -> None:
    RUN: gl.constexpr = cache.block_shape[1]
    slot = _slot(stream, step)
    _await_release(stream, step)
    arrived = stream.arrived.index(slot)
    mbarrier.expect(arrived, 2 * _KEYS * (_SIZE + (len(stream.rings) - 1) * _TAIL))
    for i in gl.static_range(len(stream.rings)):
        block = stream.rings[i].index(slot)
        boxes = block._reinterpret(block.dtype, [block.shape[1] // _STRIP * len(runs), 1, RUN, 1, _STRIP], _BOXED)
        for run in gl.static_range(len(runs)):
            for strip in gl.static_range(block.shape[1] // _STRIP):
                where = [runs[run][0], runs[run][1], head, i * _SIZE + strip * _STRIP]
                tma.async_copy_global_to_shared(cache, where, arrived, boxes.index(strip * len(runs) + run))


@gluon.jit
def _consume(call, batch, streams, tickets, ROLE: gl.constexpr, OPTIONS: gl.constexpr, PROBLEM: gl.constexpr, X: gl.constexpr):
    q, k, v = streams
    tiles, steps = 0, 0
    if X.turns and ROLE == X.consumers - 1:
        _pass_turn(ROLE, X)
    ticket = _receive(q, tickets, tiles)
    while ticket >= 0:
        share = _share_of(batch, ticket, PROBLEM, X)[0]
        span = find_span(call, share, None, OPTIONS, PROBLEM)
        first_row, blocks = share.first_row + ROLE * _ROWS, gl.maximum(span.end - span.begin, 0)
        if first_row < share.queries * PROBLEM.group:
            row = first_row + gl.arange(0, _ROWS, gl.SliceLayout(1, _SUMS))
            scales = gl.full([_ROWS], call.scale, gl.float32, row.type.layout)
            scoring = scoring_of(call, share, row, scales, OPTIONS, PROBLEM.group)
            peak, total = first_state(call, share, row, PROBLEM.group)
            weighted = gl.zeros([_ROWS, _SIZE], gl.float32, _SUMS)
            if blocks > 0:
                peak, total, weighted = _attend(
                    call, share, span, scoring, streams, tiles, steps, (peak, total, weighted), ROLE, OPTIONS, PROBLEM, X
                )
            else:
                _release(q, tiles)
            attended = gl.convert_layout(result_of(call, share, total, weighted, PROBLEM.has_fp8), _WIDENED)
            stored_row = first_row + gl.arange(0, _ROWS, gl.SliceLayout(1, _WIDENED))
            store_result(call, share, stored_row, gl.arange(0, _SIZE, gl.SliceLayout(0, _WIDENED)), attended, PROBLEM)
            store_lse(call, share, row, peak, total, PROBLEM.group)
        else:
            _release(q, tiles)
            for step in range(steps, steps + blocks):
                _await(k, step)
                _release(k, step)
                _await(v, step)
                _release(v, step)
                if step > steps:
                    _await_turn(ROLE, X)
                    _pass_turn(ROLE, X)
        tiles, steps = tiles + 1, steps + blocks
        ticket = _receive(q, tickets, tiles)


@gluon.jit
def _await_turn(ROLE: gl.constexpr, X: gl.constexpr):
    if X.turns:
        gl.inline_asm_elementwise("bar.sync $1, 256;", "=r,r", [gl.to_tensor(8 + ROLE)], gl.int32, False, 1)


@gluon.jit
def _pass_turn(ROLE: gl.constexpr, X: gl.constexpr):
    if X.turns:
        gl.inline_asm_elementwise("bar.arrive $1, 256;", "=r,r", [gl.to_tensor(8 + (ROLE + 1) % X.consumers)], gl.int32, False, 1)


@gluon.jit
def _weigh(call, share, span, scoring, products, block, peak, total, OPTIONS: gl.constexpr, PROBLEM: gl.constexpr, X: gl.constexpr):
    if X.ablate == "softmax":
        return peak, total + 1, products, total * 0 + 1
    else:
        offset = gl.arange(0, _KEYS, gl.SliceLayout(0, _SUMS))
        products = -products if PROBLEM.negated else products
        scores, factors = scored(call, share, span, scoring, products, block * _KEYS, offset, OPTIONS)
        return weigh(peak, total, scores, factors)


@gluon.jit
def _attend(call, share, span, scoring, streams, tile, first, state, ROLE: gl.constexpr, OPTIONS: gl.constexpr, PROBLEM: gl.constexpr, X: gl.constexpr):
    """A block's softmax runs while the tensor cores weigh the values of the block before."""
    q, k, v = streams
    DTYPE: gl.constexpr = q.rings[0].dtype
    peak, total, weighted = state
    shift = span.begin - first
    last = span.end - 1 - shift
    query = ()
    for i in gl.static_range(len(q.rings)):
        if i < X.held:
            query += (q.rings[i].index(_slot(q, tile) * X.consumers + ROLE).load(_OPERAND),)
        else:
            query += (q.rings[i].index(_slot(q, tile) * X.consumers + ROLE),)
    if X.held >= len(q.rings):
        _release(q, tile)
    else:
        fence_async_shared()
    if X.overlap:
        _await(k, first)
        products = warpgroup_mma_wait(0, [_multiply(query, k, first)])
        _release(k, first)
        peak, total, weights, decay = _weigh(call, share, span, scoring, products, span.begin, peak, total, OPTIONS, PROBLEM, X)
        operand = gl.convert_layout(weights.to(DTYPE), _OPERAND)
        if OPTIONS.forgets:
            if span.lowest > span.begin * _KEYS:
                _await(v, first)
                _clear(v, first, span, span.begin, OPTIONS)
        for step in range(first + 1, last + 1):
            _await(k, step)
            _await_turn(ROLE, X)
            pending_products = _multiply(query, k, step)
            _await(v, step - 1)
            pending_sums = warpgroup_mma(operand, _block(v, step - 1), weighted, is_async=True)
            _pass_turn(ROLE, X)
            products = warpgroup_mma_wait(1, [pending_products])
            _release(k, step)
            peak, total, weights, decay = _weigh(call, share, span, scoring, products, step + shift, peak, total, OPTIONS, PROBLEM, X)
            # The assembler would put the softmax after the wait for the sums, but cannot pass a barrier's loop.
            _await(v, step - 1)
            weighted, weights = warpgroup_mma_wait(0, [pending_sums, weights])
            _release(v, step - 1)
            weighted *= decay[:, None]
            operand = gl.convert_layout(weights.to(DTYPE), _OPERAND)
        if X.held < len(q.rings):
            _release(q, tile)
        _await(v, last)
        if span.end * _KEYS > share.length:
            _clear(v, last, span, span.end - 1, OPTIONS)
        weighted = warpgroup_mma(operand, _block(v, last), weighted)
        _release(v, last)
    else:
        for step in range(first, last + 1):
            _await(k, step)
            products = warpgroup_mma_wait(0, [_multiply(query, k, step)])
            _release(k, step)
            if X.held < len(q.rings) and q.arrived.shape[0] == 1:
                mbarrier.arrive(q.released.index(_slot(q, tile)), pred=step == last)
            peak, total, weights, decay = _weigh(call, share, span, scoring, products, step + shift, peak, total, OPTIONS, PROBLEM, X)
            operand = gl.convert_layout(weights.to(DTYPE), _OPERAND)
            weighted *= decay[:, None]
            _await(v, step)
            weighted = warpgroup_mma(operand, _block(v, step), weighted)
            _release(v, step)
        if X.held < len(q.rings) and q.arrived.shape[0] > 1:
            _release(q, tile)
    return peak, total, weighted


@gluon.jit
def _clear(v, step, span, block, OPTIONS: gl.constexpr):
    """Unused rows may hold NaN, which a weight of 0 would not remove. All consumers write the same bytes."""
    pieces = _block(v, step)._reinterpret(gl.int32, [16, 16, 32], gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0])
    offset = gl.arange(0, 16, gl.SliceLayout(1, LAYOUT))
    for i in range(16):
        used = is_used(span, block * _KEYS + i % 8 * 16, offset, OPTIONS)
        pieces.index(i).store(gl.where(used[:, None], pieces.index(i).load(LAYOUT), 0))
    fence_async_shared()
    gl.thread_barrier()


@gluon.jit
def _multiply(query: gl.tuple, k: Stream, step: gl.tensor) -> gl.tensor:
    """Start the products of the queries and a block of keys."""
    blank = gl.zeros([_ROWS, _KEYS], gl.float32, _SUMS)
    pending = warpgroup_mma(query[0], _block(k, step).permute((1, 0)), blank, use_acc=False, is_async=True)
    if len(k.rings) > 1:
        pending = warpgroup_mma(query[1], k.rings[1].index(_slot(k, step)).permute((1, 0)), pending, is_async=True)
    return pending


@gluon.jit
def _new_stream(DTYPE: gl.constexpr, STAGES: gl.constexpr, EACH: gl.constexpr, ROWS: gl.constexpr, SIZE: gl.constexpr, ARRIVALS: gl.constexpr, CONSUMERS: gl.constexpr) -> Stream:
    rings: gl.tuple = (gl.allocate_shared_memory(DTYPE, [STAGES * EACH, ROWS, _SIZE], _SWIZZLED),)
    if SIZE > _SIZE:
        rings = (rings[0], gl.allocate_shared_memory(DTYPE, [STAGES * EACH, ROWS, _TAIL], _SWIZZLED))
    arrived = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    released = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(STAGES):
        mbarrier.init(arrived.index(slot), count=ARRIVALS)
        mbarrier.init(released.index(slot), count=CONSUMERS)
    return Stream(rings, arrived, released)


@gluon.jit
def _slot(stream, step):
    return (gl.to_tensor(step).to(gl.uint32) % stream.arrived.shape[0]).to(gl.int32)


@gluon.jit
def _lap(stream, step):
    return (gl.to_tensor(step).to(gl.uint32) // stream.arrived.shape[0] & 1).to(gl.int32)


@gluon.jit
def _await(stream: Stream, step: gl.tensor) -> None:
    mbarrier.wait(stream.arrived.index(_slot(stream, step)), _lap(stream, step))


@gluon.jit
def _await_release(stream: Stream, step: gl.tensor) -> None:
    """A new barrier counts as having finished an odd lap."""
    mbarrier.wait(stream.released.index(_slot(stream, step)), _lap(stream, step) ^ 1)


@gluon.jit
def _block(stream: Stream, step: gl.tensor) -> gl.shared_memory_descriptor:
    return stream.rings[0].index(_slot(stream, step))


@gluon.jit
def _release(stream: Stream, step: gl.tensor) -> None:
    gl.thread_barrier()
    mbarrier.arrive(stream.released.index(_slot(stream, step)))
