"""The columns that a row of logits uses, and how threads read them: a tile is a few adjacent ones for each."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...interop.plans import selection as selection_plan
from ..runtime import Strided
from ..threads import load_four
from ..tiles import at

_WORST, _ABSENT = tl.constexpr(selection_plan.WORST), tl.constexpr(selection_plan.ABSENT)
_RUN = tl.constexpr(selection_plan.RUN)


class Window(NamedTuple):
    """Columns `[start, end)` of a row. Its tiles begin at `origin`, which is aligned."""

    row: Any
    columns: Any
    start: Any
    end: Any
    origin: Any
    tiles: Any


@triton.jit
def window_of(starts: Strided | None, ends: Strided, row: tl.tensor, columns: int, QUERIES: tl.constexpr) -> tl.tuple:
    """A row's first column and the one past its last, both from 0 to `columns`."""
    end = tl.maximum(tl.load(at(ends, (row // QUERIES,))), 0) - (QUERIES - 1 - row % QUERIES)
    start = tl.full((), 0, tl.int32) if starts is None else _cut(tl.load(at(starts, (row,))), columns)
    return start, _cut(end, columns)


@triton.jit
def window_in(
    logits: Strided, starts: Strided | None, ends: Strided, row: tl.tensor, columns: int, PLAN: tl.constexpr
) -> Window:
    """That of a row."""
    start, end = window_of(starts, ends, row, columns, PLAN.queries)
    origin = start & -_RUN
    return Window(
        Strided(at(logits, (row,)), (logits.strides[1],)), columns, start, end, origin, tl.cdiv(end - origin, PLAN.tile)
    )


@triton.jit
def _cut(column: tl.tensor, columns: int) -> tl.tensor:
    return tl.minimum(tl.maximum(column, 0), columns).to(tl.int32)


@triton.jit
def key_of(bits: tl.tensor) -> tl.tensor:
    """From a float32's bits, an int32 that rises as it falls. Both zeros have one key, and NaN has that of -inf."""
    magnitude = bits & 0x7FFFFFFF
    return tl.minimum(tl.where(bits.to(tl.uint32) > _WORST, magnitude, -magnitude), _WORST)


@triton.jit
def keys_in(tile: tl.tuple, window: Window, step: int, PLAN: tl.constexpr) -> tl.tuple:
    """The keys of a tile of logits."""
    return within([key_of(bits) for bits in tile], window, step, _ABSENT, PLAN)


@triton.jit
def within(tile: tl.tuple, window: Window, step: int, OUTSIDE: tl.constexpr, PLAN: tl.constexpr) -> tl.tuple:
    """Replace what is outside the window, which only its first and last tiles can have."""
    first = window.origin + step * PLAN.tile
    kept: tl.tuple = ()
    for i in tl.static_range(len(tile)):
        kept += (tile[i],)
    if (first < window.start) | (first + PLAN.tile > window.end):
        position = first_column(window, step, PLAN) - window.start
        masked: tl.tuple = ()
        for i in tl.static_range(len(tile)):
            masked += (
                tl.where((position + i).to(tl.uint32) < (window.end - window.start).to(tl.uint32), tile[i], OUTSIDE),
            )
        kept = masked
    return kept


@triton.jit
def first_column(window: Window, step: int, PLAN: tl.constexpr) -> tl.tensor:
    """Where each thread's part of a tile begins."""
    return window.origin + step * PLAN.tile + tl.arange(0, PLAN.threads) * PLAN.own


@triton.jit
def load_tile(window: Window, step: int, WHOLE_RUNS: tl.constexpr, PLAN: tl.constexpr) -> tl.tuple:
    """As `load_run`, for a whole tile."""
    tile: tl.tuple = ()
    for first in tl.static_range(0, tl.constexpr(PLAN.own), _RUN):
        tile += load_run(window, first_column(window, step, PLAN) + first, WHOLE_RUNS)
    return tile


@triton.jit
def load_run(window: Window, column: tl.tensor, WHOLE_RUNS: tl.constexpr) -> tl.tuple:
    """The bits of adjacent logits, as float32. Those past the row's end hold anything."""
    run: tl.tuple = ()
    if WHOLE_RUNS:
        run = load_four(at(window.row, (tl.minimum(column, window.columns - _RUN),)))
    else:
        for i in tl.static_range(_RUN):
            logit = tl.load(at(window.row, (tl.minimum(column + i, window.columns - 1),)))
            run += (logit.to(tl.float32).to(tl.int32, bitcast=True),)
    return run
