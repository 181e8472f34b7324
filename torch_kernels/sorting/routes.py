"""The sorts of routes, dense and in blocks.

Some programs place routes while others write the padding. Each entry has one writer, so no order of arrival can show.
"""

import triton
import triton.language as tl
from torch import Tensor

from ...interop.contracts import sorting as contracts
from ...interop.replay import replayed
from ..runtime import Strided, launch, strided, torch_op
from ..tiles import at, await_inputs, padded_range
from .blocks import allocate_each, locate_window, new_blocks, of_expert, padded_runs, share_windows, store_used
from .counting import WARPS, Routes, count_chunks, deal, load_keys, tally

__all__ = ["align_routes", "sort_routes"]


@replayed
def sort_routes(
    ids: Tensor,
    *,
    experts: int,
    expert_map: Tensor | None = None,
    dropped_last: bool = False,
    as_tokens: bool = False,
    fill: int | None = -1,
    out: Tensor | None = None,
    out_positions: Tensor | None = None,
    out_offsets: Tensor | None = None,
    out_sorted_experts: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Sort the routes of int `ids` `[tokens, top_k]` into int32 `(order, positions, offsets)`, or the buffers given."""
    results = contracts.sort_routes(
        ids,
        experts=experts,
        expert_map=expert_map,
        fill=fill,
        out=out,
        out_positions=out_positions,
        out_offsets=out_offsets,
        out_sorted_experts=out_sorted_experts,
    )
    buffers = allocate_each(results, (out, out_positions, out_offsets, out_sorted_experts), ids)
    out, out_positions, out_offsets, *_ = buffers
    _sort_routes(ids, expert_map, out, out_positions, out_offsets, out_sorted_experts, dropped_last, as_tokens, fill)
    return buffers


@replayed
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
    out_block_experts: Tensor | None = None,
    out_used: Tensor | None = None,
    out_kept: Tensor | None = None,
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
        out_block_experts=out_block_experts,
        out_used=out_used,
        out_kept=out_kept,
    )
    buffers = allocate_each(results, (out, out_block_experts, out_used, out_kept), ids)
    out, out_block_experts, out_used, *_ = buffers
    _align_routes(
        ids,
        expert_map,
        token_adapters,
        adapters,
        enabled,
        out,
        out_block_experts,
        out_used,
        out_kept,
        experts,
        block_size,
    )
    return buffers


def block_routes(
    ids: Tensor, expert_map: Tensor | None, *, experts: int, block_size: int
) -> tuple[Tensor, Tensor, Tensor]:
    """`align_routes`, for use inside an op."""
    buffers = new_blocks(ids, ids.numel(), experts, block_size)
    _align(ids, expert_map, None, None, None, *buffers, None, experts, block_size)
    return buffers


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
    counted = count_chunks(ids, expert_map, len(offsets) - 1, dropped_last=dropped_last)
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

    keys = load_keys(routes, route, count)
    total, before = tally(routes, count, table, chunks, BINS, STEP, SPAN)
    starts, ends = padded_runs(total, 1)
    if tl.program_id(0) == 0:
        tl.store(at(offsets, (0,)), 0)
        tl.store(at(offsets, (key + 1,)), ends, key < routes.EXPERTS)
    used = tl.sum(tl.where(key < routes.EXPERTS, total, 0))

    cursors = starts + before
    for _ in range(1 if table is None else steps):
        following = load_keys(routes, route + STEP, count)
        position, cursors = deal(keys, cursors)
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
    counted = count_chunks(ids, expert_map, experts, token_adapters=token_adapters, adapters=len(used))
    padders, sizes = share_windows(out, block_experts, block_size)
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

    row: tl.tuple = ()
    if adapters is not None:
        row, entry = (adapter,), padded_range(LISTED)
        listed = tl.max((tl.load(at(adapters, (entry,)), entry < LISTED, -1) == adapter).to(tl.int32))
        if (listed == 0) | (tl.load(at(enabled, row)) == 0):
            return

    keys = load_keys(routes, route, count)
    total, before = tally(routes, count, table, chunks, BINS, STEP, SPAN)
    starts, ends = padded_runs(total, BLOCK_SIZE)
    if program < chunks:
        cursors = starts + before
        for _ in range(1 if table is None else steps):
            following = load_keys(routes, route + STEP, count)
            position, cursors = deal(keys, cursors)
            tl.store(at(out, row + (position,)), route, keys >= 0)
            if kept is not None:
                own = at(kept, (route // routes.TOP_K, route % routes.TOP_K))
                tl.store(own, tl.where(keys >= 0, route, -1), route < count)
            route, keys = route + STEP, following
    else:
        store_used(at(used, (adapter,)), ends, program == chunks)
        for window in range(program - chunks, windows, tl.num_programs(0) - chunks):
            block, expert, slot, exists = locate_window(window, ends, BLOCK_SIZE, WINDOW)
            padding = slot >= of_expert(starts + total, expert)
            tl.store(at(block_experts, row + (block,)), expert, block < blocks)
            tl.store(at(out, row + (slot,)), count, exists & padding & (slot < length))
