"""Splits each sequence's keys by its share of the batch. `interop/plans/attention.py` describes the schedule."""

import triton
import triton.language as tl
from torch import Tensor

from ...interop.plans import attention as attention_plan
from ...interop.plans.attention import MAX_BALANCED, AttentionPlan
from ..runtime import Strided, launch, strided
from ..tiles import at, await_inputs

MAX_SPLITS = tl.constexpr(attention_plan.MAX_SPLITS)
_UNIT = tl.constexpr(attention_plan.MIN_KEYS_PER_SPLIT)
# The entries that a program writes.
_WINDOW = 8


def balance(
    plan: AttentionPlan, tokens: int, query_starts: Tensor, kv_bounds: Tensor, most_keys: int, paged: bool
) -> Tensor:
    """The schedule of a plan that has `leading` programs, for queries that see up to `most_keys`."""
    schedule = query_starts.new_empty(tokens + plan.leading)
    launch(
        _balance_kernel,
        (triton.cdiv(len(schedule), _WINDOW),),
        warps=4,
        query_starts=strided(query_starts),
        kv_bounds=strided(kv_bounds),
        schedule=schedule,
        tokens=tokens,
        sequences=len(query_starts) - 1,
        most_keys=most_keys,
        most_splits=plan.splits,
        idle_tile=plan.tiles,
        GROUP=plan.group,
        ROWS=plan.rows,
        SLACK=plan.slack,
        LEADING=plan.leading,
        EVENS_WAVES=plan.evens_waves,
        PAGED=paged,
        MAX_SEQUENCES=MAX_BALANCED,
        WINDOW=_WINDOW,
    )
    return schedule


@triton.jit(do_not_specialize=["tokens", "sequences", "most_keys", "most_splits", "idle_tile"])
def _balance_kernel(
    query_starts: Strided,
    kv_bounds: Strided,
    schedule: tl.tensor,
    tokens: int,
    sequences: int,
    most_keys: int,
    most_splits: int,
    idle_tile: int,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    SLACK: tl.constexpr,
    LEADING: tl.constexpr,
    EVENS_WAVES: tl.constexpr,
    PAGED: tl.constexpr,
    MAX_SEQUENCES: tl.constexpr,
    WINDOW: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    sequence, index = tl.arange(0, MAX_SEQUENCES), tl.program_id(0) * WINDOW + tl.arange(0, WINDOW)
    real = sequence < sequences
    await_inputs(PDL)

    start = tl.minimum(tl.maximum(tl.load(at(query_starts, (sequence,)), real, 0), 0), tokens)
    stop = tl.minimum(tl.maximum(tl.load(at(query_starts, (sequence + 1,)), real, 0), start), tokens)
    length = tl.load(at(kv_bounds, (sequence,)), real, 0)
    if not PAGED:
        length = tl.load(at(kv_bounds, (sequence + 1,)), real, 0) - length
    tiles = tl.cdiv((stop - start) * GROUP, ROWS)
    units = tl.minimum(tl.maximum(length, 0), most_keys) // _UNIT
    work = tl.sum(tiles * units, 0)
    splits = tl.minimum(units // tl.maximum(tl.cdiv(work, LEADING), 1), most_splits)
    if EVENS_WAVES:
        busy = tl.where(units > 0, tiles, 0)
        all_busy = tl.sum(busy, 0)
        straggling = tl.where(tl.cumsum(busy, 0) - busy < all_busy % LEADING, busy, 0)
        ways = tl.minimum(LEADING // tl.maximum(tl.sum(straggling, 0), 1), most_splits)
        in_waves = (all_busy > LEADING) & (4 * (work // tl.maximum(all_busy, 1)) >= 3 * tl.max(units, 0))
        splits = tl.where(in_waves, tl.where(straggling > 0, tl.minimum(ways, units), 0), splits)

    token = index[:, None]
    token_splits = tl.max(tl.where((start <= token) & (token < stop), splits, 0), 1)
    place, count = token - tokens - (tl.cumsum(tiles * splits, 0) - tiles * splits), tl.maximum(splits, 1)
    entry = ((start * GROUP + sequence * SLACK) // ROWS + place // count) * MAX_SPLITS + place % count
    entry = tl.min(tl.where((place >= 0) & (place < tiles * splits), entry, idle_tile * MAX_SPLITS), 1)
    tl.store(schedule + index, tl.where(index < tokens, token_splits, entry), index < tokens + LEADING)
