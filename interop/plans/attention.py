"""How both backends divide ragged attention among programs, from shapes alone.

The query heads that share a KV head are packed as rows, `token * group + head`, so that a block of keys is read once
for all of them. Each sequence's rows are cut into tiles. Sequence `s` starts at tile

    (query_starts[s] * group + s * slack) // rows

where `slack` leaves room for every earlier sequence's last, partial tile. A program finds its sequence by bisection on
that formula, so there is no planning launch and no length is read on the host. The padding rows count as one more
sequence, which has no keys.

A few tiles cannot fill a device, so each one's keys are split evenly among programs. But shapes do not show one long
sequence among short ones. Where that could cost more than a launch, a small kernel writes a schedule from the lengths:

    schedule[token]             its sequence's splits: how many times that holds an even share of all the keys
    schedule[tokens + program]  `tile * MAX_SPLITS + split`, for each of the `leading` programs

Those programs start first, and take the sequences that have splits. The usual programs take the rest, whole.

Sequences of about one length run in waves, of which the last may leave most of the device idle. With `evens_waves`, the
schedule then splits only the first few sequences, whose tiles would be that wave, among the `leading` programs.

Blocks of keys start at multiples of their size, and one that a row does not see leaves its sums as they were. So with
one tiling and no splits, a row's bits depend on nothing but its own query and keys.
"""

import math
from typing import NamedTuple

from ..contracts.attention import Options, Tables
from ..tuning import bucket

MAX_SPLITS = 64
# A batch-invariant call is tiled as if each sequence had this many rows: one warpgroup's, which suits decodes too.
_INVARIANT_ROWS = 64
# A scale of 0 would turn a masked score into NaN.
LEAST_SCALE = 1e-30
# Below this context, merging costs more than splitting saves.
_MIN_KEYS_TO_SPLIT = 512
MIN_KEYS_PER_SPLIT = 128
# For each wave of programs, a schedule and its merge take about as long as a program does for this many keys.
_KEYS_TO_EVEN = 320
# The most tokens and sequences that get a schedule. Each token's result passes through float32 parts.
MAX_BALANCED = 512
_MAX_PARTS = 4096
# One program reads this many keys in about the time that twenty launches take.
_MAX_UNBALANCED_KEYS = 4096


class AttentionPlan(NamedTuple):
    """A KV head has a program for each tile and split, or with a schedule, `leading` ones and one for each tile."""

    group: int
    rows: int
    slack: int
    tiles: int
    splits: int
    leading: int = 0
    evens_waves: bool = False

    def grid(self, kv_heads: int) -> tuple[int, int]:
        """The KV heads of a tile are adjacent, along the first axis."""
        return (self.leading + self.tiles) * kv_heads, 1 if self.leading else self.splits


def plan_attention(
    *,
    tokens: int,
    sequences: int,
    group: int,
    kv_heads: int,
    max_keys: int,
    rows: int,
    resident_programs: int,
    evens_waves: bool = False,
) -> AttentionPlan:
    """Plan tiles of `rows` rows. Keys are split only as far as it takes to give the device `resident_programs`.

    With a `max_keys` of 0, they never are. `evens_waves` is for a kernel that is no faster on an idler device.
    """
    if tokens == 0:
        return AttentionPlan(group, rows, slack=0, tiles=0, splits=1)
    slack = rows - math.gcd(rows, group)
    tiles = (tokens * group + (sequences + 1) * slack) // rows
    busy_tiles = max(min(sequences, tokens), -(-tokens * group // rows))
    lanes = resident_programs // kv_heads
    splits = min(lanes // busy_tiles, max_keys // MIN_KEYS_PER_SPLIT, MAX_SPLITS)
    splits = max(splits, 1) if max_keys >= _MIN_KEYS_TO_SPLIT else 1
    most_splits = min(lanes, MAX_SPLITS, _MAX_PARTS // tokens)
    could_be_uneven = sequences > 1 and max_keys > splits * _MAX_UNBALANCED_KEYS and most_splits > splits
    waves, stragglers = divmod(busy_tiles, max(lanes, 1))
    ends_idle = waves > 0 and 0 < 2 * stragglers <= lanes and max_keys >= _KEYS_TO_EVEN * max(waves, 3)
    if (could_be_uneven or (evens_waves and ends_idle)) and max(tokens, sequences) <= MAX_BALANCED:
        return AttentionPlan(group, rows, slack, tiles, most_splits, lanes, evens_waves)
    return AttentionPlan(group, rows, slack, tiles, splits)


def rows_to_tile_for(tokens: int, sequences: int, group: int, batch_invariant: bool) -> int:
    """The packed rows of a typical sequence, from which a backend chooses its tiling."""
    return _INVARIANT_ROWS if batch_invariant else tokens * group // max(sequences, 1)


def most_keys_seen(capacity: int, options: Options, tables: Tables) -> int:
    """About the most keys that a query can see, of a sequence's `capacity`. So a window is split as its own size is."""
    behind = min(options.window or capacity, (options.chunk_size or capacity) * (options.chunk_lookback + 1))
    ahead = 0 if options.causal and tables.causal_sequences is None else options.lookahead
    if ahead is None or tables.kept_keys is not None:
        return capacity
    return min(behind + ahead, capacity)


def tuning_problem(
    dtypes: tuple[str, str],
    sizes: tuple[int, ...],
    rows_per_sequence: int,
    sequences: int,
    most_keys: int,
    options: Options,
    tables: Tables,
) -> dict[str, object]:
    """What tuned settings are kept by. `sizes` are the query and KV heads, the key and value sizes, and a page's."""
    given = [name for name, table in tables._asdict().items() if table is not None]
    flags = ["causal"] * options.causal + ["forgets"] * options.forgets + ["capped"] * (options.soft_cap is not None)
    return {
        "dtypes": ",".join(dtypes),
        "sizes": "x".join(map(str, sizes)),
        "rows": bucket(rows_per_sequence),
        "sequences": bucket(sequences),
        "keys": bucket(most_keys),
        "options": ",".join([options.layout, *flags, *given]),
    }


def signed_scale(head_size: int, scale: float | None) -> tuple[bool, float]:
    """Whether to negate the queries, and a positive scale. That commutes with the maximum, so it needs no pass."""
    scale = head_size**-0.5 if scale is None else float(scale)
    return scale < 0, max(abs(scale), LEAST_SCALE)
