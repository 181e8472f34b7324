"""Sorting routes by expert: a stable counting sort, bound by latency.

The routes are cut into chunks. A program needs each expert's count over all the routes, which says where the expert
starts, and over the chunks before its own, which says where its routes go from there. With few routes every program
counts them all for itself, and one launch is enough. With many, a first launch counts each chunk. Other programs write
the padding, so each entry has one writer and no order of arrival can show.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interop.contracts import sorting as contracts
from ..interop.contracts.checks import Results
from .runtime import Strided, allocate, device_of, launch, strided, torch_op
from .tiles import at, await_inputs, padded_range

WARPS = 4
# The numbers of routes that one launch is compiled for. More are counted by a launch of their own.
SPANS = (128, 512, 1024)
# The routes that a program ranks against each other at once, in one launch and in two.
SHORT_STEP, LONG_STEP = 32, 128
# The counts that a program adds up at once.
TABLE_TILE = 8192
# The blocks that a program pads at once.
WINDOW = 16


class Routes(NamedTuple):
    """What gives each route its key, as a kernel sees it."""

    ids: Strided | None
    expert_map: Strided | None
    token_adapters: Strided | None
    TOP_K: Any
    MAPPED: Any
    EXPERTS: Any
    # More than `EXPERTS` if dropped routes are sorted too.
    KEYS: Any


def sort_routes(
    ids: Tensor,
    *,
    experts: int,
    expert_map: Tensor | None = None,
    dropped_last: bool = False,
    as_tokens: bool = False,
    fill: int | None = -1,
    out: Tensor | None = None,
    positions: Tensor | None = None,
    offsets: Tensor | None = None,
    sorted_experts: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Sort the routes of int `ids` `[tokens, top_k]` into int32 `(order, positions, offsets)`, or the buffers given."""
    results = contracts.sort_routes(
        ids,
        experts=experts,
        expert_map=expert_map,
        fill=fill,
        out=out,
        positions=positions,
        offsets=offsets,
        sorted_experts=sorted_experts,
    )
    buffers = _allocate_each(results, (out, positions, offsets, sorted_experts), ids)
    _sort_routes(ids, expert_map, *buffers[:3], sorted_experts, dropped_last, as_tokens, fill)
    return buffers


def align_routes(
    ids: Tensor,
    *,
    experts: int,
    block_size: int,
    expert_map: Tensor | None = None,
    token_adapters: Tensor | None = None,
    adapters: Tensor | None = None,
    enabled: Tensor | None = None,
    out: Tensor | None = None,
    block_experts: Tensor | None = None,
    used: Tensor | None = None,
    kept: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Sort int `ids` `[tokens, top_k]` into blocks: int32 `(routes, block_experts, used)`, or the buffers given."""
    results = contracts.align_routes(
        ids,
        experts=experts,
        block_size=block_size,
        expert_map=expert_map,
        token_adapters=token_adapters,
        adapters=adapters,
        enabled=enabled,
        out=out,
        block_experts=block_experts,
        used=used,
        kept=kept,
    )
    buffers = _allocate_each(results, (out, block_experts, used, kept), ids)
    _align_routes(ids, expert_map, token_adapters, adapters, enabled, *buffers[:3], kept, experts, block_size)
    return buffers


def align_batches(
    counts: Tensor,
    *,
    capacity: int,
    block_size: int,
    out: Tensor | None = None,
    block_experts: Tensor | None = None,
    used: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """List batches of int `counts` `[experts]` in blocks: int32 `(rows, block_experts, used)`, or the buffers given."""
    results = contracts.align_batches(
        counts, capacity=capacity, block_size=block_size, out=out, block_experts=block_experts, used=used
    )
    buffers = _allocate_each(results, (out, block_experts, used), counts)
    _align_batches(counts, *buffers, capacity, block_size)
    return buffers


def describe_groups(
    groups: Tensor,
    *,
    hidden: int,
    intermediate: int,
    gated: bool = True,
    transposed: bool = False,
    capacity: int | None = None,
    out: Tensor | None = None,
    down: Tensor | None = None,
    starts: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Turn int offsets `[experts + 1]`, or counts, into CUTLASS's int32 `(up, down, starts)`, or the buffers given."""
    results = contracts.describe_groups(
        groups,
        hidden=hidden,
        intermediate=intermediate,
        gated=gated,
        capacity=capacity,
        out=out,
        down=down,
        starts=starts,
    )
    buffers = _allocate_each(results, (out, down, starts), groups)
    _describe_groups(groups, *buffers, hidden, intermediate, gated, transposed, capacity)
    return buffers


def block_routes(
    ids: Tensor, expert_map: Tensor | None, *, experts: int, block_size: int
) -> tuple[Tensor, Tensor, Tensor]:
    """`align_routes`, for use inside an op."""
    buffers = _new_blocks(ids, ids.numel(), experts, block_size)
    _align(ids, expert_map, None, None, None, *buffers, None, experts, block_size)
    return buffers


def block_groups(offsets: Tensor, *, rows: int, block_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """As `block_routes`, for `rows` rows that are sorted already, as `offsets` `[experts + 1]` describes."""
    buffers = _new_blocks(offsets, rows, len(offsets) - 1, block_size)
    _list_groups(offsets, *buffers, rows, block_size, batched=False)
    return buffers


def _allocate_each(results: Results, given: tuple[Tensor | None, ...], like: Tensor) -> tuple[Tensor, ...]:
    return tuple([allocate(result, buffer, like) for result, buffer in zip(results, given, strict=False)])


def _new_blocks(like: Tensor, routes: int, experts: int, block_size: int) -> tuple[Tensor, Tensor, Tensor]:
    blocks = contracts.most_blocks(routes, experts, block_size)
    out, block_experts, used = (like.new_empty(size, dtype=torch.int32) for size in (blocks * block_size, blocks, 1))
    return out, block_experts, used


def _count(
    ids: Tensor,
    expert_map: Tensor | None,
    experts: int,
    *,
    dropped_last: bool = False,
    token_adapters: Tensor | None = None,
    adapters: int = 1,
) -> dict[str, Any]:
    """Cut the routes into chunks, count them if they are many, and return the placing kernel's arguments for that."""
    count, mapped = ids.numel(), 0 if expert_map is None else len(expert_map)
    keys = experts + dropped_last * (mapped + 1)
    sizes = map(tl.constexpr, (max(ids.shape[1], 1), mapped, experts, keys))
    routes = Routes(strided(ids), strided(expert_map), strided(token_adapters), *sizes)
    bins = triton.next_power_of_2(max(keys, 32))
    common = {"routes": routes, "count": count, "BINS": bins}
    if count <= SPANS[-1]:
        span = min(span for span in SPANS if span >= count)
        # The interpreter's time goes by programs, not by elements.
        step = SHORT_STEP if device_of(ids).capability else span
        chunks = max(triton.cdiv(count, step), 1)
        return common | {"table": None, "chunks": chunks, "steps": 1, "STEP": step, "SPAN": span}

    # Every program reads the whole table, so the number of chunks must not grow with the routes.
    steps = triton.cdiv(count, LONG_STEP * (device_of(ids).processors // 2))
    chunks = triton.cdiv(count, LONG_STEP * steps)
    table = ids.new_empty((adapters, chunks, bins), dtype=torch.int32)
    launch(
        _count_kernel, (chunks, adapters), warps=WARPS, table=table, size=steps * LONG_STEP, SPAN=SPANS[-1], **common
    )
    return common | {"table": table, "chunks": chunks, "steps": steps, "STEP": LONG_STEP, "SPAN": TABLE_TILE // bins}


def _padders(out: Tensor, block_experts: Tensor, block_size: int) -> tuple[int, dict[str, int]]:
    """How many programs write the padding, and the kernel's arguments for them."""
    length, blocks = out.shape[-1], block_experts.shape[-1]
    device = device_of(out)
    window = WINDOW if device.capability else 8 * WINDOW
    windows = triton.cdiv(max(triton.cdiv(length, block_size), blocks, 1), window)
    sizes = {"length": length, "blocks": blocks, "windows": windows, "BLOCK_SIZE": block_size, "WINDOW": window}
    return min(windows, device.processors // 2), sizes


@triton.jit
def local_experts(ids: tl.tensor, expert_map: Strided | None, MAPPED: tl.constexpr, EXPERTS: tl.constexpr) -> tl.tensor:
    """Each id's expert on this device, or -1 if it is dropped. The map has `MAPPED` entries."""
    if expert_map is not None:
        ids = tl.load(at(expert_map, (ids,)), (ids >= 0) & (ids < MAPPED), -1)
    return tl.where((ids >= 0) & (ids < EXPERTS), ids, -1).to(tl.int32)


@triton.jit
def _keys(routes: Routes, route: tl.tensor, end: tl.tensor) -> tl.tensor:
    """What each route is sorted by. Those that take no position, and those from `end` on, have -1."""
    token = route // routes.TOP_K
    ids = tl.load(at(routes.ids, (token, route % routes.TOP_K)), route < end, -1)
    keys = local_experts(ids, routes.expert_map, routes.MAPPED, routes.EXPERTS)
    if routes.token_adapters is not None:
        keys = tl.where(tl.load(at(routes.token_adapters, (token,)), route < end, -1) == tl.program_id(1), keys, -1)
    if routes.KEYS > routes.EXPERTS:
        stray = routes.EXPERTS + tl.where((ids >= 0) & (ids < routes.MAPPED), ids, routes.MAPPED).to(tl.int32)
        keys = tl.where((keys < 0) & (route < end), stray, keys)
    return keys


@triton.jit(do_not_specialize=["count", "size"])
def _count_kernel(
    table: tl.tensor, routes: Routes, count: int, size: int, BINS: tl.constexpr, SPAN: tl.constexpr, PDL: tl.constexpr
) -> None:
    chunk = tl.program_id(0)
    end = tl.minimum((chunk + 1) * size, count)
    await_inputs(PDL)

    counts = tl.zeros((BINS,), tl.int32)
    for first in range(chunk * size, end, SPAN):
        keys = _keys(routes, first + tl.arange(0, SPAN), end)
        counts += tl.histogram(keys, BINS, keys >= 0)
    tl.store(table + (tl.program_id(1) * tl.num_programs(0) + chunk) * BINS + tl.arange(0, BINS), counts)


@triton.jit
def _tally(
    routes: Routes,
    count: int,
    table: tl.tensor | None,
    chunks: int,
    BINS: tl.constexpr,
    STEP: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tuple:
    """Each key's count over all the routes, and over the chunks before this program's."""
    if table is None:
        route = tl.arange(0, SPAN)
        keys = _keys(routes, route, count)
        total = tl.histogram(keys, BINS, keys >= 0)
        before = tl.histogram(keys, BINS, (keys >= 0) & (route < tl.program_id(0) * STEP))
    else:
        totals, befores = tl.zeros((SPAN, BINS), tl.int32), tl.zeros((SPAN, BINS), tl.int32)
        for first in range(0, chunks, SPAN):
            chunk = first + tl.arange(0, SPAN)[:, None]
            row = table + (tl.program_id(1) * chunks + chunk) * BINS
            counts = tl.load(row + tl.arange(0, BINS)[None, :], chunk < chunks, 0)
            totals += counts
            befores += tl.where(chunk < tl.program_id(0), counts, 0)
        total, before = tl.sum(totals, 0), tl.sum(befores, 0)
    return total, before


@triton.jit
def _deal(keys: tl.tensor, cursors: tl.tensor) -> tl.tuple:
    """Give each key, in order, the next position of its cursor. Also returns the cursors, moved on."""
    index = tl.arange(0, keys.shape[0])
    earlier = (keys[:, None] == keys[None, :]) & (index[:, None] < index[None, :])
    positions = tl.gather(cursors, tl.maximum(keys, 0), 0) + tl.sum(earlier.to(tl.int32), 0)
    return positions, cursors + tl.histogram(keys, cursors.shape[0], keys >= 0)


@triton.jit
def _padded_runs(counts: tl.tensor, BLOCK_SIZE: tl.constexpr) -> tl.tuple:
    """Where each run starts and ends, once all are padded to whole blocks."""
    padded = (counts + (BLOCK_SIZE - 1)) // BLOCK_SIZE * BLOCK_SIZE
    ends = tl.cumsum(padded, 0)
    return ends - padded, ends


@triton.jit
def _window(window: tl.tensor, ends: tl.tensor, BLOCK_SIZE: tl.constexpr, WINDOW: tl.constexpr) -> tl.tuple:
    """A window's blocks, the expert of each or -1, their slots, and which columns of those exist."""
    block, column = window * WINDOW + tl.arange(0, WINDOW), padded_range(BLOCK_SIZE)[None, :]
    expert = tl.sum((ends[None, :] <= block[:, None] * BLOCK_SIZE).to(tl.int32), 1)
    return (
        block,
        tl.where(expert < ends.shape[0], expert, -1),
        block[:, None] * BLOCK_SIZE + column,
        column < BLOCK_SIZE,
    )


@triton.jit
def _of_expert(values: tl.tensor, expert: tl.tensor) -> tl.tensor:
    """A column of each block's entry of `values`, or 0 for an unused block."""
    return tl.where(expert >= 0, tl.gather(values, tl.maximum(expert, 0), 0), 0)[:, None]


@torch_op("order", "positions", "offsets", "sorted_experts")
def _sort_routes(
    ids: Tensor,
    expert_map: Tensor | None,
    order: Tensor,
    positions: Tensor,
    offsets: Tensor,
    sorted_experts: Tensor | None,
    dropped_last: bool,
    as_tokens: bool,
    fill: int | None,
) -> None:
    counted = _count(ids, expert_map, len(offsets) - 1, dropped_last=dropped_last)
    launch(
        _sort_routes_kernel,
        (counted["chunks"],),
        warps=WARPS,
        order=strided(order),
        positions=strided(positions),
        offsets=strided(offsets),
        sorted_experts=strided(sorted_experts),
        fill=fill,
        AS_TOKENS=as_tokens,
        **counted,
    )


@triton.jit(do_not_specialize=["count", "chunks", "steps", "fill"])
def _sort_routes_kernel(
    order: Strided,
    positions: Strided,
    offsets: Strided,
    sorted_experts: Strided | None,
    routes: Routes,
    table: tl.tensor | None,
    count: int,
    chunks: int,
    steps: int,
    fill: int | None,
    AS_TOKENS: tl.constexpr,
    BINS: tl.constexpr,
    STEP: tl.constexpr,
    SPAN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    key, route = tl.arange(0, BINS), tl.program_id(0) * steps * STEP + tl.arange(0, STEP)
    await_inputs(PDL)

    keys = _keys(routes, route, count)
    total, before = _tally(routes, count, table, chunks, BINS, STEP, SPAN)
    starts, ends = _padded_runs(total, 1)
    if tl.program_id(0) == 0:
        tl.store(at(offsets, (0,)), 0)
        tl.store(at(offsets, (key + 1,)), ends, key < routes.EXPERTS)
    used = tl.sum(tl.where(key < routes.EXPERTS, total, 0))

    cursors = starts + before
    for _ in range(1 if table is None else steps):
        following = _keys(routes, route + STEP, count)
        position, cursors = _deal(keys, cursors)
        token, kept, unused = (
            route // routes.TOP_K,
            (keys >= 0) & (keys < routes.EXPERTS),
            (route >= used) & (route < count),
        )
        tl.store(at(positions, (token, route % routes.TOP_K)), tl.where(keys >= 0, position, count), route < count)
        tl.store(at(order, (position,)), token if AS_TOKENS else route, kept)
        if fill is not None:
            tl.store(at(order, (route,)), fill, unused)
        if sorted_experts is not None:
            tl.store(at(sorted_experts, (position,)), keys, kept)
            tl.store(at(sorted_experts, (route,)), -1, unused)
        route, keys = route + STEP, following


@torch_op("out", "block_experts", "used", "kept")
def _align_routes(
    ids: Tensor,
    expert_map: Tensor | None,
    token_adapters: Tensor | None,
    adapters: Tensor | None,
    enabled: Tensor | None,
    out: Tensor,
    block_experts: Tensor,
    used: Tensor,
    kept: Tensor | None,
    experts: int,
    block_size: int,
) -> None:
    _align(ids, expert_map, token_adapters, adapters, enabled, out, block_experts, used, kept, experts, block_size)


def _align(
    ids: Tensor,
    expert_map: Tensor | None,
    token_adapters: Tensor | None,
    adapters: Tensor | None,
    enabled: Tensor | None,
    out: Tensor,
    block_experts: Tensor,
    used: Tensor,
    kept: Tensor | None,
    experts: int,
    block_size: int,
) -> None:
    counted = _count(ids, expert_map, experts, token_adapters=token_adapters, adapters=len(used))
    padders, sizes = _padders(out, block_experts, block_size)
    launch(
        _align_routes_kernel,
        (counted["chunks"] + padders, len(used)),
        warps=WARPS,
        out=strided(out),
        block_experts=strided(block_experts),
        used=strided(used),
        kept=strided(kept),
        adapters=strided(adapters),
        enabled=strided(enabled),
        LISTED=0 if adapters is None else len(adapters),
        **counted,
        **sizes,
    )


@triton.jit(do_not_specialize=["count", "chunks", "steps", "length", "blocks", "windows"])
def _align_routes_kernel(
    out: Strided,
    block_experts: Strided,
    used: Strided,
    kept: Strided | None,
    adapters: Strided | None,
    enabled: Strided | None,
    routes: Routes,
    table: tl.tensor | None,
    count: int,
    chunks: int,
    steps: int,
    length: int,
    blocks: int,
    windows: int,
    LISTED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    BINS: tl.constexpr,
    STEP: tl.constexpr,
    SPAN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    program, adapter = tl.program_id(0), tl.program_id(1)
    route = program * steps * STEP + tl.arange(0, STEP)
    await_inputs(PDL)

    row = ()
    if adapters is not None:
        row, entry = (adapter,), padded_range(LISTED)
        listed = tl.max((tl.load(at(adapters, (entry,)), entry < LISTED, -1) == adapter).to(tl.int32))
        if (listed == 0) | (tl.load(at(enabled, row)) == 0):
            return

    keys = _keys(routes, route, count)
    total, before = _tally(routes, count, table, chunks, BINS, STEP, SPAN)
    starts, ends = _padded_runs(total, BLOCK_SIZE)
    if program < chunks:
        cursors = starts + before
        for _ in range(1 if table is None else steps):
            following = _keys(routes, route + STEP, count)
            position, cursors = _deal(keys, cursors)
            tl.store(at(out, row + (position,)), route, keys >= 0)
            if kept is not None:
                own = at(kept, (route // routes.TOP_K, route % routes.TOP_K))
                tl.store(own, tl.where(keys >= 0, route, -1), route < count)
            route, keys = route + STEP, following
    else:
        _store_used(at(used, (adapter,)), ends, program == chunks)
        for window in range(program - chunks, windows, tl.num_programs(0) - chunks):
            block, expert, slot, exists = _window(window, ends, BLOCK_SIZE, WINDOW)
            padding = slot >= _of_expert(starts + total, expert)
            tl.store(at(block_experts, row + (block,)), expert, block < blocks)
            tl.store(at(out, row + (slot,)), count, exists & padding & (slot < length))


@triton.jit
def _store_used(used: tl.tensor, ends: tl.tensor, wanted: tl.tensor) -> None:
    """The thread that holds the last end stores it, which saves a reduction."""
    after_last = tl.arange(0, ends.shape[0]) - (ends.shape[0] - 1)
    tl.store(used + after_last, ends, wanted & (after_last == 0))


@torch_op("out", "block_experts", "used")
def _align_batches(
    counts: Tensor, out: Tensor, block_experts: Tensor, used: Tensor, capacity: int, block_size: int
) -> None:
    _list_groups(counts, out, block_experts, used, capacity, block_size, batched=True)


def _list_groups(
    groups: Tensor, out: Tensor, block_experts: Tensor, used: Tensor, limit: int, block_size: int, *, batched: bool
) -> None:
    """`groups` holds counts if `batched`, else offsets. Either are clamped to `limit`."""
    padders, sizes = _padders(out, block_experts, block_size)
    launch(
        _list_groups_kernel,
        (padders,),
        warps=WARPS,
        groups=strided(groups),
        out=strided(out),
        block_experts=strided(block_experts),
        used=strided(used),
        limit=limit,
        BATCHED=batched,
        EXPERTS=len(groups) - (not batched),
        **sizes,
    )


@triton.jit
def _load_clamped(groups: Strided, index: tl.tensor, inside: tl.tensor, limit: int) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(at(groups, (index,)), inside, 0), 0), limit).to(tl.int32)


@triton.jit(do_not_specialize=["limit", "length", "blocks", "windows"])
def _list_groups_kernel(
    groups: Strided,
    out: Strided,
    block_experts: Strided,
    used: Strided,
    limit: int,
    length: int,
    blocks: int,
    windows: int,
    BATCHED: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    group = padded_range(EXPERTS)
    await_inputs(PDL)

    entries = _load_clamped(groups, group, group < EXPERTS, limit)
    if BATCHED:
        firsts, counts, sentinel = group * limit, entries, EXPERTS * limit
    else:
        following = _load_clamped(groups, group + 1, group < EXPERTS, limit)
        firsts, counts, sentinel = entries, tl.maximum(following - entries, 0), limit
    starts, ends = _padded_runs(counts, BLOCK_SIZE)
    # Offsets that do not ascend could ask for more blocks than there are.
    _store_used(used.base, tl.minimum(ends, length), tl.program_id(0) == 0)
    for window in range(tl.program_id(0), windows, tl.num_programs(0)):
        block, expert, slot, exists = _window(window, ends, BLOCK_SIZE, WINDOW)
        rows = tl.where(
            slot < _of_expert(starts + counts, expert), slot + _of_expert(firsts - starts, expert), sentinel
        )
        tl.store(at(block_experts, (block,)), expert, block < blocks)
        tl.store(at(out, (slot,)), rows, exists & (slot < length))


@torch_op("up", "down", "starts")
def _describe_groups(
    groups: Tensor,
    up: Tensor,
    down: Tensor,
    starts: Tensor,
    hidden: int,
    intermediate: int,
    gated: bool,
    transposed: bool,
    capacity: int | None,
) -> None:
    launch(
        _describe_groups_kernel,
        (1,),
        warps=WARPS,
        groups=strided(groups),
        up=strided(up),
        down=strided(down),
        starts=strided(starts),
        capacity=capacity,
        EXPERTS=len(up),
        HIDDEN=hidden,
        INTERMEDIATE=intermediate,
        GATED=gated,
        TRANSPOSED=transposed,
        SCALE_ROWS=contracts.SCALE_ROWS,
    )


@triton.jit
def _store_sizes(
    sizes: Strided, group: tl.tensor, inside: tl.tensor, values: tl.tuple, TRANSPOSED: tl.constexpr
) -> None:
    for axis in tl.static_range(3):
        tl.store(at(sizes, (group, 1 - axis if TRANSPOSED and axis < 2 else axis)), values[axis], inside)


@triton.jit(do_not_specialize=["capacity"])
def _describe_groups_kernel(
    groups: Strided,
    up: Strided,
    down: Strided,
    starts: Strided,
    capacity: int | None,
    EXPERTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    INTERMEDIATE: tl.constexpr,
    GATED: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    group = padded_range(EXPERTS)
    inside = group < EXPERTS
    await_inputs(PDL)

    counts = tl.load(at(groups, (group,)), inside, 0).to(tl.int32)
    if capacity is None:
        counts = tl.load(at(groups, (group + 1,)), inside, 0).to(tl.int32) - counts
        _, ends = _padded_runs(counts, SCALE_ROWS)
        tl.store(at(starts, (0,)), 0)
        tl.store(at(starts, (group + 1,)), ends, inside)
    else:
        tl.store(at(starts, (group,)), group * capacity, inside)
    _store_sizes(up, group, inside, (counts, 2 * INTERMEDIATE if GATED else INTERMEDIATE, HIDDEN), TRANSPOSED)
    _store_sizes(down, group, inside, (counts, HIDDEN, INTERMEDIATE), TRANSPOSED)
