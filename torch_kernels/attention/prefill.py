"""The prefill kernel for Hopper's copy engine and tensor cores, in Gluon. `docs/kernels.md` explains the schedule."""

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
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ...interop.contracts.attention import Options, Tables
from ...interop.plans.attention import AttentionPlan
from ...interop.plans.prefill import PrefillTiling, heads_in_section, prefill_registers
from ..runtime import Device, Strided, device_of, expect_one_device, launch
from ..tiles import await_inputs
from .problem import Call
from .scores import Scoring, scored, scoring_of
from .softmax import first_state, result_of, store_lse, store_result, weigh
from .streams import (
    BOXED,
    KEYS,
    QUERY_WARPS,
    ROWS,
    SIZE,
    STRIP,
    Block,
    Stream,
    await_arrival,
    fetch_keys,
    fetch_queries,
    fetch_values,
    new_barriers,
    new_rings,
    new_shares,
    publish,
    receive,
    release,
    slot_of,
)
from .work import Share, Span, find_share, find_span

_registers = triton.constexpr_function(prefill_registers)

# Scores are as wide as results, so the two share a layout.
_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))
_WEIGHTS = gl.constexpr(gl.DotOperandLayout(0, _SUMS.value, k_width=2))
# One shuffle from `_SUMS`, after which four threads store a whole sector. There is no shared memory left for more.
_WIDENED = gl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], [8, 0], [0, 16], [0, 32], [0, 64]],
        lane_bases=[[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[64, 128],
    )
)


class Queue(NamedTuple):
    """The plan's grid, as tickets. `taken` counts those beyond each program's first."""

    taken: gl.tensor
    programs: int
    splits: int
    section: int
    batch: gl.tuple  # The first arguments of `find_share`.


class Streams(NamedTuple):
    """All that a program's warps share."""

    shares: Stream
    q: Stream
    k: Stream
    v: Stream


def supports(q: Tensor, k: Tensor, v: Tensor, options: Options, tables: Tables, device: Device) -> bool:
    """It is for 16-bit values of 128 and keys of 128 or 192, whose scores are only masked."""

    def fits(array: Tensor, *sizes: int) -> bool:
        # Rows are copied 16 aligned bytes at a time, and Triton knows only whether 16 divides a stride.
        *strides, last = array.stride()
        aligned = last == 1 and array.data_ptr() % 16 == 0 and all(stride % 16 == 0 for stride in strides)
        return aligned and array.itemsize == 2 and array.shape[-1] in sizes and array.numel() > 0

    plain, sizes = (
        options.soft_cap is None and all(table is None for table in tables),
        (SIZE.value, (SIZE + STRIP).value),
    )
    return device.capability == 90 and plain and fits(q, *sizes) and fits(k, *sizes) and fits(v, SIZE.value)


def attend(plan: AttentionPlan, tiling: PrefillTiling, k: Tensor, v: Tensor, arguments: dict[str, Any]) -> None:
    """Launch the kernel. `arguments` are those that it shares with the portable one."""
    expect_one_device(arguments | {"k_cache": k, "v_cache": v})
    problem, processors = arguments["PROBLEM"], device_of(k).processors
    programs, splits = plan.grid(problem.kv_heads)
    box = [1, math.gcd(tiling.keys, problem.page_size), 1, STRIP.value]
    taken = arguments["query_starts"].base.new_empty(1)
    if programs * splits > processors:
        launch(_reset_kernel, (1,), warps=1, taken=taken)
    launch(
        _prefill_kernel,
        (min(programs * splits, processors),),
        warps=4,
        **arguments,
        k_cache=TensorDescriptor.from_tensor(k, box, BOXED.value),
        v_cache=TensorDescriptor.from_tensor(v, box, BOXED.value),
        taken=taken,
        programs=programs,
        splits=splits,
        section=heads_in_section(plan, problem.kv_heads, processors),
        STAGES=tiling.stages,
        QUERY_SLOTS=tiling.query_slots(problem.head_size, problem.value_size),
    )


@triton.jit
def _reset_kernel(taken: tl.tensor, PDL: tl.constexpr) -> None:
    await_inputs(PDL)
    tl.store(taken, 0)


@gluon.jit(do_not_specialize=["tokens", "sequences", "pages", "max_keys", "programs", "splits", "section"])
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
    section: int,
    scale: float,
    OPTIONS: gl.constexpr,
    PROBLEM: gl.constexpr,
    STAGES: gl.constexpr,
    QUERY_SLOTS: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    DTYPE: gl.constexpr = q.base.dtype.element_ty
    CONSUMERS: gl.constexpr = PROBLEM.rows // ROWS
    queries = new_rings(DTYPE, QUERY_SLOTS * CONSUMERS, ROWS, PROBLEM.head_size)
    keys, values = new_rings(DTYPE, STAGES, KEYS, PROBLEM.head_size), new_rings(DTYPE, STAGES, KEYS, SIZE)
    streams = Streams(
        new_shares(CONSUMERS + 2),
        Stream(queries, new_barriers(QUERY_SLOTS, 32 * QUERY_WARPS), new_barriers(QUERY_SLOTS, CONSUMERS)),
        Stream(keys, new_barriers(STAGES, 1), new_barriers(STAGES, CONSUMERS)),
        Stream(values, new_barriers(STAGES + 1, 1), new_barriers(STAGES, CONSUMERS)),
    )
    await_inputs(PDL)
    # Assigned to a name, the strides that are compiled in would become values.
    _assign_roles(
        Call(q, k_cache, v_cache, block_table, tables, out, lse, pages, scale, 0),
        Queue(taken, programs, splits, section, (query_starts, kv_bounds, schedule, tokens, sequences, max_keys)),
        streams,
        OPTIONS,
        PROBLEM,
    )


@gluon.jit
def _assign_roles(call: Call, queue: Queue, streams: Streams, OPTIONS: gl.constexpr, PROBLEM: gl.constexpr) -> None:
    """The three producers make up one warpgroup."""
    MANY: gl.constexpr = _registers(PROBLEM.rows // ROWS)[0]
    FEW: gl.constexpr = _registers(PROBLEM.rows // ROWS)[1]
    if PROBLEM.rows == 2 * ROWS:
        gl.warp_specialize(
            [
                (_consume, (call, streams, 0, OPTIONS, PROBLEM)),
                (_consume, (call, streams, 1, OPTIONS, PROBLEM)),
                (_produce_queries, (call, streams, PROBLEM)),
                (_produce_keys, (call, queue, streams, OPTIONS, PROBLEM)),
                (_produce_values, (call, streams, OPTIONS, PROBLEM)),
            ],
            [4, QUERY_WARPS, 1, 1],
            [MANY, FEW, FEW, FEW],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (call, streams, 0, OPTIONS, PROBLEM)),
                (_consume, (call, streams, 1, OPTIONS, PROBLEM)),
                (_consume, (call, streams, 2, OPTIONS, PROBLEM)),
                (_produce_queries, (call, streams, PROBLEM)),
                (_produce_keys, (call, queue, streams, OPTIONS, PROBLEM)),
                (_produce_values, (call, streams, OPTIONS, PROBLEM)),
            ],
            [4, 4, QUERY_WARPS, 1, 1],
            [MANY, MANY, FEW, FEW, FEW],
        )


@gluon.jit
def _produce_keys(call: Call, queue: Queue, streams: Streams, OPTIONS: gl.constexpr, PROBLEM: gl.constexpr) -> None:
    """This warp runs furthest ahead, so it draws the tickets."""
    ticket, tickets, tile, step = gl.program_id(0), queue.programs * queue.splits, 0, 0
    while ticket < tickets:
        share, idle = find_share(*queue.batch, _place_of(queue, ticket, PROBLEM.kv_heads), PROBLEM)
        if not idle:
            publish(streams.shares, tile, share)
            span = find_span(call, share, None, OPTIONS, PROBLEM)
            for block in range(span.begin, span.end):
                fetch_keys(streams.k, step, call, Block(share, block * KEYS, span.seen_by_any), PROBLEM.page_size)
                step += 1
            tile += 1
        ticket = gl.num_programs(0)
        if ticket < tickets:
            ticket += gl.atomic_add(queue.taken, 1, sem="relaxed")
    publish(streams.shares, tile, Share(0, 0, 0, 0, 0, 0, 0, 0, 0, 0))


@gluon.jit
def _place_of(queue: Queue, ticket: gl.tensor, KV_HEADS: gl.constexpr) -> gl.tuple:
    """A ticket's place in the plan's grid."""
    rank, length = ticket // queue.splits, queue.programs // KV_HEADS * queue.section
    tile, kv_head = rank % length // queue.section, rank // length * queue.section + rank % queue.section
    return tile * KV_HEADS + kv_head, queue.programs, ticket % queue.splits, queue.splits


@gluon.jit
def _produce_values(call: Call, streams: Streams, OPTIONS: gl.constexpr, PROBLEM: gl.constexpr) -> None:
    tile, step, cuts = 0, 0, 0
    share = receive(streams.shares, tile)
    while share.splits > 0:
        span = find_span(call, share, None, OPTIONS, PROBLEM)
        for block in range(span.begin, span.end):
            keys = Block(share, block * KEYS, span.seen_by_any)
            first = gl.maximum(span.lowest - block * KEYS, 0) if OPTIONS.forgets else 0
            end = gl.minimum(share.length - block * KEYS, KEYS)
            cuts = fetch_values(streams.v, step, call, keys, (first, end), cuts, PROBLEM.page_size)
            step += 1
        release(streams.shares, tile)
        tile += 1
        share = receive(streams.shares, tile)


@gluon.jit
def _produce_queries(call: Call, streams: Streams, PROBLEM: gl.constexpr) -> None:
    tile = 0
    share = receive(streams.shares, tile)
    while share.splits > 0:
        fetch_queries(streams.q, tile, call, share, PROBLEM)
        release(streams.shares, tile)
        tile += 1
        share = receive(streams.shares, tile)
    # A thread's copies must not outlive it.
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _consume(call: Call, streams: Streams, ROLE: gl.constexpr, OPTIONS: gl.constexpr, PROBLEM: gl.constexpr) -> None:
    """Where it has no rows, as in a decode's tile, a consumer only lets the blocks pass."""
    tile, first = 0, 0
    share = receive(streams.shares, tile)
    while share.splits > 0:
        span = find_span(call, share, None, OPTIONS, PROBLEM)
        end = first + gl.maximum(span.end - span.begin, 0)
        await_arrival(streams.q, tile)
        if share.first_row + ROLE * ROWS < share.queries * PROBLEM.group:
            _attend(call, share, span, streams, tile, first, end, ROLE, OPTIONS, PROBLEM)
        else:
            release(streams.q, tile)
            for step in range(first, end):
                await_arrival(streams.k, step)
                release(streams.k, step)
                await_arrival(streams.v, step)
                release(streams.v, step)
        release(streams.shares, tile)
        tile, first = tile + 1, end
        share = receive(streams.shares, tile)


@gluon.jit
def _attend(
    call: Call, share: Share, span: Span, streams: Streams, tile: gl.tensor, first: gl.tensor, end: gl.tensor,
    ROLE: gl.constexpr, OPTIONS: gl.constexpr, PROBLEM: gl.constexpr,
) -> None:  # fmt: skip
    """Fold the blocks of the steps from `first` to `end` into a consumer's rows, and store the result."""
    shares, q, k, v = streams
    first_row, shift = share.first_row + ROLE * ROWS, span.begin - first
    row = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, _SUMS))
    scales = gl.full([ROWS], call.scale, gl.float32, row.type.layout)
    scoring = scoring_of(call, share, row, scales, OPTIONS, PROBLEM.group)
    peak, total = first_state(call, share, row, PROBLEM.group)
    weighted, own = gl.zeros([ROWS, SIZE], gl.float32, _SUMS), slot_of(q, tile) * (PROBLEM.rows // ROWS) + ROLE
    fence_async_shared()  # The tensor cores read shared memory by another path than the queries took.

    if PROBLEM.rows > 2 * ROWS:
        # The other two consumers keep the tensor cores busy during this one's softmax.
        for step in range(first, end):
            products = warpgroup_mma_wait(0, [_multiply(q, own, k, step)])
            release(k, step)
            peak, total, weights, decay = _weigh(
                call, share, span, scoring, products, step + shift, peak, total, OPTIONS, PROBLEM
            )
            weighted = warpgroup_mma_wait(0, [_add(weighted * decay[:, None], _as_operand(weights, v), v, step)])
            release(v, step)
        release(q, tile)
    elif first < end:
        # A block's softmax runs while the tensor cores weigh the values of the block before.
        products = warpgroup_mma_wait(0, [_multiply(q, own, k, first)])
        release(k, first)
        peak, total, weights, decay = _weigh(
            call, share, span, scoring, products, span.begin, peak, total, OPTIONS, PROBLEM
        )
        operand = _as_operand(weights, v)
        for step in range(first + 1, end):
            pending_products = _multiply(q, own, k, step)
            pending_sums = _add(weighted, operand, v, step - 1)
            products = warpgroup_mma_wait(1, [pending_products])
            release(k, step)
            peak, total, weights, decay = _weigh(
                call, share, span, scoring, products, step + shift, peak, total, OPTIONS, PROBLEM
            )
            # The assembler would put the softmax after the wait for the sums, but cannot pass a barrier's loop.
            await_arrival(v, step - 1)
            weighted, weights = warpgroup_mma_wait(0, [pending_sums, weights])
            release(v, step - 1)
            weighted, operand = weighted * decay[:, None], _as_operand(weights, v)
        release(q, tile)
        weighted = warpgroup_mma_wait(0, [_add(weighted, operand, v, end - 1)])
        release(v, end - 1)
    else:
        release(q, tile)

    # Read again, the share needs no registers in the loop.
    share = receive(shares, tile)
    first_row = share.first_row + ROLE * ROWS
    attended = gl.convert_layout(result_of(call, share, total, weighted, PROBLEM.has_fp8), _WIDENED)
    stored_row = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, _WIDENED))
    store_result(call, share, stored_row, gl.arange(0, SIZE, gl.SliceLayout(0, _WIDENED)), attended, PROBLEM)
    store_lse(call, share, first_row + gl.arange(0, ROWS, row.type.layout), peak, total, PROBLEM.group)


@gluon.jit
def _multiply(q: Stream, own: gl.tensor, k: Stream, step: gl.tensor) -> gl.tensor:
    """Start the products of a consumer's queries and a block of keys."""
    await_arrival(k, step)
    products = gl.zeros([ROWS, KEYS], gl.float32, _SUMS)
    for i in gl.static_range(len(k.rings)):
        keys = k.rings[i].index(slot_of(k, step)).permute((1, 0))
        products = warpgroup_mma(q.rings[i].index(own), keys, products, use_acc=i > 0, is_async=True)
    return products


@gluon.jit
def _weigh(
    call: Call, share: Share, span: Span, scoring: Scoring, products: gl.tensor, block: gl.tensor, peak: gl.tensor,
    total: gl.tensor, OPTIONS: gl.constexpr, PROBLEM: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    offset, products = gl.arange(0, KEYS, gl.SliceLayout(0, _SUMS)), -products if PROBLEM.negated else products
    return weigh(peak, total, *scored(call, share, span, scoring, products, block * KEYS, offset, OPTIONS))


@gluon.jit
def _as_operand(weights: gl.tensor, v: Stream) -> gl.tensor:
    return gl.convert_layout(weights.to(v.rings[0].dtype), _WEIGHTS)


@gluon.jit
def _add(weighted: gl.tensor, weights: gl.tensor, v: Stream, step: gl.tensor) -> gl.tensor:
    """Start adding a block's values."""
    await_arrival(v, step)
    return warpgroup_mma(weights, v.rings[0].index(slot_of(v, step)), weighted, is_async=True)
