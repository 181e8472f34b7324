"""Queries, keys and values on their way to the tensor cores, from any format."""

import triton
import triton.language as tl

from ...interop.contracts import cache as formats
from ...interop.plans.attention import LEAST_SCALE
from ..matmul.decoding import small_floats
from ..runtime import Strided
from ..tiles import at, padded_range
from .problem import Call
from .work import Share, unpack

_LEAST_SCALE = tl.constexpr(LEAST_SCALE)
_GROUP = tl.constexpr(formats.NVFP4_GROUP)
_SWIZZLE_ROWS = tl.constexpr(formats.SWIZZLE_ROWS)


@triton.jit
def from_fp8(codes: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Floats in another dtype. Where Triton lacks e4m3, its bytes come as int8."""
    if codes.dtype == tl.int8:
        codes = small_floats(codes.to(tl.int32) & 255, 8)
    elif codes.dtype == tl.float8e5:  # Triton's own conversion does not assemble for Ampere.
        codes = (codes.to(tl.uint8, bitcast=True).to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    return codes.to(DTYPE)


@triton.jit
def _in_float16(query: tl.tensor) -> tl.tuple:
    """bfloat16 rows, each divided by the power of two that brings it into float16's range, and those powers."""
    query = query.to(tl.float32)
    exponent = tl.clamp(tl.max(tl.abs(query), 1), 2.0**-60, 2.0**126).to(tl.int32, bitcast=True) & 0x7F800000
    inverse = (0x7F000000 - exponent).to(tl.float32, bitcast=True)
    return (query * inverse[:, None]).to(tl.float16), exponent.to(tl.float32, bitcast=True)


@triton.jit
def load_queries(call: Call, share: Share, row: tl.tensor, column: tl.tensor, PROBLEM: tl.constexpr) -> tl.tensor:
    """A tile of packed rows."""
    token, head, owned = unpack(share, row[:, None], PROBLEM.group)
    return tl.load(at(call.q, (token, head, column[None, :])), owned & (column < PROBLEM.head_size)[None, :], 0.0)


@triton.jit
def scaled_queries(
    call: Call, share: Share, query: tl.tensor, NEGATED: tl.constexpr, OPERANDS: tl.constexpr
) -> tl.tuple:
    """The queries as an operand, and the positive factor from each row's products to its scores."""
    tables, scales = call.tables, tl.full([query.shape[0]], call.scale, tl.float32)
    if tables.q_scale is not None:
        scales *= tl.load(at(tables.q_scale, (share.sequence, share.kv_head)), share.real, 1.0)
    if tables.k_scale is not None:
        scales *= tl.load(at(tables.k_scale, (share.sequence, share.kv_head)), share.real, 1.0)
    NARROWED: tl.constexpr = query.dtype == tl.bfloat16 and tl.float16 == OPERANDS
    if NARROWED:
        query, powers = _in_float16(query)
        scales *= powers
    if NARROWED or tables.q_scale is not None or tables.k_scale is not None:
        scales = tl.maximum(scales, _LEAST_SCALE)
    query = from_fp8(query, OPERANDS)
    return -query if NEGATED else query, scales


@triton.jit
def pointers_to(cache: Strided, place: tl.tuple, column: tl.tensor) -> tl.tensor:
    """The page is added last, since the rest is the same for every block."""
    page, row, head = place
    return at(cache, (0, row, head, column)) + page.to(tl.int64) * cache.strides[0]


@triton.jit
def load_rows(
    cache: Strided,
    scale_cache: Strided | None,
    place: tl.tuple,
    used: tl.tensor,
    SIZE: tl.constexpr,
    INTEGERS: tl.constexpr,
    SWIZZLED: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """The values of a cache's rows at `(page, row, head)`, less their head's scale.

    Rows that are not `used` may hold NaN, which a weight of 0 would not remove. They are never loaded.
    """
    IS_NVFP4: tl.constexpr = cache.base.dtype.element_ty == tl.uint8
    WIDTH: tl.constexpr = SIZE // 2 if IS_NVFP4 else SIZE
    column = padded_range(WIDTH)[None, :]
    tile = tl.load(pointers_to(cache, place, column), (column < WIDTH) & used[:, None], 0.0)
    if scale_cache is None:
        tile = from_fp8(tile, DTYPE)
    elif IS_NVFP4:
        page, row, head = place
        GROUPS: tl.constexpr = SIZE // _GROUP
        group = padded_range(GROUPS)[None, :]
        inside = (group < GROUPS) & used[:, None]
        if SWIZZLED:
            flat = _SWIZZLE_ROWS * group + row % _SWIZZLE_ROWS
            row, group = row - row % _SWIZZLE_ROWS + flat // GROUPS, flat % GROUPS
        scales = from_fp8(tl.load(at(scale_cache, (page, row, head, group)), inside, 0.0), tl.float32)
        numbers = small_floats(tl.interleave(tile & 15, tile >> 4).to(tl.int32), 4)
        tile = (numbers.reshape(scales.shape[0], scales.shape[1], _GROUP) * scales[:, :, None]).reshape(numbers.shape)
    else:
        scales = tl.load(at(scale_cache, place), used[:, None], 0.0)
        tile = (tile.to(tl.float32) if INTEGERS else from_fp8(tile, tl.float32)) * scales
    return tile.to(DTYPE)
