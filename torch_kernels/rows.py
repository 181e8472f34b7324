"""Moving rows between the order of tokens and the order of experts. Bound by memory.

A program takes one stretch of one token's rows, and has all of its loads in flight together.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..interop.contracts import rows as contracts
from ..interop.contracts.sorting import INT32_MAX
from ..interop.contracts.tokens import Span
from ..interop.plans.rows import band_bytes
from ..interop.replay import replayed
from .cache.codes import as_operand
from .runtime import Strided, allocate, device_of, launch, strided, torch_op
from .sorting.counting import local_experts
from .tiles import at, await_inputs

__all__ = ["combine_rows", "gather_rows", "scatter_rows"]

# A program's stretch of a row gives each thread one access of 16 bytes.
WARPS = 4
STRETCH_BYTES = 16 * 32 * WARPS
GATHERED_ROWS = 4


@replayed
def scatter_rows(x: Tensor, positions: Tensor, out: Tensor, *, offsets: Tensor | None = None) -> Tensor:
    """Copy each row of `x` `[tokens, width]` over the rows of `out` at its int `positions` `[tokens, top_k]`."""
    contracts.scatter_rows(x, positions, out, offsets=offsets)
    _scatter_rows(x, positions, out, offsets)
    return out


@replayed
def gather_rows(x: Tensor, indices: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Copy the rows of `x` `[rows, width]` at int `indices`, or zeros where there are none. Overwrites only `out`."""
    [result] = contracts.gather_rows(x, indices, out=out)
    out = allocate(result, out, x)
    _gather_rows(x, indices, out)
    return out


@replayed
def combine_rows(
    y: Tensor,
    positions: Tensor | None = None,
    weights: Tensor | None = None,
    *,
    offsets: Tensor | None = None,
    ids: Tensor | None = None,
    expert_map: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Sum float `y`'s rows at `positions` `[tokens, top_k]`, times `weights`, in float32. Overwrites only `out`."""
    [result] = contracts.combine_rows(y, positions, weights, offsets=offsets, ids=ids, expert_map=expert_map, out=out)
    out = allocate(result, out, y)
    _combine_rows(y, positions, weights, offsets, ids, expert_map, out)
    return out


def sum_routes(y: Tensor, ids: Tensor, expert_map: Tensor | None, out: Tensor, *, experts: int) -> Tensor:
    """Sum `y` `[tokens, top_k, width]` into `out`, over the routes that `block_routes` keeps. For use inside an op."""
    _combine(y, None, None, None, ids, expert_map, out, experts)
    return out


def _stretches(rows: Tensor) -> tuple[int, dict[str, int]]:
    """How many programs share a row, and the kernel's arguments that say so."""
    width = rows.shape[-1]
    columns = triton.next_power_of_2(max(width, 1))
    if device_of(rows).capability:
        columns = min(columns, STRETCH_BYTES // rows.itemsize)
    return triton.cdiv(width, columns), {"WIDTH": width, "COLUMNS": columns}


@triton.jit
def stretch(WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """This program's row and columns. Neighbouring programs take neighbouring memory."""
    stretches: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    return tl.program_id(0) // stretches, tl.program_id(0) % stretches * COLUMNS + tl.arange(0, COLUMNS)


@triton.jit
def _rows_in_use(rows: int, offsets: Strided | None, OFFSETS: tl.constexpr) -> tl.tensor:
    if offsets is not None:
        rows = tl.minimum(rows, tl.load(at(offsets, (OFFSETS - 1,))))
    return rows


@torch_op("out")
def _scatter_rows(x: Tensor, positions: Tensor, out: Tensor, offsets: Tensor | None) -> None:
    stretches, sizes = _stretches(x)
    launch(
        _scatter_rows_kernel,
        (len(x) * stretches,),
        warps=WARPS,
        x=strided(as_operand(x)),
        positions=strided(positions),
        out=strided(as_operand(out)),
        offsets=strided(offsets),
        rows=len(out),
        OFFSETS=0 if offsets is None else len(offsets),
        TOP_K=positions.shape[1],
        **sizes,
    )


@triton.jit(do_not_specialize=["rows"])
def _scatter_rows_kernel(
    x: Strided,
    positions: Strided,
    out: Strided,
    offsets: Strided | None,
    rows: int,
    OFFSETS: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token, column = stretch(WIDTH, COLUMNS)
    await_inputs(PDL)

    row = tl.load(at(x, (token, column)), column < WIDTH)
    end = _rows_in_use(rows, offsets, OFFSETS)
    # All are read before the first store, which no load may pass.
    places: tl.tuple = ()
    for choice in tl.static_range(TOP_K):
        places += (tl.load(at(positions, (token, choice))),)
    for choice in tl.static_range(TOP_K):
        place = places[choice]
        tl.store(at(out, (place, column)), row, (column < WIDTH) & (place >= 0) & (place < end))


@torch_op("out")
def _gather_rows(x: Tensor, indices: Tensor, out: Tensor) -> None:
    gather_spans(x, indices, out)


def gather_spans(x: Tensor, indices: Tensor, out: Tensor, spans: tuple[Span, ...] = ()) -> None:
    """`gather_rows`, or with `spans`, of the rows that they give the `indices`. For use inside an op."""
    (stretches, sizes), together = _stretches(x), GATHERED_ROWS
    grid: tuple[int, ...] = (triton.cdiv(len(out), together) * stretches,)
    if band := band_bytes(len(x), x.shape[1] * x.itemsize, len(out)):
        sizes["COLUMNS"], together = band // x.itemsize, GATHERED_ROWS * STRETCH_BYTES // band
        grid = (triton.cdiv(len(out), together), triton.cdiv(x.shape[1], sizes["COLUMNS"]))
    launch(
        _gather_rows_kernel,
        grid,
        warps=WARPS,
        x=strided(as_operand(x)),
        indices=strided(indices),
        out=strided(as_operand(out)),
        rows=len(x),
        count=len(out),
        SPANS=tuple(map(tuple, spans)),
        GATHERED=together,
        IN_BANDS=band is not None,
        **sizes,
    )


@triton.jit(do_not_specialize=["rows", "count"])
def _gather_rows_kernel(
    x: Strided,
    indices: Strided,
    out: Strided,
    rows: int,
    count: int,
    SPANS: tl.constexpr,
    GATHERED: tl.constexpr,
    IN_BANDS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if IN_BANDS:
        group, columns = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    else:
        group, columns = stretch(WIDTH, COLUMNS)
    row, column = group * GATHERED + tl.arange(0, GATHERED)[:, None], columns[None, :]
    await_inputs(PDL)

    source = tl.load(at(indices, (row,)), row < count, -1)
    if len(SPANS) > 0:
        given, source = source, tl.full(source.shape, -1, source.dtype)
        for i in tl.static_range(len(SPANS)):
            start, end, first_row = SPANS[i]
            source = tl.where((given >= start) & (given < end), given + (first_row - start), source)
    values = tl.load(at(x, (source, column)), (column < WIDTH) & (source >= 0) & (source < rows), 0)
    tl.store(at(out, (row, column)), values, (column < WIDTH) & (row < count))


@torch_op("out")
def _combine_rows(
    y: Tensor,
    positions: Tensor | None,
    weights: Tensor | None,
    offsets: Tensor | None,
    ids: Tensor | None,
    expert_map: Tensor | None,
    out: Tensor,
) -> None:
    _combine(y, positions, weights, offsets, ids, expert_map, out, INT32_MAX)


def _combine(
    y: Tensor,
    positions: Tensor | None,
    weights: Tensor | None,
    offsets: Tensor | None,
    ids: Tensor | None,
    expert_map: Tensor | None,
    out: Tensor,
    experts: int,
) -> None:
    stretches, sizes = _stretches(y)
    launch(
        _combine_rows_kernel,
        (len(out) * stretches,),
        warps=WARPS,
        y=strided(y),
        positions=strided(positions),
        weights=strided(weights),
        offsets=strided(offsets),
        ids=strided(ids),
        expert_map=strided(expert_map),
        out=strided(out),
        rows=len(y),
        OFFSETS=0 if offsets is None else len(offsets),
        MAPPED=0 if expert_map is None else len(expert_map),
        EXPERTS=experts,
        TOP_K=(y if positions is None else positions).shape[1],
        **sizes,
    )


@triton.jit(do_not_specialize=["rows"])
def _combine_rows_kernel(
    y: Strided,
    positions: Strided | None,
    weights: Strided | None,
    offsets: Strided | None,
    ids: Strided | None,
    expert_map: Strided | None,
    out: Strided,
    rows: int,
    OFFSETS: tl.constexpr,
    MAPPED: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token, column = stretch(WIDTH, COLUMNS)
    await_inputs(PDL)

    end = _rows_in_use(rows, offsets, OFFSETS)
    routes: tl.tuple = ()
    for choice in tl.static_range(TOP_K):
        route: tl.tuple = (token, choice)
        row, kept, weight = route, True, 1.0
        if positions is not None:
            place = tl.load(at(positions, route))
            row, kept = (place,), (place >= 0) & (place < end)
        if ids is not None:
            kept &= local_experts(tl.load(at(ids, route)), expert_map, MAPPED, EXPERTS) >= 0
        if weights is not None:
            weight = tl.where(kept, tl.load(at(weights, route)), 0)
        routes += ((at(y, row + (column,)), kept, weight),)
    terms: tl.tuple = ()
    for choice in tl.static_range(TOP_K):
        terms += (tl.load(routes[choice][0], (column < WIDTH) & routes[choice][1], 0),)
    # Always true. In one basic block, the assembler would wait for the first rows before it asked for the last.
    if rows >= 0:
        total = tl.zeros((COLUMNS,), tl.float32)
        for choice in tl.static_range(TOP_K):
            total += terms[choice].to(tl.float32) * routes[choice][2]
        tl.store(at(out, (token, column)), total, column < WIDTH)
