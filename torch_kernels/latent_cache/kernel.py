"""The one kernel behind the latent cache's writes. Bound by memory, or for a few tokens by latency.

Its first programs each write some tokens' rows. Every later one takes some heads of one token: queries, keys, values or
padding. A row and a head are alike two tiles, the plain columns and the rope columns, of which either may be absent.
"""

import dataclasses
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..cache.codes import Encoding, fp8
from ..quantization.codes import divided
from ..runtime import Strided
from ..tiles import at, await_inputs, columns
from .records import Packing, store_codes, store_tail

# Triton cannot pass on a tuple that holds None, so an absent operand is `()`.
type Operand = Any


@dataclasses.dataclass(frozen=True)
class Tiling:
    """The columns of each tile, and the `rows` that a program takes: tokens, or some of `heads`. `eps` norms."""

    plain: int
    rope: int
    rows: int
    heads: int = 0
    rotates: bool = False
    interleaved: bool = False
    eps: float | None = None

    @property
    def programs(self) -> int:
        """How many share a token's heads."""
        return triton.cdiv(self.heads, self.rows)


@dataclasses.dataclass(frozen=True)
class Storing:
    """How rows are stored: as a record if there is a `packing`, else in `encoding`."""

    tiling: Tiling
    page_size: int
    encoding: Encoding
    packing: Packing | None
    scaling: str
    updates_rope: bool


@dataclasses.dataclass(frozen=True)
class Plan:
    """What a launch is compiled for: its rows, and each of its kinds of heads."""

    storing: Storing | None
    heads: tuple[Tiling, ...]
    e4m3: Encoding

    @property
    def parts(self) -> int:
        """How many programs share a token's heads."""
        return sum(tiling.programs for tiling in self.heads)


class Heads(NamedTuple):
    """Heads on their way to `out`. With neither source they are zeros."""

    plain: Operand
    rope: Operand
    out: Operand
    factor: Operand


class Rows(NamedTuple):
    """Rows on their way to `cache`. Every array has an axis of layers in front."""

    plain: Operand
    rope: Operand
    cache: Operand
    slots: Operand
    scale: Operand


@triton.jit(do_not_specialize=["row_programs", "stored", "pages", "max_positions"])
def latent_write_kernel(
    positions: Strided | None,
    table: Strided | None,
    rows: Rows | None,
    heads: tl.tuple,
    row_programs: int,
    stored: int,
    pages: int,
    max_positions: int,
    PLAN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`stored` is the number of tokens that have a slot."""
    program = tl.program_id(0)
    await_inputs(PDL)
    if rows is not None:  # noqa: SIM102  Only this test is made at compile time.
        if program < row_programs:
            _write_rows(rows, program, positions, table, stored, pages, max_positions, PLAN)
            return
    if PLAN.parts:
        token, part = (program - row_programs) // PLAN.parts, (program - row_programs) % PLAN.parts
        for i in tl.static_range(len(heads)):
            if (part >= 0) & (part < PLAN.heads[i].programs):
                _write_heads(heads[i], token, part, positions, table, max_positions, PLAN, i)
            part -= PLAN.heads[i].programs


@triton.jit
def _write_heads(
    heads: Heads,
    token: tl.tensor,
    part: tl.tensor,
    positions: Strided | None,
    table: Strided | None,
    max_positions: int,
    PLAN: tl.constexpr,
    KIND: tl.constexpr,
) -> None:
    TILING: tl.constexpr = PLAN.heads[KIND]
    E4M3: tl.constexpr = PLAN.e4m3
    head = part * TILING.rows + tl.arange(0, TILING.rows)[:, None]
    index, inside = (token, head), head < TILING.heads
    if TILING.rotates:
        position = tl.load(at(positions, (token,)))
    factor = tl.load(heads.factor.base) if len(heads.factor) else None
    if TILING.plain:
        plain = _load(heads.plain, index, inside, TILING.plain, heads.out.base.dtype.element_ty)
    if TILING.rope:
        rope = _load(heads.rope, index, inside, TILING.rope, heads.out.base.dtype.element_ty)
    gain = None
    if TILING.eps is not None:
        square = 0.0
        if TILING.plain:
            square += _sum_of_squares(plain)
        if TILING.rope:
            square += _sum_of_squares(rope)
        gain = tl.rsqrt(square * (1 / (TILING.plain + TILING.rope)) + TILING.eps)
    if TILING.rotates:
        rope = _rotated(rope, heads.rope, index, inside, table, position, max_positions, TILING)
    if TILING.plain:
        _store(heads.out, index, inside, _finished(plain, gain, factor, heads.out, E4M3), 0, TILING.plain)
    if TILING.rope:
        _store(heads.out, index, inside, _finished(rope, gain, factor, heads.out, E4M3), TILING.plain, TILING.rope)


@triton.jit
def _write_rows(
    rows: Rows,
    program: tl.tensor,
    positions: Strided | None,
    table: Strided | None,
    stored: int,
    pages: int,
    max_positions: int,
    PLAN: tl.constexpr,
) -> None:
    STORING: tl.constexpr = PLAN.storing
    TILING: tl.constexpr = STORING.tiling
    DTYPE: tl.constexpr = rows.plain.base.dtype.element_ty
    layer, token = tl.program_id(1), program * TILING.rows + tl.arange(0, TILING.rows)[:, None]
    index, inside = (layer, token), token < stored
    # The rows are loaded whatever the slot says, so that all the loads are in flight together.
    if TILING.rotates:
        position = tl.load(at(positions, (token,)), inside, 0)
    slot = tl.load(at(rows.slots, index), inside, -1)
    scale = tl.load(at(rows.scale, (layer,))) if len(rows.scale) else None
    plain = _load(rows.plain, index, inside, TILING.plain, DTYPE)
    if TILING.rope:
        rope = _load(rows.rope, index, inside, TILING.rope, DTYPE)
    if TILING.rotates:
        rope = _rotated(rope, rows.rope, index, inside, table, position, max_positions, TILING)

    page, row = slot // STORING.page_size, slot % STORING.page_size
    place, wanted = (layer, page, row), (slot >= 0) & (page < pages)
    PACKING: tl.constexpr = STORING.packing
    if STORING.updates_rope:
        tl.debug_barrier()
        _store(rows.rope, index, wanted, rope, 0, TILING.rope)
    if PACKING is None:
        _store(rows.cache, place, wanted, _encoded(plain, scale, DTYPE, STORING), 0, TILING.plain)
        if TILING.rope:
            _store(rows.cache, place, wanted, _encoded(rope, scale, DTYPE, STORING), TILING.plain, TILING.rope)
    else:
        store_codes(rows.cache, place, wanted, plain.to(tl.float32), 0, TILING.plain, PACKING)
        if PACKING.tail is not None:
            store_tail(rows.cache, place, wanted, rope.to(DTYPE), PACKING)
        elif TILING.rope:
            store_codes(rows.cache, place, wanted, rope.to(DTYPE).to(tl.float32), TILING.plain, TILING.rope, PACKING)


@triton.jit
def _rotated(
    own: tl.tensor,
    source: Strided,
    index: tl.tuple,
    inside: tl.tensor,
    table: Strided,
    position: tl.tensor,
    max_positions: int,
    TILING: tl.constexpr,
) -> tl.tensor:
    """The float32 rotation of `own`, which came from `source[index]`, with its columns in their order."""
    PAIRS: tl.constexpr = TILING.rope // 2
    own, position = own.to(tl.float32), tl.minimum(tl.maximum(position, 0), max_positions - 1)
    if TILING.interleaved:
        pair = columns(PAIRS)
        first, second = tl.split(own.reshape(own.shape[0], pair.shape[1], 2))
        cos, sin = _angles(table, position, pair, inside & (pair < PAIRS), PAIRS)
        rotated = tl.interleave(first * cos - second * sin, second * cos + first * sin)
    else:
        # Columns cannot cheaply move between threads, so each reads its partner for itself.
        column = columns(TILING.rope)
        inside &= column < TILING.rope
        partner = tl.load(at(source, index + ((column + PAIRS) % TILING.rope,)), inside).to(tl.float32)
        cos, sin = _angles(table, position, column % PAIRS, inside, PAIRS)
        rotated = own * cos + tl.where(column < PAIRS, partner * -1.0, partner) * sin
        tl.debug_barrier()  # The result may overwrite `source`.
    return rotated


@triton.jit
def _angles(table: Strided, position: tl.tensor, pair: tl.tensor, inside: tl.tensor, PAIRS: tl.constexpr) -> tl.tuple:
    cosines, inside = tl.broadcast(at(table, (position, pair)), inside)
    sines = cosines + PAIRS * tl.cast(table.strides[1], tl.int64)
    return tl.load(cosines, inside).to(tl.float32), tl.load(sines, inside).to(tl.float32)


@triton.jit
def _encoded(x: tl.tensor, scale: tl.tensor | None, DTYPE: tl.constexpr, STORING: tl.constexpr) -> tl.tensor:
    """What a cache of floats or of plain fp8 holds for `x`."""
    ENCODING: tl.constexpr = STORING.encoding
    if ENCODING.kind != "float":
        if STORING.scaling == "quotient":
            x = fp8(x.to(DTYPE).to(tl.float32), scale, ENCODING)
        else:
            factor = 1.0 if scale is None else scale if STORING.scaling == "product" else divided(1.0, scale)
            x = fp8(x.to(tl.float32) * factor, None, ENCODING)
    return x


@triton.jit
def _finished(
    x: tl.tensor, gain: tl.tensor | None, factor: tl.tensor | None, out: Strided, E4M3: tl.constexpr
) -> tl.tensor:
    """`x` times its norm's gain and its factor, encoded if the result is fp8 and it is not."""
    if gain is not None:
        x = x.to(tl.float32) * gain
    if factor is not None:
        x = x.to(tl.float32) * factor
    if out.base.dtype.element_ty == tl.uint8 and x.dtype != tl.uint8:
        x = fp8(x.to(tl.float32), None, E4M3)
    return x


@triton.jit
def _sum_of_squares(x: tl.tensor) -> tl.tensor:
    return tl.sum(x.to(tl.float32) * x.to(tl.float32), 1, keep_dims=True)


@triton.jit
def _load(source: Strided, index: tl.tuple, inside: tl.tensor, SIZE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Without a `source`, zeros of `DTYPE`."""
    column = columns(SIZE)
    if len(source) == 0:
        tile = tl.zeros((inside.shape[0], column.shape[1]), DTYPE)
    else:
        tile = tl.load(at(source, index + (column,)), inside & (column < SIZE), 0)
    return tile


@triton.jit
def _store(
    out: Strided, index: tl.tuple, wanted: tl.tensor, tile: tl.tensor, START: tl.constexpr, SIZE: tl.constexpr
) -> None:
    column = columns(SIZE)
    tl.store(at(out, index + (START + column,)), tile, wanted & (column < SIZE))
