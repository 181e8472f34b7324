"""The warpgroup that brings blocks of rows to Hopper's tensor cores, in Gluon. The copy engine cannot follow a list."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
)

from ...interop.plans.latent import HOPPER_COLUMNS, HOPPER_KEYS, HOPPER_ROPE, HOPPER_ROWS
from ..attention.scores import HIDDEN
from ..attention.work import Share
from ..tiles import at
from .operands import E2M1, RUN, decoded, fetch
from .problem import Call, Source
from .work import look_up, place_of

ROWS, KEYS, COLUMNS, ROPE = map(gl.constexpr, (HOPPER_ROWS, HOPPER_KEYS, HOPPER_COLUMNS, HOPPER_ROPE))
STAGES, _LINE = gl.constexpr(2), gl.constexpr(128)

# In main memory, a thread has 16 bytes of a row.
COALESCED = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
# Or a run of codes. With four threads to a row, their stores to shared memory meet in no bank.
_RUNS = gl.constexpr(gl.BlockedLayout([1, 1, 16], [8, 4, 1], [4, 1, 1], [2, 1, 0]))
_LANES = gl.constexpr(gl.SliceLayout(0, gl.SliceLayout(0, _RUNS.value)))


class Shared(NamedTuple):
    """All of shared memory. Queries, and each slot of the ring, are two halves and a rope."""

    queries: gl.shared_memory_descriptor
    query_rope: gl.shared_memory_descriptor
    halves: gl.shared_memory_descriptor
    ropes: gl.shared_memory_descriptor
    biases: gl.shared_memory_descriptor  # for each key of a list: 0, or -inf if it is not used
    weights: gl.shared_memory_descriptor
    factors: gl.shared_memory_descriptor
    arrived: gl.shared_memory_descriptor
    released: gl.shared_memory_descriptor
    published: gl.shared_memory_descriptor


@gluon.jit
def await_step(barriers: gl.shared_memory_descriptor, step: gl.tensor) -> None:
    """Wait for a step's turn of the ring. A new barrier counts as having finished the lap before step 0."""
    mbarrier.wait(barriers.index(step & 1), (step >> 1) & 1)


@gluon.jit
def signal(barrier: gl.shared_memory_descriptor) -> None:
    """Arrive once, for a whole warpgroup."""
    gl.thread_barrier()
    mbarrier.arrive(barrier)


@gluon.jit
def produce(
    call: Call, share: Share, stretches: gl.tuple, shared: Shared, COPIED: gl.constexpr, PROBLEM: gl.constexpr
) -> None:
    """Bring the blocks of each source. They take the slots of a ring in turn, one for each step."""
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
        key = block * KEYS + gl.arange(0, KEYS, gl.SliceLayout(1, COALESCED))
        page, row, used = place_of(source, look_up(source, share, count, key, PROBLEM.sparse), key, PROBLEM.sparse)
        rows = at(source.cache, (page, row))[:, None]
        await_step(shared.released, step - STAGES)
        for i in gl.static_range(len(PROBLEM.pieces)):
            column = gl.arange(0, PROBLEM.pieces[i].width, gl.SliceLayout(0, COALESCED))[None, :]
            pointers = rows + (PROBLEM.pieces[i].first + column)
            async_copy.async_copy_global_to_shared(_room_for(shared, step, i, PROBLEM), pointers, used[:, None])
        async_copy.mbarrier_arrive(shared.arrived.index(step & 1), increment_count=False)
        _deliver(shared, step, used, PROBLEM.sparse)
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
    offset = gl.arange(0, KEYS, gl.SliceLayout(1, gl.SliceLayout(2, _RUNS)))
    run = gl.arange(0, ROPE // RUN, gl.SliceLayout(0, gl.SliceLayout(2, _RUNS)))[None, :]
    following = look_up(source, share, count, begin * KEYS + offset, PROBLEM.sparse)
    for block in range(begin, end):
        key = block * KEYS + offset
        page, row, used = place_of(source, following, key, PROBLEM.sparse)
        following = look_up(source, share, count, key + KEYS, PROBLEM.sparse)
        place = page[:, None, None], row[:, None, None], used[:, None, None]
        fetched: gl.tuple = ()
        for i in gl.static_range(len(PROBLEM.pieces)):
            lane = gl.arange(0, RUN // 2 if PROBLEM.pieces[i].stored == E2M1 else RUN, _LANES)[None, :][None, :, :]
            fetched += (fetch(source, place, run[:, :, None], lane, i, PROBLEM),)
        await_step(shared.released, step - STAGES)
        _prefetch(source, place_of(source, following, key + KEYS, PROBLEM.sparse), run, PROBLEM)
        for i in gl.static_range(len(PROBLEM.pieces)):
            stored, scales = fetched[i]
            _room_for(shared, step, i, PROBLEM).store(decoded(stored, scales, i, PROBLEM, gl.bfloat16))
        fence_async_shared()  # The tensor cores read shared memory by another path than threads write it.
        _deliver(shared, step, used, PROBLEM.sparse)
        step += 1
    return step


@gluon.jit
def _prefetch(source: Source, place: gl.tuple, run: gl.tensor, PROBLEM: gl.constexpr) -> None:
    """Call the next block's rows into L2, a line at a time. L1 has no room to wait for a whole block."""
    page, row, used = place
    SIZE: gl.constexpr = PROBLEM.pieces[0].stride
    APART: gl.constexpr = PROBLEM.row_size != SIZE
    start = at(source.cache, (gl.where(used, page, 0),)) + row * (SIZE if APART else source.cache.strides[1])
    for first in gl.static_range(0, SIZE, _LINE * run.shape[1]):
        address = (start[:, None] + gl.minimum(first + run * _LINE, SIZE - 1)).to(gl.int64)
        gl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [address], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _deliver(shared: Shared, step: gl.tensor, used: gl.tensor, SPARSE: gl.constexpr) -> None:
    if SPARSE:
        shared.biases.index(step & 1).store(gl.where(used, 0.0, HIDDEN))
    signal(shared.arrived.index(step & 1))


@gluon.jit
def _room_for(
    shared: Shared, step: gl.tensor, INDEX: gl.constexpr, PROBLEM: gl.constexpr
) -> gl.shared_memory_descriptor:
    PIECE: gl.constexpr = PROBLEM.pieces[INDEX]
    if PIECE.first == 2 * COLUMNS:
        return shared.ropes.index(step & 1)
    elif PIECE.width == COLUMNS:  # noqa: RET505  Triton would compile what follows a return.
        return half_of(shared, step, PIECE.first // COLUMNS)
    else:
        return half_of(shared, step, PIECE.first // COLUMNS).slice(PIECE.first % COLUMNS, PIECE.width, dim=1)


@gluon.jit
def half_of(shared: Shared, step: gl.tensor, HALF: gl.constexpr) -> gl.shared_memory_descriptor:
    """Half of the values in a step's slot."""
    return shared.halves.index(2 * (step & 1) + HALF)
