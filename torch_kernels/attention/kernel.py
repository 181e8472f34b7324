"""The attention kernel: a tile of queries finds its keys, and folds them into a running softmax."""

import dataclasses
import math

import triton
import triton.language as tl

from ...interop.attention_plan import LEAST_SCALE
from ...interop.contracts.attention import Tables
from ..activation import LOG2_E
from ..quantization.codes import result_in_fp8
from ..runtime import Strided
from ..tiles import at, await_inputs, padded_range
from .balance import MAX_SPLITS
from .operands import from_fp8, in_float16, load_rows, look_up
from .scores import HIDDEN, NO_SCORE, capped_and_sloped, tree_biases, visible

_LOG_2 = tl.constexpr(math.log(2))
_LEAST_SCALE = tl.constexpr(LEAST_SCALE)


@dataclasses.dataclass(frozen=True)
class Problem:
    """The shapes and launch settings that are compiled in."""

    kv_heads: int
    group: int
    head_size: int
    value_size: int
    page_size: int  # 0 for keys that lie end to end
    rows: int
    slack: int
    leading: int
    keys: int
    peel: bool
    integer_codes: bool
    negated: bool
    zero_padding: bool
    has_fp8: bool


@triton.jit(do_not_specialize=["tokens", "sequences", "pages", "max_keys", "ranges", "nodes"])
def attention_kernel(
    q: Strided,
    k_cache: Strided,
    v_cache: Strided,
    block_table: Strided | None,
    query_starts: Strided,
    kv_bounds: Strided,
    schedule: tl.tensor | None,
    tables: Tables,
    out: Strided,
    lse: Strided | None,
    tokens: int,
    sequences: int,
    pages: int,
    max_keys: int,
    scale: float,
    ranges: int | None,
    nodes: int | None,
    OPTIONS: tl.constexpr,
    PROBLEM: tl.constexpr,
    OPERANDS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One tile of rows, one KV head and one split of the keys. `out` and `lse` have an axis for the splits."""
    GROUP: tl.constexpr = PROBLEM.group
    ROWS: tl.constexpr = PROBLEM.rows
    KEYS: tl.constexpr = PROBLEM.keys
    # The last tiles of a prefill see the most keys, so they start first.
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // PROBLEM.kv_heads
    kv_head, split, splits = tl.program_id(0) % PROBLEM.kv_heads, tl.program_id(1), tl.num_programs(1)
    await_inputs(PDL)

    if schedule is not None:
        leads = tl.program_id(0) < PROBLEM.leading * PROBLEM.kv_heads
        entry = tl.load(schedule + tokens + tl.program_id(0) // PROBLEM.kv_heads, leads, tile * MAX_SPLITS)
        tile, split = entry // MAX_SPLITS, entry % MAX_SPLITS
    sequence = _find_sequence(query_starts, sequences, tile, GROUP, ROWS, PROBLEM.slack)
    real = sequence < sequences
    start = tl.maximum(tl.load(at(query_starts, (sequence,))), 0)
    queries = tl.minimum(tl.load(at(query_starts, (sequence + 1,)), real, tokens), tokens) - start
    first_key, length = 0, tl.minimum(tl.load(at(kv_bounds, (sequence,)), real, 0), max_keys)
    if block_table is None:
        first_key = tl.maximum(length, 0)
        length = tl.maximum(tl.minimum(tl.load(at(kv_bounds, (sequence + 1,)), real, 0), max_keys), 0) - first_key
    first_row = (tile - (start * GROUP + sequence * PROBLEM.slack) // ROWS) * ROWS
    idle = (first_row < 0) | (first_row >= queries * GROUP)
    if schedule is not None:
        splits = tl.load(schedule + start, start < tokens, 0)
        idle, splits = idle | (leads != (splits > 0)), tl.maximum(splits, 1)
    if idle:
        return

    row = first_row + tl.arange(0, ROWS)
    token, head, owned = start + row // GROUP, kv_head * GROUP + row % GROUP, row < queries * GROUP
    column = padded_range(PROBLEM.head_size)[None, :]
    query = tl.load(at(q, (token[:, None], head[:, None], column)), owned[:, None] & (column < PROBLEM.head_size), 0.0)
    owner = (sequence, real)
    query, scales = _scaled_queries(query, scale, tables, owner, kv_head, PROBLEM.negated, OPERANDS)

    # The first and last rows bound what any row sees, `[lowest, seen_by_any)`, and what all rows do.
    context = length - queries
    first_seen, last_seen = visible(context + row // GROUP, owner, tables, ranges, OPTIONS)
    last_seen = tl.minimum(last_seen, length - 1)
    all_from, last_of_any = visible(context + (first_row + ROWS - 1) // GROUP, owner, tables, ranges, OPTIONS)
    lowest, last_of_all = visible(context + first_row // GROUP, owner, tables, ranges, OPTIONS)
    seen_by_any, seen_by_all = tl.maximum(tl.minimum(last_of_any + 1, length), 0), last_of_all + 1
    if not OPTIONS.causal or tables.causal_sequences is not None or tables.prefix_ranges is not None:
        seen_by_all = tl.minimum(seen_by_all, length)
    tree_nodes = 0
    if tables.tree_bias is not None:
        tree_nodes = tl.where(queries <= nodes, queries, 0)
        seen_by_all = tl.minimum(seen_by_all, length - tree_nodes)

    # Blocks of kept keys are renumbered to lie just before the window's.
    origin, kept = 0, 0
    if OPTIONS.forgets:
        lowest = tl.minimum(tl.maximum(lowest, 0), seen_by_any)
        if tables.kept_keys is not None:
            kept = tl.minimum(tl.maximum(tl.load(at(tables.kept_keys, (sequence,)), real, 0), 0), seen_by_any)
        origin = tl.maximum(lowest // KEYS - tl.cdiv(kept, KEYS), 0)
    blocks = tl.cdiv(seen_by_any, KEYS)
    share = tl.cdiv(blocks - origin, splits)
    begin, end = origin + split * share, tl.minimum(origin + (split + 1) * share, blocks)

    slopes = tl.zeros([ROWS], tl.float32)
    if tables.alibi_slopes is not None:
        slopes = tl.load(at(tables.alibi_slopes, (sequence, head)), real, 0.0) * LOG2_E
    column = padded_range(PROBLEM.value_size)[None, :]
    state = _first_state(tables.sinks, head, real & (split == 0), column.shape[1])
    rows = (query, scales, slopes, row // GROUP, context, tree_nodes, first_seen, last_seen)
    keys = (sequence, kv_head, pages, first_key, origin, kept, lowest, seen_by_any)
    arrays = (k_cache, v_cache, tables)
    if PROBLEM.peel:
        if OPTIONS.forgets:
            unmasked_begin = tl.maximum(tl.minimum(tl.cdiv(tl.maximum(all_from, 0), KEYS), end), begin)
            state = _attend(state, rows, keys, arrays, block_table, begin, unmasked_begin, True, OPTIONS, PROBLEM)
            begin = unmasked_begin
        unmasked_end = tl.maximum(tl.minimum(seen_by_all // KEYS, end), begin)
        state = _attend(state, rows, keys, arrays, block_table, begin, unmasked_end, False, OPTIONS, PROBLEM)
        begin = unmasked_end
    peak, total, weighted = _attend(state, rows, keys, arrays, block_table, begin, end, True, OPTIONS, PROBLEM)

    factor = tl.where(total == 0, 0.0, 1 / total)
    if tables.v_scale is not None:
        factor *= tl.load(at(tables.v_scale, (sequence, kv_head)), real, 0.0)
    attended = weighted * factor[:, None]
    if tables.out_scale is not None:
        attended = result_in_fp8(attended, tl.load(tables.out_scale.base), PROBLEM.has_fp8)
    written = owned[:, None] & (column < PROBLEM.value_size) & (real | PROBLEM.zero_padding)
    tl.store(at(out, (token[:, None], head[:, None], split, column)), attended, written)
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
def _scaled_queries(
    query: tl.tensor,
    scale: float,
    tables: Tables,
    owner: tl.tuple,
    kv_head: tl.tensor,
    NEGATED: tl.constexpr,
    OPERANDS: tl.constexpr,
) -> tl.tuple:
    """The queries as an operand, and the positive factor from each row's products to its scores."""
    sequence, real = owner
    scales = tl.full([query.shape[0]], scale, tl.float32)
    if tables.q_scale is not None:
        scales *= tl.load(at(tables.q_scale, (sequence, kv_head)), real, 1.0)
    if tables.k_scale is not None:
        scales *= tl.load(at(tables.k_scale, (sequence, kv_head)), real, 1.0)
    NARROWED: tl.constexpr = query.dtype == tl.bfloat16 and tl.float16 == OPERANDS
    if NARROWED:
        query, powers = in_float16(query)
        scales *= powers
    if NARROWED or tables.q_scale is not None or tables.k_scale is not None:
        scales = tl.maximum(scales, _LEAST_SCALE)
    query = from_fp8(query, OPERANDS)
    return -query if NEGATED else query, scales


@triton.jit
def _first_state(sinks: Strided | None, head: tl.tensor, has_sink: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """The peak, total and weighted sum before any key. A sink is a score that has been seen already."""
    peak, total = tl.full(head.shape, NO_SCORE, tl.float32), tl.zeros(head.shape, tl.float32)
    if sinks is not None:
        sink = tl.where(has_sink, tl.load(at(sinks, (head,))).to(tl.float32) * LOG2_E, HIDDEN)
        peak, total = tl.maximum(sink, peak), tl.where(sink > peak, 1.0, total)
    return peak, total, tl.zeros([head.shape[0], WIDTH], tl.float32)


@triton.jit
def _attend(
    state: tl.tuple,
    rows: tl.tuple,
    keys: tl.tuple,
    arrays: tl.tuple,
    block_table: Strided | None,
    begin: tl.tensor,
    end: tl.tensor,
    MASKED: tl.constexpr,
    OPTIONS: tl.constexpr,
    PROBLEM: tl.constexpr,
) -> tl.tuple:
    """Fold blocks of keys into the running softmax, in base 2. Unless `MASKED`, every row sees them all."""
    KEYS: tl.constexpr = PROBLEM.keys
    PAGE_SIZE: tl.constexpr = PROBLEM.page_size
    peak, total, weighted = state
    query, scales, slopes, node, context, tree_nodes, first_seen, last_seen = rows
    sequence, kv_head, pages, first_key, origin, kept, lowest, length = keys
    k_cache, v_cache, tables = arrays
    HAS_SLOPES: tl.constexpr = tables.alibi_slopes is not None
    HAS_TREE: tl.constexpr = MASKED and tables.tree_bias is not None
    offset = tl.arange(0, KEYS)
    if block_table is not None:
        # Pages are looked up a block ahead. Seeing one load depend on another, Triton would halve the pipeline's depth.
        ahead = _first_key_of(begin, origin, lowest, tables.kept_keys, KEYS) + offset
        page = look_up(block_table, sequence, ahead, length, PAGE_SIZE)
    for block in range(begin, end):
        start = _first_key_of(block, origin, lowest, tables.kept_keys, KEYS)
        key = start + offset
        if block_table is None:
            index = (0, (first_key + key)[:, None], kv_head)
        else:
            row = offset % PAGE_SIZE if KEYS % PAGE_SIZE == 0 else key % PAGE_SIZE
            index = (tl.minimum(page, pages.to(tl.uint32) - 1)[:, None], row[:, None], kv_head)
            ahead = key + KEYS
            if tables.kept_keys is not None:
                ahead = _first_key_of(block + 1, origin, lowest, tables.kept_keys, KEYS) + offset
            page = look_up(block_table, sequence, ahead, length, PAGE_SIZE)
        used = None
        if MASKED:
            used = key < length
            if OPTIONS.forgets:
                used &= (key >= lowest) | (key < kept)

        tile = load_rows(
            k_cache, tables.k_scale_cache, index, used, PROBLEM.head_size, PROBLEM.integer_codes, False, query.dtype
        )
        scores, factors = tl.dot(query, tl.trans(tile), input_precision="ieee"), scales
        if OPTIONS.soft_cap is not None or HAS_SLOPES or HAS_TREE:
            distance = (context + node - start).to(tl.float32)[:, None] - offset.to(tl.float32)[None, :]
            scores = capped_and_sloped(scores * scales[:, None], distance, slopes, HAS_SLOPES, OPTIONS)
            factors = tl.full(scales.shape, 1.0, tl.float32)
            if HAS_TREE:  # noqa: SIM102  One test is made when compiling, the other when running.
                if start + KEYS > context:
                    scores += tree_biases(tables.tree_bias, node, key - context, tree_nodes)
        if MASKED:
            seen = offset[None, :] <= (last_seen - start)[:, None]
            if OPTIONS.forgets:
                recent = offset[None, :] >= (first_seen - start)[:, None]
                seen &= recent if tables.kept_keys is None else recent | (key < kept)[None, :]
            scores = tl.where(seen, scores, HIDDEN)
        new_peak = tl.maximum(peak, tl.max(scores, 1) * factors)
        weights, decay = tl.exp2(scores * factors[:, None] - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
        values = load_rows(
            v_cache,
            tables.v_scale_cache,
            index,
            used,
            PROBLEM.value_size,
            PROBLEM.integer_codes,
            OPTIONS.swizzled_v_scales,
            query.dtype,
        )
        weighted = tl.dot(weights.to(values.dtype), values, weighted * decay[:, None], input_precision="ieee")
    return peak, total, weighted


@triton.jit
def _first_key_of(
    block: tl.tensor, origin: tl.tensor, lowest: tl.tensor, kept_keys: Strided | None, KEYS: tl.constexpr
) -> tl.tensor:
    if kept_keys is not None:
        block -= tl.where(block < lowest // KEYS, origin, 0)
    return block * KEYS
