"""How both backends divide ragged attention among programs, from shapes alone.

The query heads that share a KV head are packed as rows, `token * group + head`, so that a block of keys is read once
for all of them. Each sequence's rows are cut into tiles. Sequence `s` starts at tile

    (query_starts[s] * group + s * slack) // rows

where `slack` leaves room for every earlier sequence's last, partial tile. A program finds its sequence by bisection on
that formula, so there is no planning launch and no length is read on the host. The padding rows count as one more
sequence, which has no keys.
"""

import math
from typing import NamedTuple

from .contracts.attention import Options, Tables

MAX_SPLITS = 64
# A scale of 0 would turn a masked score into NaN.
LEAST_SCALE = 1e-30
# Below this context, merging costs more than splitting saves.
_MIN_KEYS_TO_SPLIT = 512
_MIN_KEYS_PER_SPLIT = 128


class AttentionPlan(NamedTuple):
    """One program for each tile, KV head and split of the keys."""

    group: int
    rows: int
    slack: int
    tiles: int
    splits: int


def plan_attention(
    *, tokens: int, sequences: int, group: int, kv_heads: int, max_keys: int, rows: int, resident_programs: int
) -> AttentionPlan:
    """Plan tiles of `rows` rows. Keys are split only as far as it takes to give the device `resident_programs`."""
    if tokens == 0:
        return AttentionPlan(group, rows, slack=0, tiles=0, splits=1)
    slack = rows - math.gcd(rows, group)
    tiles = (tokens * group + (sequences + 1) * slack) // rows
    busy_tiles = max(min(sequences, tokens), -(-tokens * group // rows))
    splits = min(resident_programs // (busy_tiles * kv_heads), max_keys // _MIN_KEYS_PER_SPLIT, MAX_SPLITS)
    return AttentionPlan(group, rows, slack, tiles, max(splits, 1) if max_keys >= _MIN_KEYS_TO_SPLIT else 1)


def most_keys_seen(capacity: int, options: Options, tables: Tables) -> int:
    """About the most keys that a query can see, of a sequence's `capacity`. So a window is split as its own size is."""
    behind = min(options.window or capacity, (options.chunk_size or capacity) * (options.chunk_lookback + 1))
    ahead = 0 if options.causal and tables.causal_sequences is None else options.lookahead
    if ahead is None or tables.kept_keys is not None:
        return capacity
    return min(behind + ahead, capacity)


def signed_scale(head_size: int, scale: float | None) -> tuple[bool, float]:
    """Whether to negate the queries, and a positive scale. That commutes with the maximum, so it needs no pass."""
    scale = head_size**-0.5 if scale is None else float(scale)
    return scale < 0, max(abs(scale), LEAST_SCALE)
