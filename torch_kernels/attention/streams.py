"""Tiles, queries, keys and values on their way through rings of shared memory, in Gluon."""

import math
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, mbarrier, tma

from ...interop.plans.prefill import CONSUMER_ROWS
from ..runtime import Strided
from ..tiles import at
from .problem import Call
from .work import Share, unpack

ROWS, KEYS, SIZE = gl.constexpr(CONSUMER_ROWS), gl.constexpr(128), gl.constexpr(128)
# A row of the swizzle, and so of each copy. Latent attention's expanded keys have one more such strip than `SIZE`.
STRIP = gl.constexpr(64)
# The copy engine's box is `[1, run, 1, STRIP]` of a cache, for a run of keys that lie in one page.
BOXED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=4))
QUERY_WARPS = gl.constexpr(2)

_SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16))
_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
# In main memory, a thread has 16 bytes of a strip. Few rows are copied at once, since a producer has few registers.
_COALESCED, _ROWS_AT_ONCE = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [2, 1], [1, 0])), gl.constexpr(16)
_FIELDS, _SHARE_SLOTS = gl.constexpr(len(Share._fields)), gl.constexpr(4)


class Stream(NamedTuple):
    """A ring, whose slots the steps take in turn. Blocks are powers of two, so a third strip has a ring of its own."""

    rings: gl.tuple
    arrived: gl.shared_memory_descriptor
    released: gl.shared_memory_descriptor


class Block(NamedTuple):
    """A tile's keys from `start`. It sees none from `end` on."""

    share: Share
    start: gl.tensor
    end: gl.tensor


@gluon.jit
def new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    """Barriers for `COUNT` slots."""
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(COUNT):
        mbarrier.init(barriers.index(slot), count=ARRIVALS)
    return barriers


@gluon.jit
def new_rings(DTYPE: gl.constexpr, BLOCKS: gl.constexpr, HEIGHT: gl.constexpr, WIDTH: gl.constexpr) -> gl.tuple:
    """Shared memory that the tensor cores can read."""
    rings: gl.tuple = (gl.allocate_shared_memory(DTYPE, [BLOCKS, HEIGHT, SIZE], _SWIZZLED),)
    if WIDTH > SIZE:
        rings += (gl.allocate_shared_memory(DTYPE, [BLOCKS, HEIGHT, STRIP], _SWIZZLED),)
    return rings


@gluon.jit
def new_shares(READERS: gl.constexpr) -> Stream:
    """A stream of tiles, each as the fields of its `Share`."""
    ring = gl.allocate_shared_memory(gl.int32, [_SHARE_SLOTS * _FIELDS, 1], _PLAIN)
    return Stream((ring,), new_barriers(_SHARE_SLOTS, 1), new_barriers(_SHARE_SLOTS, READERS))


@gluon.jit
def slot_of(stream: Stream, step: gl.tensor) -> gl.tensor:
    """Where a step's block lies in the ring."""
    return (step.to(gl.uint32) % stream.released.shape[0]).to(gl.int32)


@gluon.jit
def await_arrival(stream: Stream, step: gl.tensor) -> None:
    """Wait for a step's block."""
    mbarrier.wait(stream.arrived.index(slot_of(stream, step)), _lap_of(stream, step))


@gluon.jit
def release(stream: Stream, step: gl.tensor) -> None:
    """Tell the producer that all of these warps are done with a step's block."""
    gl.thread_barrier()
    mbarrier.arrive(stream.released.index(slot_of(stream, step)))


@gluon.jit
def publish(shares: Stream, tile: gl.tensor, share: gl.tuple) -> None:
    """Tell the other warps of a tile."""
    slot = _claim(shares, tile)
    for i in gl.static_range(_FIELDS):
        field = gl.full([1], gl.cast(share[i], gl.int32), gl.int32, gl.BlockedLayout([1], [32], [1], [0]))
        shares.rings[0].index(slot * _FIELDS + i).store(field)
    mbarrier.arrive(shares.arrived.index(slot))


@gluon.jit
def receive(shares: Stream, tile: gl.tensor) -> Share:
    """A tile, which can be read again until it is released. After the last comes one of no splits."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    await_arrival(shares, tile)
    fields: gl.tuple = ()
    for i in gl.static_range(_FIELDS):
        fields += (gl.max(shares.rings[0].index(slot_of(shares, tile) * _FIELDS + i).load(LAYOUT), 0),)
    return Share(fields[0], fields[1] != 0, *fields[2:])


@gluon.jit
def fetch_queries(q: Stream, tile: gl.tensor, call: Call, share: Share, PROBLEM: gl.constexpr) -> None:
    """A token's heads may straddle two tiles, which the copy engine cannot express. So the threads copy them."""
    PARTS: gl.constexpr = ROWS // _ROWS_AT_ONCE
    slot = _claim(q, tile)
    for part in range(PROBLEM.rows // _ROWS_AT_ONCE):
        row = share.first_row + part * _ROWS_AT_ONCE + gl.arange(0, _ROWS_AT_ONCE, gl.SliceLayout(1, _COALESCED))
        token, head, owned = unpack(share, row[:, None].to(gl.uint32), PROBLEM.group)
        for i in gl.static_range(len(q.rings)):
            block = q.rings[i].index(slot * (PROBLEM.rows // ROWS) + part // PARTS)
            pieces = _cut(block, [_ROWS_AT_ONCE, STRIP], _SWIZZLED)
            for strip in gl.static_range(block.shape[1] // STRIP):
                column = i * SIZE + strip * STRIP + gl.arange(0, STRIP, gl.SliceLayout(0, _COALESCED))
                pointers = at(call.q, (token, head, column[None, :]))
                async_copy.async_copy_global_to_shared(pieces.index(strip * PARTS + part % PARTS), pointers, owned)
    async_copy.mbarrier_arrive(q.arrived.index(slot), increment_count=False)


@gluon.jit
def fetch_keys(k: Stream, step: gl.tensor, call: Call, block: Block, PAGE_SIZE: gl.constexpr) -> None:
    """Start copying a block, once its slot is free."""
    slot = _claim(k, step)
    _copy(k, slot, k.arrived.index(slot), call.k_cache, call.block_table, block, PAGE_SIZE)


@gluon.jit
def fetch_values(
    v: Stream, step: gl.tensor, call: Call, block: Block, used: gl.tuple, cuts: gl.tensor, PAGE_SIZE: gl.constexpr
) -> gl.tensor:
    """Likewise, but rows outside `used` may hold NaN, which a weight of 0 would not remove.

    A block that has any lands at a spare barrier, and arrives once they are cleared. Returns the count of such `cuts`.
    """
    SPARE: gl.constexpr = v.released.shape[0]
    slot, unused = _claim(v, step), used[0] + KEYS - used[1]
    barrier = v.arrived.index(gl.where(unused > 0, SPARE, slot))
    _copy(v, slot, barrier, call.v_cache, call.block_table, block, PAGE_SIZE)
    if unused > 0:
        mbarrier.wait(barrier, cuts & 1)
        rows = _cut(v.rings[0].index(slot), [STRIP], _PLAIN)  # The swizzle only reorders a row's bytes.
        zeros = gl.zeros([STRIP], rows.dtype, gl.BlockedLayout([2], [32], [1], [0]))
        for row in range(used[1], used[1] + unused):
            for strip in gl.static_range(SIZE // STRIP):
                rows.index(strip * KEYS + (row & (KEYS - 1))).store(zeros)
        fence_async_shared()
        gl.thread_barrier()
        mbarrier.arrive(v.arrived.index(slot))
        cuts += 1
    return cuts


@gluon.jit
def _copy(
    stream: Stream, slot: gl.tensor, barrier: gl.shared_memory_descriptor, cache: tma.tensor_descriptor,
    table: Strided | None, block: Block, PAGE_SIZE: gl.constexpr,
) -> None:  # fmt: skip
    """A page outside the cache arrives as zeros, and so stands in for those that hold no key in sight."""
    RUN: gl.constexpr = cache.block_shape[1]
    share, start, end = block
    mbarrier.expect(barrier, 2 * KEYS * (SIZE + (len(stream.rings) - 1) * STRIP))
    # Looking up all the pages first would take more registers than a producer has.
    for key in range(start, start + KEYS, RUN):
        if table is None:
            page, row = 0, share.first_key + key
        else:
            page, row = gl.load(at(table, (share.sequence, key // PAGE_SIZE)), key < end, -1), key % PAGE_SIZE
        for i in gl.static_range(len(stream.rings)):
            boxes = _cut(stream.rings[i].index(slot), [1, RUN, 1, STRIP], BOXED)
            for strip in gl.static_range(stream.rings[i].shape[2] // STRIP):
                corner = [page, row, share.kv_head, i * SIZE + strip * STRIP]
                box = boxes.index((strip * KEYS + key - start) // RUN)
                tma.async_copy_global_to_shared(cache, corner, barrier, box)


@gluon.constexpr_function
def _stacked(elements: int, shape: list[int]) -> list[int]:
    return [elements // math.prod(shape), *shape]


@gluon.jit
def _cut(block: gl.shared_memory_descriptor, SHAPE: gl.constexpr, LAYOUT: gl.constexpr) -> gl.shared_memory_descriptor:
    """A block's memory as pieces of `SHAPE`. It holds one strip's rows after another's."""
    return block._reinterpret(block.dtype, _stacked(block.numel, SHAPE), LAYOUT)


@gluon.jit
def _claim(stream: Stream, step: gl.tensor) -> gl.tensor:
    """A step's slot, once it is free. A new barrier counts as having finished an odd lap."""
    slot = slot_of(stream, step)
    mbarrier.wait(stream.released.index(slot), _lap_of(stream, step) ^ 1)
    return slot


@gluon.jit
def _lap_of(stream: Stream, step: gl.tensor) -> gl.tensor:
    return (step.to(gl.uint32) // stream.released.shape[0] & 1).to(gl.int32)
