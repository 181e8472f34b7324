"""The tables for rows that are grouped by expert already."""

import triton
import triton.language as tl
from torch import Tensor

from ...interop.contracts import sorting as contracts
from ...interop.replay import replayed
from ..runtime import Strided, launch, strided, torch_op
from ..tiles import at, await_inputs, padded_range
from .blocks import allocate_each, locate_window, new_blocks, of_expert, padded_runs, share_windows, store_used

__all__ = ["align_batches", "describe_groups"]

WARPS = 4


@replayed
def align_batches(
    counts: Tensor,
    *,
    capacity: int,
    block_size: int,
    out: Tensor | None = None,
    out_block_experts: Tensor | None = None,
    out_used: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """List batches of int `counts` `[experts]` in blocks: int32 `(rows, block_experts, used)`, or the buffers given."""
    results = contracts.align_batches(
        counts,
        capacity=capacity,
        block_size=block_size,
        out=out,
        out_block_experts=out_block_experts,
        out_used=out_used,
    )
    out, out_block_experts, out_used = allocate_each(results, (out, out_block_experts, out_used), counts)
    _align_batches(counts, out, out_block_experts, out_used, capacity, block_size)
    return out, out_block_experts, out_used


@replayed
def describe_groups(
    groups: Tensor,
    *,
    hidden: int,
    inner: int,
    gated: bool = True,
    transposed: bool = False,
    capacity: int | None = None,
    out: Tensor | None = None,
    out_down: Tensor | None = None,
    out_starts: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Turn int offsets `[experts + 1]`, or counts, into CUTLASS's int32 `(up, down, starts)`, or the buffers given."""
    results = contracts.describe_groups(
        groups,
        hidden=hidden,
        inner=inner,
        gated=gated,
        capacity=capacity,
        out=out,
        out_down=out_down,
        out_starts=out_starts,
    )
    up, out_down, out_starts = allocate_each(results, (out, out_down, out_starts), groups)
    _describe_groups(groups, up, out_down, out_starts, hidden, inner, gated, transposed, capacity)
    return up, out_down, out_starts


def block_groups(
    offsets: Tensor, *, rows: int, block_size: int, counts: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """As `block_routes`, for `rows` rows that are sorted already, as `offsets` `[experts + 1]` describes.

    With `counts`, both are `[experts]`, and the groups may lie in any order and leave gaps.
    """
    buffers = new_blocks(offsets, rows, len(offsets) - (counts is None), block_size)
    _list_groups(offsets, *buffers, rows, block_size, batched=False, lengths=counts)
    return buffers


@torch_op("out", "block_experts", "used")
def _align_batches(
    counts: Tensor, out: Tensor, block_experts: Tensor, used: Tensor, capacity: int, block_size: int
) -> None:
    _list_groups(counts, out, block_experts, used, capacity, block_size, batched=True)


def _list_groups(
    groups: Tensor,
    out: Tensor,
    block_experts: Tensor,
    used: Tensor,
    limit: int,
    block_size: int,
    *,
    batched: bool,
    lengths: Tensor | None = None,
) -> None:
    """`groups` holds counts if `batched`, else offsets. Either are clamped to `limit`."""
    padders, sizes = share_windows(out, block_experts, block_size)
    launch(
        _list_groups_kernel,
        (padders,),
        warps=WARPS,
        groups=strided(groups),
        lengths=strided(lengths),
        out=strided(out),
        block_experts=strided(block_experts),
        used=strided(used),
        limit=limit,
        BATCHED=batched,
        EXPERTS=len(groups) - (not batched and lengths is None),
        **sizes,
    )


@triton.jit
def _load_clamped(groups: Strided, index: tl.tensor, inside: tl.tensor, limit: int) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(at(groups, (index,)), inside, 0), 0), limit).to(tl.int32)


@triton.jit(do_not_specialize=["limit", "length", "blocks", "windows"])
def _list_groups_kernel(
    groups: Strided,
    lengths: Strided | None,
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
    elif lengths is not None:
        # Rows before the first are taken off the count. In this order nothing overflows.
        before = tl.minimum(tl.load(at(groups, (group,)), group < EXPERTS, 0), 0)
        wanted = tl.maximum(tl.load(at(lengths, (group,)), group < EXPERTS, 0), 0) + before
        firsts, counts, sentinel = entries, tl.minimum(tl.maximum(wanted, 0), limit - entries).to(tl.int32), limit
    else:
        following = _load_clamped(groups, group + 1, group < EXPERTS, limit)
        firsts, counts, sentinel = entries, tl.maximum(following - entries, 0), limit
    starts, ends = padded_runs(counts, BLOCK_SIZE)
    # Offsets that do not ascend could ask for more blocks than there are.
    store_used(used.base, tl.minimum(ends, length), tl.program_id(0) == 0)
    for window in range(tl.program_id(0), windows, tl.num_programs(0)):
        block, expert, slot, exists = locate_window(window, ends, BLOCK_SIZE, WINDOW)
        rows = tl.where(slot < of_expert(starts + counts, expert), slot + of_expert(firsts - starts, expert), sentinel)
        tl.store(at(block_experts, (block,)), expert, block < blocks)
        tl.store(at(out, (slot,)), rows, exists & (slot < length))


@torch_op("up", "down", "starts")
def _describe_groups(
    groups: Tensor,
    up: Tensor,
    down: Tensor,
    starts: Tensor,
    hidden: int,
    inner: int,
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
        INNER=inner,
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
    INNER: tl.constexpr,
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
        _, ends = padded_runs(counts, SCALE_ROWS)
        tl.store(at(starts, (0,)), 0)
        tl.store(at(starts, (group + 1,)), ends, inside)
    else:
        tl.store(at(starts, (group,)), group * capacity, inside)
    _store_sizes(up, group, inside, (counts, 2 * INNER if GATED else INNER, HIDDEN), TRANSPOSED)
    _store_sizes(down, group, inside, (counts, HIDDEN, INNER), TRANSPOSED)
