"""The latent attention body for Hopper's tensor cores, in Gluon. `docs/kernels.md` explains the schedule."""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ...interop.plans.latent import HOPPER_COLUMNS, HOPPER_KEYS, hopper_registers
from ..attention.scores import HIDDEN, NO_SCORE, filled
from ..attention.softmax import weigh
from ..attention.streams import new_barriers
from ..attention.work import Share
from ..runtime import Strided
from .operands import load_queries, score_factors
from .problem import Call
from .producer import COALESCED, COLUMNS, KEYS, ROPE, ROWS, STAGES, Shared, await_step, half_of, produce, signal
from .results import finish, store_columns
from .work import last_seen

_WARPS, _THREADS = gl.constexpr(4), gl.constexpr(128)
_registers = triton.constexpr_function(hopper_registers)

_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16))
_SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HOPPER_KEYS, 16]))
_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HOPPER_COLUMNS, 16]))


@gluon.jit
def hopper_body(call: Call, share: Share, stretches: gl.tuple, PROBLEM: gl.constexpr, OPERANDS: gl.constexpr) -> None:
    """A producer warpgroup fetches, a leader scores, and the leader and a follower each sum half of the columns."""
    COPIED: gl.constexpr = call.sources[0].cache.base.dtype.element_ty == OPERANDS
    shared = Shared(
        gl.allocate_shared_memory(OPERANDS, [2, ROWS, COLUMNS], _SWIZZLED),
        gl.allocate_shared_memory(OPERANDS, [ROWS, ROPE], _SWIZZLED),
        gl.allocate_shared_memory(OPERANDS, [2 * STAGES, KEYS, COLUMNS], _SWIZZLED),
        gl.allocate_shared_memory(OPERANDS, [STAGES, KEYS, ROPE], _SWIZZLED),
        gl.allocate_shared_memory(gl.float32, [STAGES, KEYS], _PLAIN),
        gl.allocate_shared_memory(OPERANDS, [ROWS, KEYS], _SWIZZLED),
        gl.allocate_shared_memory(gl.float32, [ROWS], _PLAIN),
        new_barriers(STAGES, _THREADS + 1 if COPIED else 1),  # Each thread's copies arrive by themselves.
        new_barriers(STAGES, 2),
        new_barriers(1, 1),
    )
    steps = 0
    for i in gl.static_range(len(stretches)):
        begin, end, _ = stretches[i]
        steps += end - begin
    gl.warp_specialize(
        [
            (_lead, (call, share, stretches[0][0], steps, shared, PROBLEM, OPERANDS)),
            (_follow, (call, share, steps, shared, PROBLEM)),
            (produce, (call, share, stretches, shared, COPIED, PROBLEM)),
        ],
        [_WARPS, _WARPS],
        [_registers(not COPIED)[1], _registers(not COPIED)[2]],
    )


@gluon.jit
def _lead(
    call: Call, share: Share, begin: gl.tensor, steps: gl.tensor, shared: Shared, PROBLEM: gl.constexpr,
    OPERANDS: gl.constexpr,
) -> None:  # fmt: skip
    HAS_ROPE: gl.constexpr = call.q_rope is not None
    _stage_queries(call, share, shared, PROBLEM, OPERANDS)
    row = share.first_row + gl.arange(0, ROWS, gl.SliceLayout(1, _SCORES))
    peak, total, factors = filled(row, NO_SCORE), filled(row, 0.0), score_factors(call, row)
    sums = gl.zeros([ROWS, COLUMNS], gl.float32, _SUMS)
    for step in range(steps):
        pending, first = _start_products(shared, step, HAS_ROPE), (begin + step) * KEYS
        if PROBLEM.sparse:
            biases = shared.biases.index(step & 1).load(gl.SliceLayout(0, _SCORES))
        scores = warpgroup_mma_wait(0, [pending])
        if PROBLEM.sparse:
            scores += biases[None, :]
        elif first + KEYS - 1 > last_seen(share, share.first_row, PROBLEM):
            offset = gl.arange(0, KEYS, gl.SliceLayout(0, _SCORES))
            scores = gl.where(offset[None, :] <= (last_seen(share, row, PROBLEM) - first)[:, None], scores, HIDDEN)
        peak, total, weights, decay = weigh(peak, total, scores, factors)
        await_step(shared.released, step - 1)  # The follower has used the last weights.
        shared.weights.store(weights.to(OPERANDS))
        _publish(shared, decay)
        sums = _add_block(sums, gl.convert_layout(decay, gl.SliceLayout(1, _SUMS)), shared, step, 0)
    factors = finish(call, share, row, peak, total, PROBLEM)
    await_step(shared.released, steps - 1)
    _publish(shared, factors)
    _store_half(call, share, shared, sums, gl.convert_layout(factors, gl.SliceLayout(1, _SUMS)), 0, PROBLEM)


@gluon.jit
def _follow(call: Call, share: Share, steps: gl.tensor, shared: Shared, PROBLEM: gl.constexpr) -> None:
    sums = gl.zeros([ROWS, COLUMNS], gl.float32, _SUMS)
    for step in range(steps):
        sums = _add_block(sums, _receive(shared, step), shared, step, 1)
    _store_half(call, share, shared, sums, _receive(shared, steps), 1, PROBLEM)


@gluon.jit
def _stage_queries(call: Call, share: Share, shared: Shared, PROBLEM: gl.constexpr, OPERANDS: gl.constexpr) -> None:
    row = share.first_row + gl.arange(0, ROWS, gl.SliceLayout(1, COALESCED))
    column = gl.arange(0, COLUMNS, gl.SliceLayout(0, COALESCED))
    low = load_queries(call, share, row, column, 0, COLUMNS, PROBLEM, OPERANDS)
    high = load_queries(call, share, row, column, COLUMNS, COLUMNS, PROBLEM, OPERANDS)
    if call.q_rope is not None:
        column = gl.arange(0, ROPE, gl.SliceLayout(0, COALESCED))
        shared.query_rope.store(load_queries(call, share, row, column, 2 * COLUMNS, ROPE, PROBLEM, OPERANDS))
    shared.queries.index(0).store(low)
    shared.queries.index(1).store(high)
    fence_async_shared()
    gl.thread_barrier()


@gluon.jit
def _start_products(shared: Shared, step: gl.tensor, HAS_ROPE: gl.constexpr) -> gl.tensor:
    await_step(shared.arrived, step)
    fence_async_shared()
    products = gl.zeros([ROWS, KEYS], gl.float32, _SCORES)
    for half in gl.static_range(2):
        keys = half_of(shared, step, half).permute((1, 0))
        products = warpgroup_mma(shared.queries.index(half), keys, products, use_acc=half > 0, is_async=True)
    if HAS_ROPE:
        keys = shared.ropes.index(step & 1).permute((1, 0))
        products = warpgroup_mma(shared.query_rope, keys, products, is_async=True)
    return products


@gluon.jit
def _publish(shared: Shared, factors: gl.tensor) -> None:
    """Hand the follower a factor for each row's sums, and any weights."""
    shared.factors.store(factors)
    fence_async_shared()
    signal(shared.published.index(0))


@gluon.jit
def _receive(shared: Shared, step: gl.tensor) -> gl.tensor:
    mbarrier.wait(shared.published.index(0), step & 1)
    return shared.factors.load(gl.SliceLayout(1, _SUMS))


@gluon.jit
def _add_block(sums: gl.tensor, decay: gl.tensor, shared: Shared, step: gl.tensor, HALF: gl.constexpr) -> gl.tensor:
    sums = warpgroup_mma(shared.weights, half_of(shared, step, HALF), sums * decay[:, None])
    signal(shared.released.index(step & 1))
    return sums


@gluon.jit
def _store_half(
    call: Call, share: Share, shared: Shared, sums: gl.tensor, factors: gl.tensor, HALF: gl.constexpr,
    PROBLEM: gl.constexpr,
) -> None:  # fmt: skip
    attended, room = sums * factors[:, None], shared.queries.index(HALF)
    if PROBLEM.leading and share.splits == 1:
        _store_through(room, call.whole.out, share, attended, HALF, PROBLEM)
    else:
        _store_through(room, call.results.out, share, attended, HALF, PROBLEM)


@gluon.jit
def _store_through(
    room: gl.shared_memory_descriptor, out: Strided, share: Share, attended: gl.tensor, HALF: gl.constexpr,
    PROBLEM: gl.constexpr,
) -> None:  # fmt: skip
    """A result of the queries' dtype passes through their memory, so that a thread stores 16 bytes at a time."""
    if out.base.dtype.element_ty == room.dtype:
        room.store(attended.to(room.dtype))
        gl.thread_barrier()
        attended = room.load(COALESCED)
    row = share.first_row + gl.arange(0, ROWS, gl.SliceLayout(1, attended.type.layout))
    column = gl.arange(0, COLUMNS, gl.SliceLayout(0, attended.type.layout))
    store_columns(out, share, row, column, attended, HALF * COLUMNS, COLUMNS, PROBLEM)
