"""Finding a program's queries, and the keys that they see."""

from typing import NamedTuple

import triton
import triton.language as tl

from ...interop.contracts.attention import MAX_SPAN
from ..runtime import Strided
from ..tiles import at, clipped
from .balance import MAX_SPLITS
from .problem import Call

_MAX_SPAN = tl.constexpr(MAX_SPAN)


class Share(NamedTuple):
    """A program's sequence, its tile of packed rows, and which of how many splits of the keys it takes.

    The padding rows have a sequence that is not `real`, and has no keys.
    """

    sequence: tl.tensor
    real: tl.tensor
    start: tl.tensor
    queries: tl.tensor
    first_key: tl.tensor  # of keys that lie end to end
    length: tl.tensor
    kv_head: tl.tensor
    first_row: tl.tensor
    split: tl.tensor
    splits: tl.tensor


class Span(NamedTuple):
    """A program's blocks of keys, `[begin, end)`.

    Some row sees each of the keys `[lowest, seen_by_any)` and `[0, kept)`. Every row sees `[all_from, seen_by_all)`.
    Blocks of kept keys are numbered `origin` too high, so that they lie just before the rest.
    """

    begin: tl.tensor
    end: tl.tensor
    lowest: tl.tensor
    seen_by_any: tl.tensor
    all_from: tl.tensor
    seen_by_all: tl.tensor
    kept: tl.tensor
    origin: tl.tensor
    tree_nodes: tl.tensor


@triton.jit
def own_place() -> tl.tuple:
    """This program's index and the grid's size, along each of two axes."""
    return tl.program_id(0), tl.num_programs(0), tl.program_id(1), tl.num_programs(1)


@triton.jit
def find_share(
    query_starts: Strided,
    kv_bounds: Strided,
    schedule: tl.tensor | None,
    tokens: int,
    sequences: int,
    max_keys: int,
    place: tl.tuple,
    PROBLEM: tl.constexpr,
) -> tl.tuple:
    """The share of a `place` in the plan's grid, and whether that is empty."""
    GROUP: tl.constexpr = PROBLEM.group
    ROWS: tl.constexpr = PROBLEM.rows
    program, programs, split, splits = place
    # The last tiles of a prefill see the most keys, so they start first.
    tile, kv_head = (programs - 1 - program) // PROBLEM.kv_heads, program % PROBLEM.kv_heads
    if schedule is not None:
        leads = program < PROBLEM.leading * PROBLEM.kv_heads
        entry = tl.load(schedule + tokens + program // PROBLEM.kv_heads, leads, tile * MAX_SPLITS)
        tile, split = entry // MAX_SPLITS, entry % MAX_SPLITS
    sequence = _find_sequence(query_starts, sequences, tokens, tile, PROBLEM)
    real = sequence < sequences
    start = clipped(tl.load(at(query_starts, (sequence,))), tokens)
    queries = clipped(tl.load(at(query_starts, (sequence + 1,)), real, tokens), tokens) - start
    first_key, length = 0, clipped(tl.load(at(kv_bounds, (sequence,)), real, 0), max_keys)
    if PROBLEM.page_size == 0:
        first_key = length
        length = clipped(tl.load(at(kv_bounds, (sequence + 1,)), real, 0), max_keys) - first_key
    first_row = (tile - (start * GROUP + sequence * PROBLEM.slack) // ROWS) * ROWS
    idle = (first_row < 0) | (first_row >= queries * GROUP)
    if schedule is not None:
        splits = tl.load(schedule + start, start < tokens, 0)
        idle, splits = idle | (leads != (splits > 0)), tl.maximum(splits, 1)
    return Share(sequence, real, start, queries, first_key, length, kv_head, first_row, split, splits), idle


@triton.jit
def _find_sequence(
    query_starts: Strided, sequences: int, tokens: int, tile: tl.tensor, PROBLEM: tl.constexpr
) -> tl.tensor:
    """The last sequence that starts at or before `tile`."""
    low, high = sequences * 0, sequences
    while low < high:
        middle = (low + high + 1) // 2
        start = clipped(tl.load(at(query_starts, (middle,))), tokens)
        started = (start * PROBLEM.group + middle * PROBLEM.slack) // PROBLEM.rows <= tile
        low, high = tl.where(started, middle, low), tl.where(started, high, middle - 1)
    return low


@triton.jit
def find_span(call: Call, share: Share, nodes: int | None, OPTIONS: tl.constexpr, PROBLEM: tl.constexpr) -> Span:
    """The first and last rows bound what any row sees, and what all rows do."""
    KEYS: tl.constexpr = PROBLEM.keys
    tables, length = call.tables, share.length
    all_from, last_of_any = visible(call, share, (share.first_row + PROBLEM.rows - 1) // PROBLEM.group, OPTIONS)
    lowest, last_of_all = visible(call, share, share.first_row // PROBLEM.group, OPTIONS)
    seen_by_any, seen_by_all = tl.maximum(tl.minimum(last_of_any + 1, length), 0), last_of_all + 1
    if not OPTIONS.causal or tables.causal_sequences is not None or tables.prefix_ranges is not None:
        seen_by_all = tl.minimum(seen_by_all, length)
    tree_nodes = 0
    if tables.tree_bias is not None:
        tree_nodes = tl.where(share.queries <= nodes, share.queries, 0)
        seen_by_all = tl.minimum(seen_by_all, length - tree_nodes)

    origin, kept = 0, 0
    if OPTIONS.forgets:
        lowest = tl.minimum(tl.maximum(lowest, 0), seen_by_any)
        if tables.kept_keys is not None:
            kept = tl.minimum(
                tl.maximum(tl.load(at(tables.kept_keys, (share.sequence,)), share.real, 0), 0), seen_by_any
            )
        origin = tl.maximum(lowest // KEYS - tl.cdiv(kept, KEYS), 0)
    blocks = tl.cdiv(seen_by_any, KEYS)
    each = tl.cdiv(blocks - origin, share.splits)
    begin, end = origin + share.split * each, tl.minimum(origin + (share.split + 1) * each, blocks)
    return Span(begin, end, lowest, seen_by_any, all_from, seen_by_all, kept, origin, tree_nodes)


@triton.jit
def visible(call: Call, share: Share, query: tl.tensor, OPTIONS: tl.constexpr) -> tl.tuple:
    """The first and the last key that a sequence's `query` sees, apart from kept keys, if the sequence had no ends.

    Every rule gives a stretch that holds the query's own position, so their union is one stretch. Neither end ever
    falls as the position rises.
    """
    tables, sequence, position = call.tables, share.sequence, share.length - share.queries + query
    AHEAD: tl.constexpr = _MAX_SPAN if OPTIONS.lookahead is None else OPTIONS.lookahead
    ahead = 0 if OPTIONS.causal else AHEAD
    if tables.causal_sequences is not None:
        ahead = tl.where(tl.load(at(tables.causal_sequences, (sequence,)), share.real, 0) != 0, 0, AHEAD)
    first = position * 0 if OPTIONS.window is None else position - (OPTIONS.window - 1)
    reach, last = first, position + ahead
    if OPTIONS.chunk_size is not None:
        chunk = tl.maximum(position, 0) // OPTIONS.chunk_size
        first = tl.maximum(first, (chunk - OPTIONS.chunk_lookback) * OPTIONS.chunk_size)
    if tables.prefix_ranges is not None:
        for entry in range(tl.where(share.real, call.ranges, 0)):
            start = tl.load(at(tables.prefix_ranges, (sequence, entry, 0)))
            end = tl.load(at(tables.prefix_ranges, (sequence, entry, 1)))
            inside = (start < end) & (start <= position) & (position <= end)
            low = tl.maximum(start, reach if OPTIONS.window_limits_ranges else 0)
            first = tl.where(inside, tl.minimum(first, low), first)
            last = tl.where(inside, tl.maximum(last, tl.minimum(end, _MAX_SPAN)), last)
    return first, last


@triton.jit
def unpack(share: Share, row: tl.tensor, GROUP: tl.constexpr) -> tl.tuple:
    """Each packed row's token and head, and whether the sequence has that row."""
    return share.start + row // GROUP, share.kv_head * GROUP + row % GROUP, row < share.queries * GROUP


@triton.jit
def first_key_of(call: Call, span: Span, block: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    """Where a block starts."""
    if call.tables.kept_keys is not None:
        block -= tl.where(block < span.lowest // KEYS, span.origin, 0)
    return block * KEYS


@triton.jit
def is_used(span: Span, start: tl.tensor, offset: tl.tensor, OPTIONS: tl.constexpr) -> tl.tensor:
    """Whether any row sees each key of the block from `start`."""
    used = offset < span.seen_by_any - start
    if OPTIONS.forgets:
        used &= (offset >= span.lowest - start) | (offset < span.kept - start)
    return used


@triton.jit
def look_up(
    call: Call, share: Share, span: Span, block: tl.tensor, offset: tl.tensor, PROBLEM: tl.constexpr
) -> tl.tensor:
    """The page of each of a block's keys, unsigned so that one minimum keeps a bad id inside the cache."""
    PAGE_SIZE: tl.constexpr = PROBLEM.page_size
    if call.block_table is None:
        return offset * 0
    else:  # noqa: RET505  Triton would compile what follows a return.
        start = first_key_of(call, span, block, PROBLEM.keys)
        if PROBLEM.keys % PAGE_SIZE != 0:
            offset += start % PAGE_SIZE
        first, entry = start // PAGE_SIZE, offset // PAGE_SIZE
        entries = Strided(at(call.block_table, (share.sequence, first)), (call.block_table.strides[1],))
        return tl.load(at(entries, (entry,)), entry < tl.cdiv(span.seen_by_any, PAGE_SIZE) - first, 0).to(tl.uint32)


@triton.jit
def place_of(
    call: Call, share: Share, page: tl.tensor, start: tl.tensor, offset: tl.tensor, PROBLEM: tl.constexpr
) -> tl.tuple:
    """The page, row and head in a cache of each key of the block from `start`."""
    PAGE_SIZE: tl.constexpr = PROBLEM.page_size
    if call.block_table is None:
        row = share.first_key + start + offset
    else:
        row = offset % PAGE_SIZE if PROBLEM.keys % PAGE_SIZE == 0 else (start + offset) % PAGE_SIZE
        page = tl.minimum(page, tl.cast(call.pages, tl.uint32) - 1)
    return page[:, None], row[:, None], share.kv_head
