"""Queries and cache rows on their way to the tensor cores, a piece at a time.

Every tile derives from an argument, and so has the caller's layout, as Gluon needs. A cache's tiles are
`[keys, runs, 16]`, so that a scale is loaded once for a run.
"""

import triton
import triton.language as tl

from ...interop.formats import FP8
from ...interop.plans import latent as latent_plan
from ...interop.plans.attention import LEAST_SCALE
from ..attention.operands import from_fp8
from ..attention.scores import filled
from ..attention.work import Share, unpack
from ..matmul.decoding import DTYPES, small_floats
from ..tiles import at
from .problem import Call, Source

RUN, E2M1 = tl.constexpr(latent_plan.RUN), tl.constexpr(latent_plan.E2M1)
_FP8, _LEAST_SCALE = tl.constexpr(FP8), tl.constexpr(LEAST_SCALE)
_SCALED_E4M3 = tl.constexpr(
    f"""{{ .reg .b32 low, high; {latent_plan.widen_e4m3("low", "high", "$2")}
    mul.rn.bf16x2 low, low, $3; mul.rn.bf16x2 $1, high, $3; mov.b32 $0, low; }}"""
)


@triton.jit
def load_queries(
    call: Call, share: Share, row: tl.tensor, column: tl.tensor, FIRST: tl.constexpr, WIDTH: tl.constexpr,
    PROBLEM: tl.constexpr, OPERANDS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`WIDTH` columns of packed rows, from `FIRST`."""
    token, head, owned = unpack(share, row[:, None], PROBLEM.group)
    if PROBLEM.value_size > FIRST:
        pointers = at(call.q, (token, head, FIRST + column[None, :]))
    else:
        pointers = at(call.q_rope, (token, head, FIRST - PROBLEM.value_size + column[None, :]))
    return from_fp8(tl.load(pointers, owned & (column < WIDTH)[None, :], 0.0), OPERANDS)


@triton.jit
def score_factors(call: Call, row: tl.tensor) -> tl.tensor:
    """The positive factor from each row's products to its scores, in base 2."""
    factor = call.scale
    if call.q_scale is not None:
        factor *= tl.load(call.q_scale)
    if call.cache_scale is not None:
        factor *= tl.load(call.cache_scale)
    return filled(row, tl.maximum(factor, _LEAST_SCALE))


@triton.jit
def fetch(
    source: Source, place: tl.tuple, run: tl.tensor, lane: tl.tensor, INDEX: tl.constexpr, PROBLEM: tl.constexpr
) -> tl.tuple:
    """A piece as it is stored, and its scales. `lane` counts the elements of a run, of which fp4 has half as many.

    Rows that are not used may hold NaN, which a weight of 0 would not remove. They are never loaded.
    """
    PIECE: tl.constexpr = PROBLEM.pieces[INDEX]
    page, row, used = place
    used &= run < PIECE.width // RUN
    element, scales = run * lane.shape[2] + lane, 1.0
    if PROBLEM.record is None:
        stored = tl.load(at(source.cache, (page, row, PIECE.start + element)), used, 0.0)
    else:
        stored = _load_field(
            source, page, row, PIECE.start, PIECE.stride, element, used, _held_as(PIECE.stored), PROBLEM
        )
    if PIECE.scaled:
        RECORD: tl.constexpr = PROBLEM.record
        if PIECE.first % RECORD.group + PIECE.width <= RECORD.group:
            group = run * 0 + PIECE.first // RECORD.group  # Pieces with one scale then share one load.
        else:
            group = (PIECE.first + run * RUN) // RECORD.group
        if PIECE.stored == E2M1:
            group = (group & 3) * 8 + (group >> 2)
        start = RECORD.scales.after * source.page_size + RECORD.scales.start
        scales = _load_field(
            source, page, row, start, RECORD.scales.stride, group, used, _held_as(RECORD.scales.dtype), PROBLEM
        )
    return stored, scales


@triton.jit
def decoded(
    stored: tl.tensor, scales: tl.tensor, INDEX: tl.constexpr, PROBLEM: tl.constexpr, OPERANDS: tl.constexpr
) -> tl.tensor:
    """The values of what `fetch` gave, as `[keys, columns]`."""
    PIECE: tl.constexpr = PROBLEM.pieces[INDEX]
    if PIECE.scaled:
        if PROBLEM.record.scales.dtype == "uint8":
            scales = (scales.to(tl.int32) << 23).to(tl.float32, bitcast=True)
        elif PROBLEM.record.scales.dtype == _FP8:
            scales = _from_e4m3(scales, PROBLEM.has_fp8)
    if PIECE.stored == E2M1:
        low, high = small_floats(stored.to(tl.int32) & 15, 4), small_floats(stored.to(tl.int32) >> 4, 4)
        values = tl.join((low * scales).to(OPERANDS), (high * scales).to(OPERANDS))
    elif PIECE.stored != _FP8:
        values = stored
    elif not PROBLEM.specialized:
        values = _from_e4m3(stored, PROBLEM.has_fp8) * scales
    elif PIECE.scaled and not PROBLEM.record.rounds_up:
        values = _times_power_of_2(stored, 1.0).to(tl.float32) * scales
    else:
        values = _times_power_of_2(stored, scales)
    return values.to(OPERANDS).reshape(stored.shape[0], stored.shape[1] * RUN)


@triton.jit
def _from_e4m3(codes: tl.tensor, HAS_FP8: tl.constexpr) -> tl.tensor:
    return from_fp8(codes.to(tl.float8e4nv if HAS_FP8 else tl.int8, bitcast=True), tl.float32)


@triton.jit
def _times_power_of_2(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    operands = [codes.to(tl.uint8, bitcast=True), tl.cast(scales, tl.bfloat16)]
    return tl.inline_asm_elementwise(_SCALED_E4M3, "=r,=r,r,r,r", operands, tl.bfloat16, is_pure=True, pack=4)


@triton.constexpr_function
def _held_as(stored: str) -> tl.dtype:
    return tl.uint8 if stored in (FP8, latent_plan.E2M1, "uint8") else DTYPES[stored]


@triton.jit
def _load_field(
    source: Source, page: tl.tensor, row: tl.tensor, start: int, STRIDE: tl.constexpr, element: tl.tensor,
    used: tl.tensor, DTYPE: tl.constexpr, PROBLEM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Elements of a record's field. A view that is not aligned is read byte by byte."""
    SIZE: tl.constexpr = DTYPE.primitive_bitwidth // 8
    RECORD: tl.constexpr = PROBLEM.record
    if PROBLEM.aligned:
        first = row * (STRIDE if RECORD.scales.after else source.cache.strides[1]) + start
        values = tl.load((at(source.cache, (page,)) + first).to(tl.pointer_type(DTYPE)) + element, used, 0)
    else:
        bits: tl.tensor = 0
        for byte in tl.static_range(SIZE):
            flat = row * STRIDE + start + element * SIZE + byte
            pointers = at(source.cache, (page, flat // PROBLEM.row_size, flat % PROBLEM.row_size))
            bits |= tl.load(pointers, used, 0).to(tl.int32) << 8 * byte
        values = bits.to(tl.int32 if SIZE == 4 else tl.int16 if SIZE == 2 else tl.int8).to(DTYPE, bitcast=True)
    return values
