"""The latent attention body for Hopper's tensor cores, in Gluon. `docs/kernels.md` explains the schedule."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ...interop.latent_plan import HOPPER_COLUMNS, HOPPER_KEYS, HOPPER_ROPE, HOPPER_ROWS
from ..attention.scores import HIDDEN, NO_SCORE, filled
from ..attention.softmax import weigh
from ..attention.work import Share
from ..tiles import at
from .operands import E2M1, RUN, decoded, fetch, load_queries, score_factors
from .problem import Call, Source
from .results import finish, store_columns
from .work import is_used, last_seen, look_up, place_of

_ROWS, _KEYS, _HALF, _ROPE = map(gl.constexpr, (HOPPER_ROWS, HOPPER_KEYS, HOPPER_COLUMNS, HOPPER_ROPE))
_WARPS, _THREADS, _STAGES = gl.constexpr(4), gl.constexpr(128), gl.constexpr(2)
# Of the 504 registers for each thread of three warpgroups. The leader has the rest.
_FOLLOWER_REGISTERS, _PRODUCER_REGISTERS = gl.constexpr(160), gl.constexpr(136)

# In main memory, a thread has 16 bytes of a row.
_COALESCED = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
# Or a run of codes. With four threads to a row, their stores to shared memory meet in no bank.
_RUNS = gl.constexpr(gl.BlockedLayout([1, 1, 16], [8, 4, 1], [4, 1, 1], [2, 1, 0]))
_SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16))
_SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HOPPER_KEYS, 16]))
_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HOPPER_COLUMNS, 16]))


class Shared(NamedTuple):
    """All of shared memory. Queries, and each slot of the ring, are two halves and a rope."""

    queries: gl.shared_memory_descriptor
    query_rope: gl.shared_memory_descriptor
    halves: gl.shared_memory_descriptor
    ropes: gl.shared_memory_descriptor
    weights: gl.shared_memory_descriptor
    factors: gl.shared_memory_descriptor
    arrived: gl.shared_memory_descriptor
    released: gl.shared_memory_descriptor
    published: gl.shared_memory_descriptor


@gluon.jit
def hopper_body(call: Call, share: Share, stretches: gl.tuple, PROBLEM: gl.constexpr, OPERANDS: gl.constexpr) -> None:
    """A producer warpgroup fetches, a leader scores, and the leader and a follower each sum half of the columns."""
    COPIED: gl.constexpr = call.sources[0].cache.base.dtype.element_ty == OPERANDS
    shared = Shared(
        gl.allocate_shared_memory(OPERANDS, [2, _ROWS, _HALF], _SWIZZLED),
        gl.allocate_shared_memory(OPERANDS, [_ROWS, _ROPE], _SWIZZLED),
        gl.allocate_shared_memory(OPERANDS, [2 * _STAGES, _KEYS, _HALF], _SWIZZLED),
        gl.allocate_shared_memory(OPERANDS, [_STAGES, _KEYS, _ROPE], _SWIZZLED),
        gl.allocate_shared_memory(OPERANDS, [_ROWS, _KEYS], _SWIZZLED),
        gl.allocate_shared_memory(gl.float32, [_ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        _new_barriers(_STAGES, _THREADS if COPIED else 1),
        _new_barriers(_STAGES, 2),
        _new_barriers(1, 1),
    )
    gl.warp_specialize(
        [
            (_lead, (call, share, stretches, shared, PROBLEM, OPERANDS)),
            (_follow, (call, share, stretches, shared, PROBLEM)),
            (_produce, (call, share, stretches, shared, COPIED, PROBLEM)),
        ],
        [_WARPS, _WARPS],
        [_FOLLOWER_REGISTERS, _PRODUCER_REGISTERS],
    )


@gluon.jit
def _new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    return barriers


@gluon.jit
def _await(barriers: gl.shared_memory_descriptor, step: gl.tensor) -> None:
    """Wait for a step's turn of the ring. A new barrier counts as having finished the lap before step 0."""
    mbarrier.wait(barriers.index(step & 1), (step >> 1) & 1)


@gluon.jit
def _signal(barrier: gl.shared_memory_descriptor) -> None:
    gl.thread_barrier()
    mbarrier.arrive(barrier)


@gluon.jit
def _produce(
    call: Call, share: Share, stretches: gl.tuple, shared: Shared, COPIED: gl.constexpr, PROBLEM: gl.constexpr
) -> None:
    step = 0
    for i in gl.static_range(len(stretches)):
        if COPIED:
            step = _copy_blocks(call.sources[i], share, stretches[i], shared, step, PROBLEM)
        else:
            step = _decode_blocks(call.sources[i], share, stretches[i], shared, step, PROBLEM)


@gluon.jit
def _copy_blocks(
    source: Source, share: Share, stretch: gl.tuple, shared: Shared, step: gl.tensor, PROBLEM: gl.constexpr
) -> gl.tensor:
    """Rows that are not used may hold NaN, which a weight of 0 would not remove. They arrive as zeros."""
    begin, end, count = stretch
    for block in range(begin, end):
        key = block * _KEYS + gl.arange(0, _KEYS, gl.SliceLayout(1, _COALESCED))[:, None]
        page, row, used = place_of(source, look_up(source, share, count, key, PROBLEM.sparse), key, PROBLEM.sparse)
        rows = at(source.cache, (page, row))
        _await(shared.released, step - _STAGES)
        for i in gl.static_range(len(PROBLEM.pieces)):
            column = gl.arange(0, PROBLEM.pieces[i].width, gl.SliceLayout(0, _COALESCED))[None, :]
            pointers = rows + (PROBLEM.pieces[i].first + column)
            async_copy.async_copy_global_to_shared(_room_for(shared, step, i, PROBLEM), pointers, used)
        async_copy.mbarrier_arrive(shared.arrived.index(step & 1), increment_count=False)
        step += 1
    # A thread's copies must not outlive it.
    async_copy.commit_group()
    async_copy.wait_group(0)
    return step


@gluon.jit
def _decode_blocks(
    source: Source, share: Share, stretch: gl.tuple, shared: Shared, step: gl.tensor, PROBLEM: gl.constexpr
) -> gl.tensor:
    """A whole block of codes waits in registers for its slot, which makes a third stage."""
    begin, end, count = stretch
    offset, run = _counting(_KEYS, 0), _counting(_ROPE // RUN, 1)
    following = look_up(source, share, count, begin * _KEYS + offset, PROBLEM.sparse)
    for block in range(begin, end):
        key = block * _KEYS + offset
        place = place_of(source, following, key, PROBLEM.sparse)
        following = look_up(source, share, count, key + _KEYS, PROBLEM.sparse)
        fetched: gl.tuple = ()
        for i in gl.static_range(len(PROBLEM.pieces)):
            lane = _counting(RUN // 2 if PROBLEM.pieces[i].stored == E2M1 else RUN, 2)
            fetched += (fetch(source, place, run, lane, i, PROBLEM),)
        _await(shared.released, step - _STAGES)
        for i in gl.static_range(len(PROBLEM.pieces)):
            stored, scales = fetched[i]
            values = decoded(stored, scales, i, PROBLEM, gl.bfloat16)
            _room_for(shared, step, i, PROBLEM).store(values)
        fence_async_shared()  # The tensor cores read shared memory by another path than threads write it.
        _signal(shared.arrived.index(step & 1))
        step += 1
    return step


@gluon.jit
def _counting(SIZE: gl.constexpr, AXIS: gl.constexpr) -> gl.tensor:
    """0, 1, ... along one axis of a tile of runs."""
    INNER: gl.constexpr = 1 if AXIS == 0 else 0
    OUTER: gl.constexpr = 1 if AXIS == 2 else 2
    vector = gl.arange(0, SIZE, gl.SliceLayout(INNER, gl.SliceLayout(OUTER, _RUNS)))
    return gl.expand_dims(gl.expand_dims(vector, INNER), OUTER)


@gluon.jit
def _room_for(
    shared: Shared, step: gl.tensor, INDEX: gl.constexpr, PROBLEM: gl.constexpr
) -> gl.shared_memory_descriptor:
    PIECE: gl.constexpr = PROBLEM.pieces[INDEX]
    if PIECE.first == 2 * _HALF:
        return shared.ropes.index(step & 1)
    elif PIECE.width == _HALF:  # noqa: RET505  Triton would compile what follows a return.
        return _values(shared, step, PIECE.first // _HALF)
    else:
        return _values(shared, step, PIECE.first // _HALF).slice(PIECE.first % _HALF, PIECE.width, dim=1)


@gluon.jit
def _values(shared: Shared, step: gl.tensor, HALF: gl.constexpr) -> gl.shared_memory_descriptor:
    return shared.halves.index(2 * (step & 1) + HALF)


@gluon.jit
def _lead(
    call: Call, share: Share, stretches: gl.tuple, shared: Shared, PROBLEM: gl.constexpr, OPERANDS: gl.constexpr
) -> None:
    HAS_ROPE: gl.constexpr = call.q_rope is not None
    _stage_queries(call, share, shared, PROBLEM, OPERANDS)
    row = share.first_row + gl.arange(0, _ROWS, gl.SliceLayout(1, _SCORES))
    peak, total, factors = filled(row, NO_SCORE), filled(row, 0.0), score_factors(call, row)
    sums, step = gl.zeros([_ROWS, _HALF], gl.float32, _SUMS), 0
    offset = gl.arange(0, _KEYS, gl.SliceLayout(0, _SCORES))
    for i in gl.static_range(len(stretches)):
        begin, end, count = stretches[i]
        for block in range(begin, end):
            pending = _start_products(shared, step, HAS_ROPE)
            if PROBLEM.sparse:
                entry = look_up(call.sources[i], share, count, block * _KEYS + offset, True)
                seen = is_used(call.sources[i], entry)[None, :]
            else:
                seen = offset[None, :] <= (last_seen(share, row, PROBLEM) - block * _KEYS)[:, None]
            scores = gl.where(seen, warpgroup_mma_wait(0, [pending]), HIDDEN)
            peak, total, weights, decay = weigh(peak, total, scores, factors)
            _await(shared.released, step - 1)  # The follower has used the last weights.
            shared.weights.store(weights.to(OPERANDS))
            _publish(shared, decay)
            sums = _add_block(sums, gl.convert_layout(decay, gl.SliceLayout(1, _SUMS)), shared, step, 0)
            step += 1
    factors = finish(call, share, row, peak, total, PROBLEM.group)
    _await(shared.released, step - 1)
    _publish(shared, factors)
    _store_half(call, share, shared, sums, gl.convert_layout(factors, gl.SliceLayout(1, _SUMS)), 0, PROBLEM)


@gluon.jit
def _follow(call: Call, share: Share, stretches: gl.tuple, shared: Shared, PROBLEM: gl.constexpr) -> None:
    steps, sums = 0, gl.zeros([_ROWS, _HALF], gl.float32, _SUMS)
    for i in gl.static_range(len(stretches)):
        begin, end, _ = stretches[i]
        steps += end - begin
    for step in range(steps):
        sums = _add_block(sums, _receive(shared, step), shared, step, 1)
    _store_half(call, share, shared, sums, _receive(shared, steps), 1, PROBLEM)


@gluon.jit
def _stage_queries(call: Call, share: Share, shared: Shared, PROBLEM: gl.constexpr, OPERANDS: gl.constexpr) -> None:
    row = share.first_row + gl.arange(0, _ROWS, gl.SliceLayout(1, _COALESCED))
    column = gl.arange(0, _HALF, gl.SliceLayout(0, _COALESCED))
    low = load_queries(call, share, row, column, 0, _HALF, PROBLEM, OPERANDS)
    high = load_queries(call, share, row, column, _HALF, _HALF, PROBLEM, OPERANDS)
    if call.q_rope is not None:
        column = gl.arange(0, _ROPE, gl.SliceLayout(0, _COALESCED))
        shared.query_rope.store(load_queries(call, share, row, column, 2 * _HALF, _ROPE, PROBLEM, OPERANDS))
    shared.queries.index(0).store(low)
    shared.queries.index(1).store(high)
    fence_async_shared()
    gl.thread_barrier()


@gluon.jit
def _start_products(shared: Shared, step: gl.tensor, HAS_ROPE: gl.constexpr) -> gl.tensor:
    _await(shared.arrived, step)
    fence_async_shared()
    products = gl.zeros([_ROWS, _KEYS], gl.float32, _SCORES)
    for half in gl.static_range(2):
        keys = _values(shared, step, half).permute((1, 0))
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
    _signal(shared.published.index(0))


@gluon.jit
def _receive(shared: Shared, step: gl.tensor) -> gl.tensor:
    mbarrier.wait(shared.published.index(0), step & 1)
    return shared.factors.load(gl.SliceLayout(1, _SUMS))


@gluon.jit
def _add_block(sums: gl.tensor, decay: gl.tensor, shared: Shared, step: gl.tensor, HALF: gl.constexpr) -> gl.tensor:
    sums = warpgroup_mma(shared.weights, _values(shared, step, HALF), sums * decay[:, None])
    _signal(shared.released.index(step & 1))
    return sums


@gluon.jit
def _store_half(
    call: Call, share: Share, shared: Shared, sums: gl.tensor, factors: gl.tensor, HALF: gl.constexpr,
    PROBLEM: gl.constexpr,
) -> None:  # fmt: skip
    """A result of the queries' dtype passes through their memory, so that a thread stores 16 bytes at a time."""
    attended, room = sums * factors[:, None], shared.queries.index(HALF)
    if call.out.base.dtype.element_ty == room.dtype:
        room.store(attended.to(room.dtype))
        gl.thread_barrier()
        attended = room.load(_COALESCED)
    row = share.first_row + gl.arange(0, _ROWS, gl.SliceLayout(1, attended.type.layout))
    column = gl.arange(0, _HALF, gl.SliceLayout(0, attended.type.layout))
    store_columns(call, share, row, column, attended, HALF * _HALF, _HALF, PROBLEM)
