"""The prefill body for Hopper's tensor cores, in Gluon. `docs/kernels.md` explains the schedule."""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ...interop.contracts.attention import Options, Tables
from ..runtime import Device, Strided
from .operands import load_queries, pointers_to
from .problem import Call
from .scores import Scoring, scored, scoring_of
from .softmax import first_state, result_of, store_lse, store_result, weigh
from .work import Share, Span, first_key_of, is_used, look_up, place_of

# A program's rows, and the keys in a block.
ROWS, KEYS = 128, 128
_SIZE, _KEYS, _STAGES = gl.constexpr(128), gl.constexpr(KEYS), gl.constexpr(2)
# Latent attention's expanded keys have this many further columns. Blocks are powers of two, so those lie apart.
_TAIL = gl.constexpr(64)
# A warpgroup's warps and threads, and the rows of its products.
_WARPS, _THREADS, _ROWS = gl.constexpr(4), gl.constexpr(128), gl.constexpr(ROWS // 2)
# A processor has 504 registers for each thread of three warpgroups.
_CONSUMER_REGISTERS, _PRODUCER_REGISTERS = gl.constexpr(224), gl.constexpr(56)

# In main memory, a thread has 16 bytes of a row. Scores are as wide as results, so the two share a layout.
_COALESCED = gl.constexpr(gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))
_SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16))
_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))
_WEIGHTS = gl.constexpr(gl.DotOperandLayout(0, _SUMS.value, k_width=2))


class Stream(NamedTuple):
    """The keys or the values on their way through a ring of shared memory."""

    rings: gl.tuple  # For the first columns, and for the tail if there is one
    arrived: gl.shared_memory_descriptor
    released: gl.shared_memory_descriptor


def supports(k: Tensor, v: Tensor, options: Options, tables: Tables, device: Device) -> bool:
    """It is for 16-bit values of 128 and keys of 128 or 192, whose scores are only masked."""

    def fits(cache: Tensor, *sizes: int) -> bool:
        # Rows are copied 16 aligned bytes at a time.
        *strides, last = cache.stride()
        aligned = last == 1 and cache.data_ptr() % 16 == 0 and all(stride % 8 == 0 for stride in strides)
        return aligned and cache.itemsize == 2 and cache.shape[-1] in sizes

    plain = options.soft_cap is None and all(table is None for table in tables)
    return device.capability == 90 and plain and fits(k, _SIZE.value, (_SIZE + _TAIL).value) and fits(v, _SIZE.value)


@gluon.jit
def hopper_body(call: Call, share: Share, span: Span, OPTIONS: gl.constexpr, PROBLEM: gl.constexpr) -> None:
    """A producer warpgroup fetches for two consumers. Where the second has no rows, the first is alone."""
    DTYPE: gl.constexpr = call.q.base.dtype.element_ty
    alone = share.first_row + _ROWS >= share.queries * PROBLEM.group
    k, v = _new_stream(alone, DTYPE, PROBLEM.head_size), _new_stream(alone, DTYPE, _SIZE)
    gl.warp_specialize(
        [
            (_consume, (call, share, span, k, v, 0, OPTIONS, PROBLEM)),
            (_consume, (call, share, span, k, v, 1, OPTIONS, PROBLEM)),
            (_produce, (call, share, span, k, v, OPTIONS, PROBLEM)),
        ],
        [_WARPS, _WARPS],
        [_CONSUMER_REGISTERS, _PRODUCER_REGISTERS],
    )


@gluon.jit
def _produce(
    call: Call, share: Share, span: Span, k: Stream, v: Stream, OPTIONS: gl.constexpr, PROBLEM: gl.constexpr
) -> None:
    offset = gl.arange(0, _KEYS, gl.SliceLayout(1, _COALESCED))
    for step in range(span.end - span.begin):
        start = first_key_of(call, span, span.begin + step, _KEYS)
        page = look_up(call, share, span, span.begin + step, offset, PROBLEM)
        place, used = place_of(call, share, page, start, offset, PROBLEM), is_used(span, start, offset, OPTIONS)
        _fetch(k, step, call.k_cache, place, used)
        _fetch(v, step, call.v_cache, place, used)
    # A thread's copies must not outlive it.
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _consume(
    call: Call,
    share: Share,
    span: Span,
    k: Stream,
    v: Stream,
    ROLE: gl.constexpr,
    OPTIONS: gl.constexpr,
    PROBLEM: gl.constexpr,
) -> None:
    first_row = share.first_row + ROLE * _ROWS
    if first_row < share.queries * PROBLEM.group:
        stored_row = first_row + gl.arange(0, _ROWS, gl.SliceLayout(1, _COALESCED))
        column = gl.arange(0, _SIZE, gl.SliceLayout(0, _COALESCED))
        query: gl.tuple = (_shared_queries(call, share, stored_row, column, PROBLEM),)
        if len(k.rings) > 1:
            query = (query[0], _shared_queries(call, share, stored_row, _tail_columns(), PROBLEM))
        fence_async_shared()
        gl.thread_barrier()

        row = first_row + gl.arange(0, _ROWS, gl.SliceLayout(1, _SUMS))
        scales = gl.full([_ROWS], call.scale, gl.float32, row.type.layout)
        scoring = scoring_of(call, share, row, scales, OPTIONS, PROBLEM.group)
        peak, total = first_state(call, share, row, PROBLEM.group)
        weighted = gl.zeros([_ROWS, _SIZE], gl.float32, _SUMS)
        if span.begin < span.end:
            peak, total, weighted = _attend(call, share, span, scoring, query, k, v, (peak, total, weighted), OPTIONS)

        attended = result_of(call, share, total, weighted, PROBLEM.has_fp8)
        store_result(call, share, stored_row, column, gl.convert_layout(attended, _COALESCED), PROBLEM)
        store_lse(call, share, row, peak, total, PROBLEM.group)


@gluon.jit
def _attend(
    call: Call,
    share: Share,
    span: Span,
    scoring: Scoring,
    query: gl.tuple,
    k: Stream,
    v: Stream,
    state: gl.tuple,
    OPTIONS: gl.constexpr,
) -> gl.tuple:
    """A block's softmax runs while the tensor cores weigh the values of the block before."""
    peak, total, weighted = state
    offset = gl.arange(0, _KEYS, gl.SliceLayout(0, _SUMS))
    first, steps = 0, span.end - span.begin
    _await(k, first)
    fence_async_shared()  # The tensor cores read shared memory by another path than the copies wrote it.
    products = warpgroup_mma_wait(0, [_multiply(query, k, first)])
    _release(k, first)
    start = first_key_of(call, span, span.begin, _KEYS)
    scores, factors = scored(call, share, span, scoring, products, start, offset, OPTIONS)
    peak, total, weights, decay = weigh(peak, total, scores, factors)
    operand = gl.convert_layout(weights.to(query[0].dtype), _WEIGHTS)
    _await(v, first)
    for step in range(1, steps):
        _await(k, step)
        fence_async_shared()
        pending_products = _multiply(query, k, step)
        pending_sums = warpgroup_mma(operand, _block(v, step - 1), weighted, is_async=True)
        products = warpgroup_mma_wait(1, [pending_products])
        _release(k, step)
        start = first_key_of(call, span, span.begin + step, _KEYS)
        scores, factors = scored(call, share, span, scoring, products, start, offset, OPTIONS)
        peak, total, weights, decay = weigh(peak, total, scores, factors)
        # The assembler would put the softmax after the wait for the sums, but cannot pass a barrier's loop.
        _await(v, step)
        weighted, weights = warpgroup_mma_wait(0, [pending_sums, weights])
        _release(v, step - 1)
        weighted *= decay[:, None]
        operand = gl.convert_layout(weights.to(query[0].dtype), _WEIGHTS)
    fence_async_shared()
    return peak, total, warpgroup_mma(operand, _block(v, steps - 1), weighted)


@gluon.jit
def _tail_columns() -> gl.tensor:
    return _SIZE + gl.arange(0, _TAIL, gl.SliceLayout(0, _COALESCED))


@gluon.jit
def _shared_queries(
    call: Call, share: Share, row: gl.tensor, column: gl.tensor, PROBLEM: gl.constexpr
) -> gl.shared_memory_descriptor:
    query = load_queries(call, share, row, column, PROBLEM)
    return gl.allocate_shared_memory(query.dtype, query.shape, _SWIZZLED, -query if PROBLEM.negated else query)


@gluon.jit
def _multiply(query: gl.tuple, k: Stream, step: gl.tensor) -> gl.tensor:
    """Start the products of the queries and a block of keys."""
    blank = gl.zeros([_ROWS, _KEYS], gl.float32, _SUMS)
    pending = warpgroup_mma(query[0], _block(k, step).permute((1, 0)), blank, use_acc=False, is_async=True)
    if len(k.rings) > 1:
        pending = warpgroup_mma(query[1], k.rings[1].index(step % _STAGES).permute((1, 0)), pending, is_async=True)
    return pending


@gluon.jit
def _new_stream(alone: gl.tensor, DTYPE: gl.constexpr, SIZE: gl.constexpr) -> Stream:
    """Each of the producer's threads arrives, and one thread of each consumer that has rows."""
    rings: gl.tuple = (gl.allocate_shared_memory(DTYPE, [_STAGES, _KEYS, _SIZE], _SWIZZLED),)
    if SIZE > _SIZE:
        rings = (rings[0], gl.allocate_shared_memory(DTYPE, [_STAGES, _KEYS, _TAIL], _SWIZZLED))
    arrived = gl.allocate_shared_memory(gl.int64, [_STAGES, 1], mbarrier.MBarrierLayout())
    released = gl.allocate_shared_memory(gl.int64, [_STAGES, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(_STAGES):
        mbarrier.init(arrived.index(slot), count=_THREADS)
        if alone:
            mbarrier.init(released.index(slot), count=1)
        else:
            mbarrier.init(released.index(slot), count=2)
    return Stream(rings, arrived, released)


@gluon.jit
def _fetch(stream: Stream, step: gl.tensor, cache: Strided, place: gl.tuple, used: gl.tensor) -> None:
    """Rows that are not `used` may hold NaN, which a weight of 0 would not remove. They arrive as zeros."""
    slot, lap = step % _STAGES, step // _STAGES
    mbarrier.wait(stream.released.index(slot), (lap + 1) & 1)  # A new barrier counts as having finished an odd lap.
    pointers = pointers_to(cache, place, gl.arange(0, _SIZE, gl.SliceLayout(0, _COALESCED))[None, :])
    async_copy.async_copy_global_to_shared(stream.rings[0].index(slot), pointers, used[:, None])
    if len(stream.rings) > 1:
        pointers = pointers_to(cache, place, _tail_columns()[None, :])
        async_copy.async_copy_global_to_shared(stream.rings[1].index(slot), pointers, used[:, None])
    async_copy.mbarrier_arrive(stream.arrived.index(slot), increment_count=False)


@gluon.jit
def _await(stream: Stream, step: gl.tensor) -> None:
    mbarrier.wait(stream.arrived.index(step % _STAGES), (step // _STAGES) & 1)


@gluon.jit
def _block(stream: Stream, step: gl.tensor) -> gl.shared_memory_descriptor:
    return stream.rings[0].index(step % _STAGES)


@gluon.jit
def _release(stream: Stream, step: gl.tensor) -> None:
    gl.thread_barrier()
    mbarrier.arrive(stream.released.index(step % _STAGES))
