"""What a latent attention kernel is told: when it is compiled, and when it runs."""

import dataclasses
from typing import NamedTuple

from ...interop.plans.latent import Piece
from ...interop.records import Record
from ..attention import problem as attention
from ..targets.base import Ref
from ..targets.sources import Strip


@dataclasses.dataclass(frozen=True)
class Problem(attention.Problem):
    """Attention with one KV head, whose keys come in pieces. There is a page size and a capacity for each cache."""

    pieces: tuple[Piece, ...]
    record: Record | None
    strips: tuple[Strip, ...]
    page_sizes: tuple[int, ...]
    capacities: tuple[int, ...]
    empty_lse: float


class Refs(NamedTuple):
    """A kernel's arguments. With `query_starts`, `table` has pages and `counts` are lengths. Without, it has slots."""

    query_starts: Ref
    schedule: Ref | None
    counts: Ref | None
    extra_counts: Ref | None
    q_scale: Ref | None
    cache_scale: Ref | None
    sinks: Ref | None  # [1, heads, 1]
    q: Ref
    q_rope: Ref | None
    cache: Ref
    table: Ref
    extra_cache: Ref | None
    extra_table: Ref | None
    out: Ref  # [tokens, heads, splits, value_size]
    lse: Ref | None  # likewise, with a last axis of 1
    max_scores: Ref | None
    # With a schedule, the `out` and `lse` of a tile whose keys are not split.
    whole_out: Ref | None
    whole_lse: Ref | None
