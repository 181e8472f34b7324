"""What the attention kernel is told: when it is compiled, and when it runs."""

import dataclasses
from typing import NamedTuple

from ...interop.contracts.attention import Tables
from ..runtime import Strided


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
    integer_codes: bool
    negated: bool
    zero_padding: bool
    has_fp8: bool


class Call(NamedTuple):
    """The arguments that a body needs. `out` and `lse` have an axis for the splits."""

    q: Strided
    k_cache: Strided
    v_cache: Strided
    block_table: Strided | None
    tables: Tables
    out: Strided
    lse: Strided | None
    pages: int
    scale: float
    ranges: int | None
