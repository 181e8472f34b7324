"""Ragged paged attention. `interop/attention_plan.py` explains the tiles, and `docs/kernels.md` the schedule."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interop.attention_plan import plan_attention, positive_scale
from ..interop.contracts import attention as contracts
from ..interop.contracts.cache import Layout
from .cache import token_major
from .runtime import Device, Strided, allocate, device_of, fixed_strides, launch, strided, torch_op, warps_for
from .tiles import at, await_inputs, padded_range

_NEGATIVE_INFINITY = tl.constexpr(-math.inf)
_LOG_2 = tl.constexpr(math.log(2))
# The running maximum starts finite, so that a row with every key masked never computes inf - inf.
_NO_SCORE = tl.constexpr(-1e30)


class Tiling(NamedTuple):
    """Launch settings. `peel` gives the blocks that need no mask a loop of their own."""

    rows: int
    keys: int
    warps: int
    stages: int
    programs_per_processor: int
    peel: bool


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    query_starts: Tensor,
    kv_lengths: Tensor,
    *,
    scale: float | None = None,
    layout: Layout = "NHD",
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attend causally from ragged float `q` `[tokens, heads, head_size]` to paged caches. Overwrites only `out`.

    Returns an array like `q`, and with `return_lse` also the float32 log-sum-exp `[heads, tokens]`.
    """
    batch = (k_cache, v_cache, block_table, query_starts, kv_lengths)
    results = contracts.paged_attention(q, *batch, scale=scale, layout=layout, return_lse=return_lse, out=out)
    attended = allocate(results[0], out, q)
    lse = allocate(results[1], None, q) if return_lse else None
    q, scale = positive_scale(q, scale)
    _paged_attention(q, *batch, attended, lse, scale, layout, out is None)
    return attended if lse is None else (attended, lse)


def choose_tiling(rows_per_sequence: int, heads_in_batch: int, row_bytes: int, device: Device) -> Tiling:
    """Few rows are bound by reading the cache, many by the tensor cores. Wide heads get less, to fit shared memory."""
    shrink = max(triton.next_power_of_2(row_bytes) // 256, 1)
    keys = max(64 // shrink, 16)
    if rows_per_sequence > 16:
        rows, stages = 32 if shrink > 2 else 64, 2 if shrink > 1 else 3
        return Tiling(rows, keys, warps=4, stages=stages, programs_per_processor=2, peel=True)
    # With programs to spare, more of them at once hide latency better than a deeper pipeline in each.
    stages = 2 if heads_in_batch > 3 * device.processors else 3
    return Tiling(16, keys, warps=4, stages=stages, programs_per_processor=2, peel=False)


@torch_op("out", "lse")
def _paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    query_starts: Tensor,
    kv_lengths: Tensor,
    out: Tensor,
    lse: Tensor | None,
    scale: float,
    layout: str,
    zero_padding: bool,
) -> None:
    k_cache, v_cache = token_major(k_cache, layout), token_major(v_cache, layout)
    (tokens, q_heads, head_size), (sequences, max_pages) = q.shape, block_table.shape
    pages, page_size, kv_heads, _ = k_cache.shape
    group, device = q_heads // kv_heads, device_of(q)
    tiling = choose_tiling(tokens * group // max(sequences, 1), sequences * kv_heads, head_size * q.itemsize, device)
    plan = plan_attention(
        tokens=tokens,
        sequences=sequences,
        group=group,
        kv_heads=kv_heads,
        max_keys=max_pages * page_size,
        rows=tiling.rows,
        resident_programs=device.processors * tiling.programs_per_processor,
    )
    # Both get a split axis, [tokens, heads, splits, ...]. Unsplit, the only part is the result.
    parts, part_lse = out[:, :, None], None if lse is None else lse.T[:, :, None]
    if plan.splits > 1:
        parts = q.new_empty((tokens, q_heads, plan.splits, head_size), dtype=torch.float32)
        part_lse = parts.new_empty(parts.shape[:-1])
    launch(
        _attention_kernel,
        (plan.tiles * kv_heads, plan.splits),
        warps=tiling.warps,
        stages=tiling.stages,
        q=strided(q),
        k_cache=fixed_strides(k_cache),
        v_cache=fixed_strides(v_cache),
        block_table=strided(block_table),
        query_starts=strided(query_starts),
        kv_lengths=strided(kv_lengths),
        out=strided(parts),
        lse=strided(part_lse),
        tokens=tokens,
        sequences=sequences,
        pages=pages,
        max_keys=max_pages * page_size,
        scale=scale / math.log(2),
        KV_HEADS=kv_heads,
        GROUP=group,
        HEAD_SIZE=head_size,
        PAGE_SIZE=page_size,
        ROWS=plan.rows,
        SLACK=plan.slack,
        KEYS=tiling.keys,
        PEEL=tiling.peel,
        ZERO_PADDING=zero_padding or plan.splits > 1,
    )
    if plan.splits > 1:
        tile_splits = max(triton.next_power_of_2(plan.splits), 8)
        launch(
            _merge_kernel,
            (tokens, q_heads),
            warps=warps_for(tile_splits * head_size, per_thread=32),
            parts=strided(parts),
            part_lse=strided(part_lse),
            query_starts=strided(query_starts),
            out=strided(out),
            lse=strided(lse),
            splits=plan.splits,
            sequences=sequences,
            HEAD_SIZE=head_size,
            TILE_SPLITS=tile_splits,
            ZERO_PADDING=zero_padding,
        )


@triton.jit(do_not_specialize=["tokens", "sequences", "pages", "max_keys"])
def _attention_kernel(
    q: Strided,
    k_cache: Strided,
    v_cache: Strided,
    block_table: Strided,
    query_starts: Strided,
    kv_lengths: Strided,
    out: Strided,
    lse: Strided | None,
    tokens: int,
    sequences: int,
    pages: int,
    max_keys: int,
    scale: float,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    SLACK: tl.constexpr,
    KEYS: tl.constexpr,
    PEEL: tl.constexpr,
    ZERO_PADDING: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    # The last tiles of a prefill see the most keys, so they start first.
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS
    kv_head, split = tl.program_id(0) % KV_HEADS, tl.program_id(1)
    await_inputs(PDL)

    sequence = _find_sequence(query_starts, sequences, tile, GROUP, ROWS, SLACK)
    real = sequence < sequences
    start = tl.maximum(tl.load(at(query_starts, (sequence,))), 0)
    queries = tl.minimum(tl.load(at(query_starts, (sequence + 1,)), real, tokens), tokens) - start
    length = tl.minimum(tl.load(at(kv_lengths, (sequence,)), real, 0), max_keys)
    first_row = (tile - (start * GROUP + sequence * SLACK) // ROWS) * ROWS
    if (first_row < 0) | (first_row >= queries * GROUP):
        return

    row = first_row + tl.arange(0, ROWS)
    token, head, owned = start + row // GROUP, kv_head * GROUP + row % GROUP, row < queries * GROUP
    column = padded_range(HEAD_SIZE)[None, :]
    inside = owned[:, None] & (column < HEAD_SIZE)
    query = tl.load(at(q, (token[:, None], head[:, None], column)), inside, 0.0)

    context = length - queries
    last_visible = tl.minimum(context + row // GROUP, length - 1)
    seen_by_any = tl.maximum(tl.minimum(context + (first_row + ROWS - 1) // GROUP + 1, length), 0)
    blocks = tl.cdiv(seen_by_any, KEYS)
    share = tl.cdiv(blocks, tl.num_programs(1))
    begin, end = split * share, tl.minimum((split + 1) * share, blocks)

    state = tl.full([ROWS], _NO_SCORE, tl.float32), tl.zeros([ROWS], tl.float32), tl.zeros(query.shape, tl.float32)
    source = (k_cache, v_cache, block_table, sequence, kv_head, pages, seen_by_any)
    if PEEL:
        seen_by_all = context + first_row // GROUP + 1
        unmasked_end = tl.maximum(tl.minimum(seen_by_all // KEYS, end), begin)
        state = _attend(state, query, source, begin, unmasked_end, scale, None, HEAD_SIZE, PAGE_SIZE, KEYS)
        begin = unmasked_end
    state = _attend(state, query, source, begin, end, scale, last_visible, HEAD_SIZE, PAGE_SIZE, KEYS)

    peak, total, weighted = state
    attended = weighted * tl.where(total == 0, 0.0, 1 / total)[:, None]
    tl.store(at(out, (token[:, None], head[:, None], split, column)), attended, inside & (real | ZERO_PADDING))
    if lse is not None:
        tl.store(at(lse, (token, head, split)), (peak + tl.log2(total)) * _LOG_2, owned)


@triton.jit
def _find_sequence(
    query_starts: Strided, sequences: int, tile: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr, SLACK: tl.constexpr
) -> tl.tensor:
    """The last sequence that starts at or before `tile`."""
    low, high = sequences * 0, sequences
    while low < high:
        middle = (low + high + 1) // 2
        started = (tl.load(at(query_starts, (middle,))) * GROUP + middle * SLACK) // ROWS <= tile
        low, high = tl.where(started, middle, low), tl.where(started, high, middle - 1)
    return low


@triton.jit
def _attend(
    state: tl.tuple,
    query: tl.tensor,
    source: tl.tuple,
    begin: tl.tensor,
    end: tl.tensor,
    scale: float,
    last_visible: tl.tensor | None,
    HEAD_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """Fold blocks of keys into the running softmax, in base 2. Without `last_visible`, every row sees them all."""
    peak, total, weighted = state
    k_cache, v_cache, block_table, sequence, kv_head, pages, length = source
    offset, column = tl.arange(0, KEYS), padded_range(HEAD_SIZE)[None, :]
    # Pages are looked up a block ahead. Seeing one load depend on another, Triton would halve the pipeline's depth.
    page = _look_up(block_table, sequence, begin * KEYS + offset, length, PAGE_SIZE)
    for block in range(begin, end):
        key = block * KEYS + offset
        row = offset % PAGE_SIZE if KEYS % PAGE_SIZE == 0 else key % PAGE_SIZE
        index = (tl.minimum(page, pages.to(tl.uint32) - 1)[:, None], row[:, None], kv_head, column)
        page = _look_up(block_table, sequence, key + KEYS, length, PAGE_SIZE)
        inside = column < HEAD_SIZE
        if last_visible is not None:
            # Unused rows may hold NaN, which a weight of 0 would not remove. They are never loaded.
            inside &= (key < length)[:, None]

        scores = tl.dot(query, tl.trans(tl.load(at(k_cache, index), inside, 0.0)), input_precision="ieee")
        if last_visible is not None:
            scores = tl.where(offset[None, :] <= (last_visible - block * KEYS)[:, None], scores, _NEGATIVE_INFINITY)
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights, decay = tl.exp2(scores * scale - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
        values = tl.load(at(v_cache, index), inside, 0.0)
        weighted = tl.dot(weights.to(values.dtype), values, weighted * decay[:, None], input_precision="ieee")
    return peak, total, weighted


@triton.jit
def _look_up(
    block_table: Strided, sequence: tl.tensor, key: tl.tensor, length: tl.tensor, PAGE_SIZE: tl.constexpr
) -> tl.tensor:
    """Each key's page, unsigned so that one minimum keeps a bad id inside the cache."""
    entry = key.to(tl.uint32) // PAGE_SIZE
    return tl.load(at(block_table, (sequence, entry)), entry < tl.cdiv(length, PAGE_SIZE), 0).to(tl.uint32)


@triton.jit(do_not_specialize=["splits", "sequences"])
def _merge_kernel(
    parts: Strided,
    part_lse: Strided,
    query_starts: Strided,
    out: Strided,
    lse: Strided | None,
    splits: int,
    sequences: int,
    HEAD_SIZE: tl.constexpr,
    TILE_SPLITS: tl.constexpr,
    ZERO_PADDING: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Average one head's parts, each weighted by its share of the softmax."""
    token, head = tl.program_id(0), tl.program_id(1)
    split, column = tl.arange(0, TILE_SPLITS), padded_range(HEAD_SIZE)
    await_inputs(PDL)

    written = column < HEAD_SIZE
    inside = (split < splits)[:, None] & written[None, :]
    values = tl.load(at(parts, (token, head, split[:, None], column[None, :])), inside, 0.0)
    logs = tl.load(at(part_lse, (token, head, split)), split < splits, _NEGATIVE_INFINITY)
    if not ZERO_PADDING:
        written &= token < tl.load(at(query_starts, (sequences,)))
    peak = tl.maximum(tl.max(logs, 0), _NO_SCORE)
    weights = tl.exp(logs - peak)
    total = tl.sum(weights, 0)
    merged = tl.sum(values * weights[:, None], 0) * tl.where(total == 0, 0.0, 1 / total)
    tl.store(at(out, (token, head, column)), merged, written)
    if lse is not None:
        tl.store(at(lse, (head, token)), peak + tl.log(total))
