"""Queries, keys and values on their way to the tensor cores, from any format."""

import triton
import triton.language as tl

from ...interop.contracts import cache as formats
from ..matmul.decoding import small_floats
from ..runtime import Strided
from ..tiles import at, padded_range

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
def in_float16(query: tl.tensor) -> tl.tuple:
    """bfloat16 rows, each divided by the power of two that brings it into float16's range, and those powers."""
    query = query.to(tl.float32)
    exponent = tl.clamp(tl.max(tl.abs(query), 1), 2.0**-60, 2.0**126).to(tl.int32, bitcast=True) & 0x7F800000
    inverse = (0x7F000000 - exponent).to(tl.float32, bitcast=True)
    return (query * inverse[:, None]).to(tl.float16), exponent.to(tl.float32, bitcast=True)


@triton.jit
def look_up(
    block_table: Strided, sequence: tl.tensor, key: tl.tensor, length: tl.tensor, PAGE_SIZE: tl.constexpr
) -> tl.tensor:
    """Each key's page, unsigned so that one minimum keeps a bad id inside the cache."""
    entry = key.to(tl.uint32) // PAGE_SIZE
    return tl.load(at(block_table, (sequence, entry)), entry < tl.cdiv(length, PAGE_SIZE), 0).to(tl.uint32)


@triton.jit
def load_rows(
    cache: Strided,
    scale_cache: Strided | None,
    index: tl.tuple,
    used: tl.tensor | None,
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
    tile = tl.load(at(cache, index + (column,)), _inside(column < WIDTH, used), 0.0)
    if scale_cache is None:
        tile = from_fp8(tile, DTYPE)
    elif IS_NVFP4:
        page, row, head = index
        GROUPS: tl.constexpr = SIZE // _GROUP
        group = padded_range(GROUPS)[None, :]
        inside = _inside(group < GROUPS, used)
        if SWIZZLED:
            place = _SWIZZLE_ROWS * group + row % _SWIZZLE_ROWS
            row, group = row - row % _SWIZZLE_ROWS + place // GROUPS, place % GROUPS
        scales = from_fp8(tl.load(at(scale_cache, (page, row, head, group)), inside, 0.0), tl.float32)
        numbers = small_floats(tl.interleave(tile & 15, tile >> 4).to(tl.int32), 4)
        tile = (numbers.reshape(scales.shape[0], scales.shape[1], _GROUP) * scales[:, :, None]).reshape(numbers.shape)
    else:
        scales = tl.load(at(scale_cache, index), _inside(tl.full([1, 1], True, tl.int1), used), 0.0)
        tile = (tile.to(tl.float32) if INTEGERS else from_fp8(tile, tl.float32)) * scales
    return tile.to(DTYPE)


@triton.jit
def _inside(columns: tl.tensor, used: tl.tensor | None) -> tl.tensor:
    return columns if used is None else columns & used[:, None]
