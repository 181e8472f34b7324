"""The columns that a row of logits uses."""

import triton
import triton.language as tl

from ..runtime import Strided
from ..tiles import at


@triton.jit
def window_of(starts: Strided | None, ends: Strided, row: tl.tensor, columns: int, QUERIES: tl.constexpr) -> tl.tuple:
    """A row's first column and the one past its last, both from 0 to `columns`."""
    end = tl.maximum(tl.load(at(ends, (row // QUERIES,))), 0) - (QUERIES - 1 - row % QUERIES)
    start = tl.full((), 0, tl.int32) if starts is None else _cut(tl.load(at(starts, (row,))), columns)
    return start, _cut(end, columns)


@triton.jit
def _cut(column: tl.tensor, columns: int) -> tl.tensor:
    return tl.minimum(tl.maximum(column, 0), columns).to(tl.int32)
