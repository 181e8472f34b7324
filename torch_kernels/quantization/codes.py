"""The arithmetic of the quantizers, on float32 tiles. Each step is correctly rounded, so all devices agree."""

import triton
import triton.language as tl

from ...interop import formats, thread_code
from ...interop.plans import quantization as quantization_plan

LARGEST = tl.constexpr(3.4028234663852886e38)
_LEAST_NORMAL = tl.constexpr(2.0**-126)
_LEAST_SCALE = tl.constexpr(formats.LEAST_SCALE)
_LEAST_RANGE = tl.constexpr(formats.LEAST_RANGE)
# Added to a number of at most 2**22, this leaves the nearest integer in the low bits.
_ROUNDER = tl.constexpr(1.5 * 2**23)
_REACH = tl.constexpr(2**22 - 256)
_INVERSE = tl.constexpr(thread_code.INVERSE)
_has_tame_scales = triton.constexpr_function(quantization_plan.has_tame_scales)
_STATIC_FP8 = formats.parse("fp8:tensor").rule(static=True)


@triton.constexpr_function
def _static_fp8() -> formats.Rule:
    return _STATIC_FP8


@triton.jit
def divided(x: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """`x / divisor`. Triton's own `/` may be two units off."""
    return tl.div_rn(tl.cast(x, tl.float32), tl.cast(divisor, tl.float32))


@triton.jit
def reciprocal(scale: tl.tensor) -> tl.tensor:
    """`1 / scale`, or 0 for a scale of 0."""
    vanishes = tl.abs(scale) < _LEAST_NORMAL
    # A division by 0 would take the hardware's slow path.
    return tl.where(vanishes, 0.0, divided(1.0, tl.where(vanishes, 1.0, scale)))


@triton.jit
def quotient(x: tl.tensor, scale: tl.tensor, inverse: tl.tensor) -> tl.tensor:
    """`x / scale` wherever a code can hold it: a product, corrected by its exact remainder."""
    estimate = tl.clamp(x * inverse, -1024.0, 1024.0)
    # `-x` would be `0 - x`, which loses the sign of a zero.
    return tl.fma(tl.fma(estimate, scale, x * -1.0), inverse * -1.0, estimate)


@triton.jit
def rounded(x: tl.tensor, DTYPE: tl.constexpr, ON_HOPPER: tl.constexpr) -> tl.tensor:
    """The nearest values in `DTYPE`, as float32."""
    if ON_HOPPER and tl.bfloat16 == DTYPE:
        # The upper of a pair is already a float32. Converting one alone would run at a quarter of the rate.
        x = tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $1, 0f00000000;", "=r,r", [x], tl.float32, True, 1)
    else:
        x = x.to(DTYPE).to(tl.float32)
    return x


@triton.jit
def symmetric_scale(
    amax: tl.tensor, max_scale: tl.tensor | None, RULE: tl.constexpr, DTYPE: tl.constexpr, ON_HOPPER: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A block's scale, as `DTYPE` holds it, and the factor that brings its elements to their codes."""
    amax = tl.maximum(tl.minimum(amax, LARGEST), RULE.min_amax)
    BRANCHLESS: tl.constexpr = ON_HOPPER and _has_tame_scales(RULE)
    if BRANCHLESS:
        # The steps of a division, without its slow path. What they get wrong is too small to be a scale.
        inverse = tl.full((), 1 / RULE.max_code, tl.float32)
        scale = tl.fma(tl.fma(amax * inverse, tl.cast(-RULE.max_code, tl.float32), amax), inverse, amax * inverse)
    else:
        scale = divided(amax, RULE.max_code)
    if max_scale is not None:
        scale = tl.minimum(scale, max_scale)
    scale = tl.maximum(scale, RULE.min_scale)
    if RULE.power_of_two:
        scale = ((scale.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    scale = _storable(scale, DTYPE)
    if RULE.scaling == "ratio" and max_scale is None:
        factor = tl.where(scale > 0, divided(RULE.max_code, amax), 0.0)
    elif BRANCHLESS:
        factor = tl.where(scale > 0, tl.inline_asm_elementwise(_INVERSE, "=r,r", [scale], tl.float32, True, 1), 0.0)
    else:
        factor = reciprocal(scale)
    return scale, factor


@triton.jit
def range_scale(
    low: tl.tensor, high: tl.tensor, RULE: tl.constexpr, DTYPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The scale and zero point of a block with these extremes."""
    low, high = tl.clamp(low, -LARGEST, LARGEST), tl.clamp(high, -LARGEST, LARGEST)
    widen = (high - low <= tl.maximum(tl.abs(low), tl.abs(high)) * _LEAST_RANGE) | (RULE.kind == "unsigned")
    low, high = tl.where(widen, tl.minimum(low, 0.0), low), tl.where(widen, tl.maximum(high, 0.0), high)
    scale = _storable(divided(tl.minimum(high - low, LARGEST), RULE.max_code - RULE.min_code), DTYPE)
    zero = RULE.min_code - tl.where(scale > 0, divided(low, scale), 0.0)
    if RULE.kind == "unsigned":
        zero = tl.minimum(zero, RULE.max_code)
    return scale, _nearest(zero)


@triton.jit
def nvfp4_scale(amax: tl.tensor, global_scale: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A block's fp8 scale, as a byte, and its elements' factor."""
    global_scale = tl.minimum(global_scale, 1 / _LEAST_NORMAL)
    code, scale = minifloat(tl.clamp(global_scale * (tl.minimum(amax, LARGEST) * (1 / 6)), 0.0, 448.0), 3, -6)
    return code, reciprocal(scale * reciprocal(global_scale))


@triton.jit
def mxfp4_scale(amax: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A block's exponent byte, and its elements' factor."""
    exponent = tl.maximum(((tl.minimum(amax, LARGEST).to(tl.int32, bitcast=True) + (1 << 21)) >> 23) - 2, 0)
    return exponent, tl.where(exponent > 0, ((254 - exponent) << 23).to(tl.float32, bitcast=True), 0.0)


@triton.jit
def encoded(scaled: tl.tensor, zero: tl.tensor | None, RULE: tl.constexpr, HAS_FP8: tl.constexpr) -> tl.tensor:
    """Round and saturate. The codes are the low bits of integers."""
    if RULE.kind == "fp8" and HAS_FP8:
        if RULE.min_code > -448 or RULE.max_code < 448:  # Else the conversion saturates.
            scaled = tl.clamp(scaled, RULE.min_code, RULE.max_code)
        codes = scaled.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    elif RULE.kind == "fp8":
        codes, _ = minifloat(tl.abs(tl.clamp(scaled, RULE.min_code, RULE.max_code)), 3, -6)
        codes |= (scaled.to(tl.int32, bitcast=True) >> 24) & 0x80
    elif RULE.kind == "fp4":
        codes, _ = minifloat(tl.minimum(tl.abs(scaled), 6.0), 1, 0)
        codes |= (scaled.to(tl.int32, bitcast=True) >> 28) & 8
    elif zero is not None:
        zero = tl.minimum(tl.maximum(zero, -_REACH), _REACH)
        codes = _nearest(tl.clamp(scaled, RULE.min_code - zero.to(tl.float32), RULE.max_code - zero.to(tl.float32)))
        codes += zero
    elif RULE.truncated:
        codes = tl.clamp(scaled, RULE.min_code, RULE.max_code).to(tl.int32)
    else:
        codes = _nearest(tl.clamp(scaled, RULE.min_code, RULE.max_code)) + RULE.zero
    return codes


@triton.jit
def result_in_fp8(values: tl.tensor, scale: tl.tensor, HAS_FP8: tl.constexpr) -> tl.tensor:
    """The e4m3 bytes of `values * (1 / scale)`, saturated. A NaN stays one."""
    scaled = values * reciprocal(scale)
    codes = encoded(scaled, None, _static_fp8(), HAS_FP8)
    return codes if HAS_FP8 else tl.where(scaled == scaled, codes, 0x7F)


@triton.jit
def _nearest(x: tl.tensor) -> tl.tensor:
    return (x + _ROUNDER).to(tl.int32, bitcast=True) - 0x4B400000


@triton.jit
def _storable(scale: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    scale = tl.where(scale < _LEAST_SCALE, 0.0, scale)
    if tl.float16 == DTYPE:
        scale = tl.minimum(scale, 65504.0)
    return scale.to(DTYPE).to(tl.float32)


@triton.jit
def minifloat(
    magnitude: tl.tensor, MANTISSA_BITS: tl.constexpr, LEAST_EXPONENT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The code and value of the nearest small float. Adding a power of two rounds at the mantissa's last bit."""
    SHIFT: tl.constexpr = 23 - MANTISSA_BITS
    exponent = tl.maximum(magnitude.to(tl.int32, bitcast=True) & 0x7F800000, (127 + LEAST_EXPONENT) << 23)
    rounder = (exponent + (SHIFT << 23)).to(tl.float32, bitcast=True)
    total = magnitude + rounder
    steps = total.to(tl.int32, bitcast=True) & 0xFF
    return steps + (exponent >> SHIFT) - ((127 + LEAST_EXPONENT) << MANTISSA_BITS), total - rounder
