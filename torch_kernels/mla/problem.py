"""What the latent attention kernel is told: when it is compiled, and when it runs."""

import dataclasses
from typing import Any, NamedTuple

import triton.language as tl

from ...interop.plans.latent import Piece
from ...interop.records import Record
from ..runtime import Strided


@dataclasses.dataclass(frozen=True)
class Problem:
    """The shapes and launch settings that are compiled in. The heads are one `group`, packed as attention's are."""

    group: int
    rows: int
    slack: int
    leading: int
    keys: int
    value_size: int
    pieces: tuple[Piece, ...]
    record: Record | None
    row_size: int  # in elements of the cache
    page_size: int
    extra_page_size: int  # 0 without an extra cache
    aligned: bool  # whether the caches can be read 16 bytes at a time
    sparse: bool
    causal: bool
    specialized: bool  # whether it runs the Hopper body
    zero_padding: bool
    has_fp8: bool
    kv_heads: int = 1


class Source(NamedTuple):
    """A cache, and a table whose entries are its pages or its slots, of which it has `limit`. Both may be None."""

    cache: Any
    table: Any
    limit: int
    page_size: int


class Results(NamedTuple):
    """Where a program's rows go. Each has an axis for the splits."""

    out: Any
    lse: Strided | None
    max_scores: Strided | None


class Call(NamedTuple):
    """The arguments that a body needs. With a schedule, a tile whose keys are not split goes to `whole`."""

    q: Strided
    q_rope: Strided | None
    sources: tuple[Source, Source]
    q_scale: tl.tensor | None
    cache_scale: tl.tensor | None
    sinks: Strided | None
    results: Results
    whole: Results
    scale: float
    empty_lse: float
