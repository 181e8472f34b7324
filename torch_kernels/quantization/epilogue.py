"""The quantizing epilogue, and the tiles that it works on: `[rows, groups, elements of a group]`."""

import dataclasses
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...interop.formats import Rule
from ..runtime import Strided
from ..tiles import at
from . import codes

# The parts into which a tensor with one scale is cut, to find its largest magnitude.
MAXIMA = tl.constexpr(256)


@dataclasses.dataclass(frozen=True)
class Plan:
    """What a kernel is compiled for.

    Attributes:
        group: the columns that share a new scale. If there are none to find, just those that a program takes.
        groups: how many a row has, with the padding of the layout.
        block: the rows and columns that share a given scale, where None is all of them.
        tile: powers of two.
        run: the most adjacent elements that a thread takes.
        has_fp8: whether the device converts float32 to fp8.
    """

    rule: Rule
    layout: str
    width: int
    group: int
    groups: int
    block: tuple[int | None, int | None]
    tile: tuple[int, int, int]
    run: int
    experts: int
    unused_scale: float | None
    has_fp8: bool


class Operands(NamedTuple):
    """The epilogue's arrays, each `Strided` or None. The first three have a leading axis for the experts of `counts`.

    `maxima` are those of the parts of a tensor that has one scale. fp8 comes as bytes, since Ampere lacks the type.
    `scale_rows` is the height of swizzled scales.
    """

    out: Any
    scales: Any
    zeros: Any
    global_scale: Any = None
    max_amax: Any = None
    max_scale: Any = None
    offsets: Any = None
    scale_offsets: Any = None
    maxima: Any = None
    scale_rows: Any = None


class Tile(NamedTuple):
    """Where a tile lies. `wanted` marks the rows that exist, and `inside` the elements."""

    expert: Any
    row: Any
    group: Any
    column: Any
    wanted: Any
    inside: Any


@triton.jit
def tile_at(expert: tl.tensor, down: tl.tensor, across: tl.tensor, rows: tl.tensor, PLAN: tl.constexpr) -> Tile:
    """One of the tiles of an expert that has this many `rows`."""
    row = down * PLAN.tile[0] + tl.arange(0, PLAN.tile[0])[:, None, None]
    group = across * PLAN.tile[1] + tl.arange(0, PLAN.tile[1])[None, :, None]
    place = _places(PLAN.tile[2], PLAN.run)
    column = group * PLAN.group + place
    return Tile(expert, row, group, column, row < rows, (row < rows) & (place < PLAN.group) & (column < PLAN.width))


@triton.jit
def load_given(operands: Operands, tile: Tile, PLAN: tl.constexpr) -> tl.tensor:
    """The given scales, or the cap on new ones. Read along with `x`, they cost no second trip to memory."""
    if PLAN.rule.scales == "given":
        given = _load_blocks(operands.scales, tile, PLAN.block[0], PLAN.block[1])
    elif operands.max_amax is not None:
        given = tl.load(operands.max_amax.base)
    elif operands.max_scale is not None:
        given = tl.load(operands.max_scale.base)
    else:
        given = tl.full((), codes.LARGEST, tl.float32)
    return given


@triton.jit
def quantize_tile(values: tl.tensor, given: tl.tensor, operands: Operands, tile: Tile, PLAN: tl.constexpr) -> None:
    """Store the codes and new scales of float32 `values`, which are 0 outside the matrix."""
    RULE: tl.constexpr = PLAN.rule
    EXPERTS: tl.constexpr = PLAN.experts
    owner, wanted = tl.full((), 0, tl.int32), tile.wanted
    if operands.offsets is not None:
        owner = _expert_of(operands.offsets, tile.row, EXPERTS)
        wanted &= tile.row >= tl.load(operands.offsets.base)
        wanted &= tile.row < tl.load(at(operands.offsets, (EXPERTS,)))

    zero = None
    if RULE.scales == "given":
        scale, factor = given, codes.reciprocal(given)
        if operands.zeros is not None:
            zero = _load_blocks(operands.zeros, tile, PLAN.block[0], PLAN.block[1])
    elif RULE.scales == "range":
        low = tl.min(tl.where(tile.inside, values, codes.LARGEST), 2, keep_dims=True)
        high = tl.max(tl.where(tile.inside, values, -codes.LARGEST), 2, keep_dims=True)
        scale, zero = codes.range_scale(low, high, RULE, operands.scales.base.dtype.element_ty)
        factor = codes.reciprocal(scale)
        tl.store(at(operands.zeros, (0, tile.row, tile.group)), zero, wanted & (tile.group < PLAN.groups))
    elif RULE.scales == "nvfp4":
        global_scale = 1.0 if operands.global_scale is None else tl.load(at(operands.global_scale, (owner,)))
        scale, factor = codes.nvfp4_scale(tl.max(tl.abs(values), 2, keep_dims=True), global_scale)
    elif RULE.scales == "mxfp4":
        scale, factor = codes.mxfp4_scale(tl.max(tl.abs(values), 2, keep_dims=True))
    else:
        if operands.maxima is not None:
            amax = tl.max(tl.load(operands.maxima.base + tl.arange(0, MAXIMA)))
        else:
            amax = tl.max(tl.abs(values), 2, keep_dims=True)
        DTYPE: tl.constexpr = tl.float32 if PLAN.layout == "packed" else operands.scales.base.dtype.element_ty
        if operands.max_scale is not None:
            scale, factor = codes.symmetric_scale(amax, given, RULE, DTYPE, PLAN.has_fp8)
        else:
            scale, factor = codes.symmetric_scale(tl.minimum(amax, given), None, RULE, DTYPE, PLAN.has_fp8)

    scaled = codes.quotient(values, scale, factor) if RULE.scaling == "quotient" else values * factor
    _store_codes(operands.out, codes.encoded(scaled, zero, RULE, PLAN.has_fp8), tile, wanted, PLAN)
    if operands.maxima is not None:
        tl.store(operands.scales.base, scale, tl.program_id(0) == 0)
    elif RULE.scales != "given":
        _store_scales(operands, scale, tile, wanted, owner, PLAN)


@triton.jit
def _places(SIZE: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    return tl.max_contiguous(tl.arange(0, SIZE), min(RUN, SIZE))[None, None, :]


@triton.jit
def _load_blocks(array: Strided, tile: Tile, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    if ROWS is None:
        blocks = tl.load(array.base)
    elif COLUMNS is None:
        blocks = tl.load(at(array, (0, tile.row // ROWS)), tile.wanted, 1)
    else:
        blocks = tl.load(at(array, (0, tile.row // ROWS, tile.column // COLUMNS)), tile.inside, 1)
    return blocks


@triton.jit
def _expert_of(offsets: Strided, row: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    """The last expert that starts at or before each row, by bisection."""
    expert = tl.zeros_like(row)
    for bit in tl.static_range(_bit_length(EXPERTS - 1) - 1, -1, -1):
        probe = tl.minimum(expert + (1 << bit), EXPERTS - 1)
        expert = tl.where(tl.load(at(offsets, (probe,))) <= row, probe, expert)
    return expert


@triton.constexpr_function
def _bit_length(count: int) -> int:
    return count.bit_length()


@triton.jit
def _store_codes(out: Strided, fields: tl.tensor, tile: Tile, wanted: tl.tensor, PLAN: tl.constexpr) -> None:
    BITS: tl.constexpr = PLAN.rule.bits
    PER_BYTE: tl.constexpr = 8 // BITS
    if PER_BYTE > 1:
        fields = fields.reshape(PLAN.tile[0], PLAN.tile[1], PLAN.tile[2] // PER_BYTE, PER_BYTE)
        fields = tl.sum((fields & ((1 << BITS) - 1)) << (tl.arange(0, PER_BYTE) * BITS), 3)
    place = _places(PLAN.tile[2] // PER_BYTE, PLAN.run // PER_BYTE)
    byte = tile.group * (PLAN.group // PER_BYTE) + place
    inside = wanted & (place < PLAN.group // PER_BYTE) & (byte < PLAN.width // PER_BYTE)
    tl.store(at(out, (tile.expert, tile.row, byte)), fields.to(tl.uint8), inside)


@triton.jit
def _store_scales(
    operands: Operands, scale: tl.tensor, tile: Tile, wanted: tl.tensor, owner: tl.tensor, PLAN: tl.constexpr
) -> None:
    row, group = tile.row, tile.group
    is_real, is_stored = group * PLAN.group < PLAN.width, group < PLAN.groups
    if PLAN.layout == "plain":
        tl.store(at(operands.scales, (tile.expert, row, group)), scale, wanted & is_stored)
    elif PLAN.layout == "packed":
        exponent = tl.where(is_real, scale.to(tl.int32, bitcast=True) >> 23, 0)
        tl.store(at(operands.scales, (tile.expert, row, group // 4, group % 4)), exponent, wanted & is_stored)
    else:
        # The scale of a block of zeros is 0, as the padding must be.
        first, stored = 0, is_stored
        if operands.scale_offsets is not None:
            row -= tl.load(at(operands.offsets, (owner,))).to(tl.int32)
            first, stored = tl.load(at(operands.scale_offsets, (owner,))), wanted & is_real
        place = group // 4 * 512 + (row & 31) * 16 + (row >> 5 & 3) * 4 + group % 4
        line = first + (row & -128) + place // PLAN.groups
        stored &= (line >= 0) & (line < operands.scale_rows)
        tl.store(at(operands.scales, (0, line, place % PLAN.groups)), scale, stored)
