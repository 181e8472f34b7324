"""What comes before the epilogue: a load, a norm or an activation."""

import triton
import triton.language as tl

from ..activation import activated
from ..runtime import Strided
from ..threads import call_row_into_l2
from ..tiles import at, await_inputs, widened
from .codes import rounded
from .epilogue import MAXIMA, Operands, Tile, load_given, quantize_tile, tile_at


@triton.jit(do_not_specialize=["rows"])
def quantize_kernel(x: Strided, operands: Operands, rows: int, PLAN: tl.constexpr, PDL: tl.constexpr) -> None:
    tile = _own_tile(rows, PLAN)
    await_inputs(PDL)
    quantize_tile(_load(x, tile, 0, PLAN), load_given(operands, tile, PLAN), operands, tile, PLAN)


@triton.jit(do_not_specialize=["rows"])
def maxima_kernel(
    x: Strided,
    maxima: Strided,
    rows: int,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    across = tl.cdiv(WIDTH, TILE_WIDTH)
    largest = tl.zeros((TILE_ROWS, TILE_WIDTH), tl.float32)
    await_inputs(PDL)
    for tile in range(tl.program_id(0), tl.cdiv(rows, TILE_ROWS) * across, MAXIMA):
        row = tile // across * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
        column = tile % across * TILE_WIDTH + tl.arange(0, TILE_WIDTH)[None, :]
        values = tl.load(at(x, (row, column)), (row < rows) & (column < WIDTH), 0.0).to(tl.float32)
        largest = tl.maximum(largest, tl.abs(values))
    tl.store(maxima.base + tl.program_id(0), tl.max(largest))


@triton.jit(do_not_specialize=["rows"])
def norm_and_quantize_kernel(
    x: Strided,
    residual: Strided | None,
    weight: Strided | None,
    operands: Operands,
    rows: int,
    eps: float,
    ZERO_CENTERED: tl.constexpr,
    ROUND_TWICE: tl.constexpr,
    LATER: tl.constexpr,
    PLAN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = x.base.dtype.element_ty
    tile = _own_tile(rows, PLAN)
    await_inputs(PDL)

    values, given, gain = _load(x, tile, 0, PLAN), load_given(operands, tile, PLAN), 1.0
    if LATER > 0 and tl.program_id(0) + LATER < rows:
        call_row_into_l2(at(x, (0, tl.program_id(0) + LATER)), PLAN.width)
    if weight is not None:
        gain = _load(weight, tile, 0, PLAN)
        if ZERO_CENTERED:
            gain += 1
    if residual is not None:
        values += _load(residual, tile, 0, PLAN)
        tl.store(at(residual, (0, tile.row, tile.column)), values, tile.inside)
        if not ROUND_TWICE:
            values = rounded(values, DTYPE, PLAN.has_fp8)
    mean_square = tl.sum(tl.sum(values * values, 2, keep_dims=True), 1, keep_dims=True) * (1 / PLAN.width)
    # With an `eps` of 0, the rows past the end would be NaN.
    values *= tl.where(tile.wanted, tl.rsqrt(mean_square + eps), 0.0)
    if ROUND_TWICE:
        values = rounded(values, DTYPE, PLAN.has_fp8)
    quantize_tile(rounded(values * gain, DTYPE, PLAN.has_fp8), given, operands, tile, PLAN)


@triton.jit(do_not_specialize=["rows"])
def activate_and_quantize_kernel(
    x: Strided,
    counts: Strided | None,
    operands: Operands,
    rows: int,
    ROWS_PER_COUNT: tl.constexpr,
    ROUNDED: tl.constexpr,
    FORMULA: tl.constexpr,
    PLAN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    if counts is None:
        _activate_tile(x, operands, _own_tile(rows, PLAN), ROUNDED, FORMULA, PLAN)
    else:
        tiles_across = tl.cdiv(PLAN.groups, PLAN.tile[1])
        expert, across = tl.program_id(0) // tiles_across, tl.program_id(0) % tiles_across
        count = tl.minimum(tl.maximum(tl.load(at(counts, (expert,))), 0), rows).to(tl.int64)
        count = tl.minimum(count * ROWS_PER_COUNT, rows).to(tl.int32)
        for down in range(tl.program_id(1), tl.cdiv(count, PLAN.tile[0]), tl.num_programs(1)):
            _activate_tile(x, operands, tile_at(expert, down, across, count, PLAN), ROUNDED, FORMULA, PLAN)
        if PLAN.unused_scale is not None:
            for down in range(
                count // PLAN.tile[0] + tl.program_id(1), tl.cdiv(rows, PLAN.tile[0]), tl.num_programs(1)
            ):
                tile = tile_at(expert, down, across, rows, PLAN)
                unused = tile.wanted & (tile.row >= count) & (tile.group < PLAN.groups)
                tl.store(at(operands.scales, (expert, tile.row, tile.group)), PLAN.unused_scale, unused)


@triton.jit
def _activate_tile(
    x: Strided, operands: Operands, tile: Tile, ROUNDED: tl.constexpr, FORMULA: tl.constexpr, PLAN: tl.constexpr
) -> None:
    if FORMULA.gate == "interleaved":
        place = tl.arange(0, 2 * PLAN.tile[2])[None, None, :]
        both = tile.group * (2 * PLAN.group) + place
        inside = tile.wanted & (place < 2 * PLAN.group) & (both < 2 * PLAN.width)
        pairs = tl.load(at(x, (tile.expert, tile.row, both)), inside, 0.0).to(tl.float32)
        gate, up = pairs.reshape(PLAN.tile[0], PLAN.tile[1], PLAN.tile[2], 2).split()
    else:
        GATE_START: tl.constexpr = 0 if FORMULA.gate == "first" else PLAN.width
        gate, up = _load(x, tile, GATE_START, PLAN), _load(x, tile, PLAN.width - GATE_START, PLAN)
    given = load_given(operands, tile, PLAN)
    values = activated(gate, up, FORMULA)
    if ROUNDED:
        values = rounded(values, x.base.dtype.element_ty, PLAN.has_fp8)
    quantize_tile(values, given, operands, tile, PLAN)


@triton.jit
def _own_tile(rows: tl.tensor, PLAN: tl.constexpr) -> Tile:
    across = tl.cdiv(PLAN.groups, PLAN.tile[1])
    return tile_at(0, tl.program_id(0) // across, tl.program_id(0) % across, rows, PLAN)


@triton.jit
def _load(array: Strided, tile: Tile, START: tl.constexpr, PLAN: tl.constexpr) -> tl.tensor:
    values = tl.load(at(array, (tile.expert, tile.row, tile.column + START)), tile.inside, 0.0)
    # A small tile's short runs are faster as Triton widens them.
    return widened(values, PLAN.has_fp8 and PLAN.run >= 8)
