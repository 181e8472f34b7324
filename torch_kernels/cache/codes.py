"""A cache's codes and scales, from float32 tiles that have a row for each head. The bits are the reference's."""

import dataclasses

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...interop.contracts import cache as contracts
from ...interop.contracts.checks import FLOATS, dtype_name
from ...interop.formats import FP8
from ..quantization.codes import LARGEST, divided, minifloat, quotient, reciprocal
from ..runtime import device_of

GROUP = tl.constexpr(contracts.NVFP4_GROUP)
_FP8_NAN = tl.constexpr(contracts.FP8_NAN)
_LEAST_TOKEN_SCALE = tl.constexpr(contracts.LEAST_TOKEN_SCALE)
_NVFP4_REACH = tl.constexpr(contracts.NVFP4_REACH)
# The float32 before 0.5. Adding 0.5 itself would carry this very number up to 1.
_NEARLY_HALF = tl.constexpr(0.5 - 2**-25)
_KINDS = dict.fromkeys(FLOATS, "float") | {FP8: "e4m3", contracts.FP8_E5M2: "e5m2", "int8": "int8", "uint8": "nvfp4"}


@dataclasses.dataclass(frozen=True)
class Encoding:
    """What a write is compiled for.

    Attributes:
        kind: "float", "e4m3", "e5m2", "int8" or "nvfp4".
        top: the largest code of the 8-bit kinds.
        by_token: whether those have a scale for each token and head.
        has_fp8: whether the device converts float32 to fp8.
    """

    kind: str = "float"
    top: float = 0.0
    by_token: bool = False
    four_over_six: bool = False
    has_fp8: bool = False

    @staticmethod
    def of(cache: Tensor, has_scale_cache: bool = False, four_over_six: bool = False) -> "Encoding":
        """That of a cache on its device."""
        dtype = dtype_name(cache)
        top = contracts.LARGEST_CODE.get(dtype, 0.0)
        return Encoding(_KINDS[dtype], top, has_scale_cache, four_over_six, device_of(cache).rounds_to_fp8)


def as_operand(array: Tensor) -> Tensor:
    """An array as a kernel can hold it. Ampere lacks fp8."""
    return array.view(torch.uint8) if array.itemsize == 1 else array


@triton.jit
def encoded(pieces: tl.tuple, scale: tl.tensor | None, ENCODING: tl.constexpr) -> tuple[tl.tuple, tl.tensor]:
    """The codes and new scales of heads that come in pieces of any columns, or for NVFP4 in one."""
    scales = 0.0
    if ENCODING.kind == "nvfp4":
        packed, scales = _nvfp4(pieces[0].to(tl.float32), scale, ENCODING.four_over_six)
        pieces = (packed,)
    elif ENCODING.by_token:
        pieces, scales = _by_token(pieces, scale, ENCODING)
    elif ENCODING.kind != "float":
        pieces = [fp8(piece.to(tl.float32), scale, ENCODING) for piece in pieces]
    return pieces, scales


@triton.jit
def fp8(x: tl.tensor, scale: tl.tensor | None, ENCODING: tl.constexpr) -> tl.tensor:
    """The bytes of the nearest codes to `x / scale`."""
    E4M3: tl.constexpr = ENCODING.kind == "e4m3"
    if scale is not None:
        # `quotient` is exact below 1024, and a power of two brings e5m2's range under that.
        REACH: tl.constexpr = 1.0 if E4M3 else 64.0
        x = quotient(x * (1 / REACH), scale, divided(1.0, scale)) * REACH
    if ENCODING.has_fp8:
        codes = x.to(tl.float8e4nv if E4M3 else tl.float8e5).to(tl.uint8, bitcast=True)  # It saturates.
    else:
        codes, _ = minifloat(tl.minimum(tl.abs(x), ENCODING.top), 3 if E4M3 else 2, -6 if E4M3 else -14)
        codes = tl.where(x == x, codes | (x.to(tl.int32, bitcast=True) >> 24) & 0x80, _FP8_NAN).to(tl.uint8)
    return codes


@triton.jit
def from_fp8(codes: tl.tensor, ENCODING: tl.constexpr) -> tl.tensor:
    """The float32 values of the bytes of codes."""
    if ENCODING.kind == "e5m2":
        values = (codes.to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(tl.float32)
    elif ENCODING.has_fp8:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        # e4m3 is a float16 with a shorter exponent.
        byte = codes.to(tl.uint16)
        values = ((byte & 0x80) << 8 | (byte & 0x7F) << 7).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
        values = tl.where(byte & 0x7F == _FP8_NAN, float("nan"), values)
    return values


@triton.jit
def _by_token(pieces: tl.tuple, scale: tl.tensor | None, ENCODING: tl.constexpr) -> tuple[tl.tuple, tl.tensor]:
    pieces = [piece.to(tl.float32) for piece in pieces]
    if scale is not None:
        pieces = [divided(piece, scale) for piece in pieces]
    amax = tl.max(tl.abs(without_nan(pieces[0])), 1, keep_dims=True)
    for i in tl.static_range(1, len(pieces)):
        amax = tl.maximum(amax, tl.max(tl.abs(without_nan(pieces[i])), 1, keep_dims=True))
    scales = tl.maximum(divided(tl.minimum(amax, LARGEST), ENCODING.top), _LEAST_TOKEN_SCALE)
    factor = divided(1.0, scales)
    if ENCODING.kind == "int8":
        codes = [_int8(piece * factor) for piece in pieces]
    else:
        codes = [fp8(piece * factor, None, ENCODING) for piece in pieces]
    return codes, scales


@triton.jit
def _nvfp4(x: tl.tensor, scale: tl.tensor | None, FOUR_OVER_SIX: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    HEADS: tl.constexpr = x.shape[0]
    GROUPS: tl.constexpr = x.shape[1] // GROUP
    groups = without_nan(x).reshape(HEADS, GROUPS, GROUP)
    head_scale = (tl.full((1, 1), 1.0, tl.float32) * (1.0 if scale is None else scale))[:, :, None]
    codes, scales, error = _nvfp4_attempt(groups, head_scale, 6.0)
    if FOUR_OVER_SIX:
        other_codes, other_scales, other_error = _nvfp4_attempt(groups, head_scale, 4.0)
        better = other_error < error
        codes, scales = tl.where(better, other_codes, codes), tl.where(better, other_scales, scales)
    even, odd = tl.split(codes.reshape(HEADS, GROUPS * GROUP // 2, 2))
    return (even | odd << 4).to(tl.uint8), scales.reshape(HEADS, GROUPS).to(tl.uint8)


@triton.jit
def _nvfp4_attempt(groups: tl.tensor, scale: tl.tensor, TOP: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The codes, scales and squared errors of groups whose largest magnitudes go to `TOP`."""
    magnitudes = tl.abs(groups)
    unrounded = divided(tl.max(magnitudes, 2, keep_dims=True), TOP * scale)
    scale_codes, group_scales = minifloat(tl.minimum(unrounded, 448.0), 3, -6)
    step = group_scales * scale
    codes, values = minifloat(tl.minimum(quotient(magnitudes, step, reciprocal(step)), 6.0), 1, 0)
    codes = tl.where(group_scales > 0, codes | (groups.to(tl.int32, bitcast=True) >> 28) & 8, 0)
    # Each bound also keeps a product from being fused into the sum that follows it.
    miss = tl.minimum(magnitudes * reciprocal(scale), _NVFP4_REACH) - values * group_scales
    errors = tl.minimum(miss * miss, LARGEST)
    for _ in tl.static_range(4):
        errors = tl.sum(errors.reshape(errors.shape[0], errors.shape[1], errors.shape[2] // 2, 2), 3)
    return codes, scale_codes, errors


@triton.jit
def _int8(x: tl.tensor) -> tl.tensor:
    x = tl.clamp(without_nan(x), -128.0, 127.0)
    return (x + tl.where(x < 0, -_NEARLY_HALF, _NEARLY_HALF)).to(tl.int32).to(tl.uint8)


@triton.jit
def without_nan(x: tl.tensor) -> tl.tensor:
    """`x`, with 0 for each NaN."""
    return tl.where(x == x, x, 0.0)
