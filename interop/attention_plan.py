"""How both backends divide ragged attention among programs, from shapes alone.

The query heads that share a KV head are packed as rows, `token * group + head`, so that a block of keys is read once
for all of them. Each sequence's rows are cut into tiles. Sequence `s` starts at tile

    (query_starts[s] * group + s * slack) // rows

where `slack` leaves room for every earlier sequence's last, partial tile. A program finds its sequence by bisection on
that formula, so there is no planning launch and no length is read on the host. The padding rows count as one more
sequence, which has no keys.
"""

import math
from typing import Any, NamedTuple

MAX_SPLITS = 64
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


def positive_scale(q: Any, scale: float | None) -> tuple[Any, float]:
    """The same scores from a positive scale, which commutes with the maximum and so costs no pass of its own."""
    scale = q.shape[-1] ** -0.5 if scale is None else float(scale)
    return -q if scale < 0 else q, max(abs(scale), 1e-30)
