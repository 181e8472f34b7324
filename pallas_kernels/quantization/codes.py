"""The arithmetic of the quantizers, on float32 tiles. Each step is correctly rounded, so all devices agree."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ...interop.formats import LEAST_RANGE, LEAST_SCALE, Rule, parse
from ...interop.plans.quantization import has_tame_scales
from ..targets.exact import Exact

LARGEST = 3.4028234663852886e38
_LEAST_NORMAL = 2.0**-126
# Added to a number of at most 2**22, this leaves the nearest integer in the low bits.
_ROUNDER = 1.5 * 2**23
_REACH = 2**22 - 256


def reciprocal(exact: Exact, scale: Array) -> Array:
    """`1 / scale`, or 0 for a scale of 0."""
    vanishes = jnp.abs(scale) < _LEAST_NORMAL
    # A division by 0 would take the hardware's slow path.
    return jnp.where(vanishes, 0.0, exact.divided(1.0, jnp.where(vanishes, 1.0, scale)))


def symmetric_scale(exact: Exact, amax: Array, max_scale: Array | None, rule: Rule, dtype: Any) -> tuple[Array, Array]:
    """A block's scale, as `dtype` holds it, and the factor that brings its elements to their codes."""
    amax = _clamped(amax, rule.min_amax, LARGEST)
    is_tame = has_tame_scales(rule)
    scale = (exact.fraction if is_tame else exact.divided)(amax, rule.max_code)
    if max_scale is not None:
        scale = jnp.minimum(scale, max_scale)
    scale = jnp.maximum(scale, rule.min_scale)
    if rule.power_of_two:
        scale = from_bits((bits_of(scale) + 0x7FFFFF) & 0x7F800000)
    scale = _storable(exact, scale, dtype)
    if rule.scaling == "ratio" and max_scale is None:
        return scale, jnp.where(scale > 0, exact.divided(rule.max_code, amax), 0.0)
    return scale, jnp.where(scale > 0, exact.inverse(scale), 0.0) if is_tame else reciprocal(exact, scale)


def range_scale(exact: Exact, low: Array, high: Array, rule: Rule, dtype: Any) -> tuple[Array, Array]:
    """The scale and zero point of a block with these extremes."""
    low, high = _clamped(low, -LARGEST, LARGEST), _clamped(high, -LARGEST, LARGEST)
    wide = jnp.minimum(low, 0.0), jnp.maximum(high, 0.0)
    if rule.kind == "signed":
        narrow = high - low <= jnp.maximum(jnp.abs(low), jnp.abs(high)) * LEAST_RANGE
        wide = jnp.where(narrow, wide[0], low), jnp.where(narrow, wide[1], high)
    low, high = wide
    scale = _storable(exact, exact.divided(jnp.minimum(high - low, LARGEST), rule.max_code - rule.min_code), dtype)
    zero = exact.held(rule.min_code - jnp.where(scale > 0, exact.divided(low, scale), 0.0))
    return scale, _nearest(zero if rule.kind == "signed" else jnp.minimum(zero, rule.max_code))


def nvfp4_scale(exact: Exact, amax: Array, global_scale: Array | None) -> tuple[Array, Array]:
    """A block's fp8 scale, as a byte, and its elements' factor."""
    scale = exact.held(jnp.minimum(amax, LARGEST) * (1 / 6))
    if global_scale is not None:
        global_scale = jnp.minimum(global_scale, 1 / _LEAST_NORMAL)
        scale *= global_scale
    code, scale = minifloat(_clamped(scale, 0.0, 448.0), 3, -6)
    return code, reciprocal(exact, scale if global_scale is None else scale * reciprocal(exact, global_scale))


def mxfp4_scale(amax: Array) -> tuple[Array, Array]:
    """A block's exponent byte, and its elements' factor."""
    exponent = jnp.maximum(((bits_of(jnp.minimum(amax, LARGEST)) + (1 << 21)) >> 23) - 2, 0)
    return exponent, jnp.where(exponent > 0, from_bits((254 - exponent) << 23), 0.0)


def encoded(exact: Exact, scaled: Sequence[Array], zero: Array | None, rule: Rule) -> list[Array]:
    """Round and saturate the tiles of adjacent columns. The bytes of their codes are the low bits of integers."""
    if rule.kind == "fp8" and exact.is_hopper:
        if rule.min_code > -448 or rule.max_code < 448:  # Else the conversion saturates.
            scaled = [_clamped(tile, rule.min_code, rule.max_code) for tile in scaled]
        return exact.fp8_bytes(scaled)
    codes, per_byte = [_code(tile, zero, rule) for tile in scaled], 8 // rule.bits
    if per_byte == 1:
        return codes
    fields = [(code & 2**rule.bits - 1) << i % per_byte * rule.bits for i, code in enumerate(codes)]
    return [sum(fields[i + 1 : i + per_byte], fields[i]) for i in range(0, len(fields), per_byte)]


def result_in_fp8(exact: Exact, values: Array, scale: Array) -> Array:
    """The e4m3 bytes of `values * (1 / scale)`, saturated. A NaN stays one."""
    scaled = exact.held(values) * reciprocal(exact, scale)
    [codes] = encoded(exact, [scaled], None, parse("fp8:tensor").rule(static=True))
    return codes if exact.is_hopper else jnp.where(jnp.isnan(scaled), 0x7F, codes)


def bits_of(x: Array) -> Array:
    """A float32 tile's bits."""
    return lax.bitcast_convert_type(x, jnp.int32)


def from_bits(bits: Array) -> Array:
    """The float32 tile that has these bits."""
    return lax.bitcast_convert_type(bits, jnp.float32)


def _code(scaled: Array, zero: Array | None, rule: Rule) -> Array:
    if rule.kind == "fp8":
        magnitude = jnp.abs(_clamped(scaled, rule.min_code, rule.max_code))
        return minifloat(magnitude, 3, -6)[0] | (bits_of(scaled) >> 24) & 0x80
    if rule.kind == "fp4":
        return minifloat(jnp.minimum(jnp.abs(scaled), 6.0), 1, 0)[0] | (bits_of(scaled) >> 28) & 8
    if zero is not None:
        zero = _clamped(zero, -_REACH, _REACH)
        shift = zero.astype(jnp.float32)
        return _nearest(_clamped(scaled, rule.min_code - shift, rule.max_code - shift)) + zero
    scaled = _clamped(scaled, rule.min_code, rule.max_code)
    return scaled.astype(jnp.int32) if rule.truncated else _nearest(scaled) + rule.zero


def _clamped(x: Array, least: Array | float, most: Array | float) -> Array:
    return jnp.minimum(jnp.maximum(x, least), most)


def _nearest(x: Array) -> Array:
    return bits_of(x + _ROUNDER) - 0x4B400000


def _storable(exact: Exact, scale: Array, dtype: Any) -> Array:
    scale = jnp.where(scale < LEAST_SCALE, 0.0, scale)
    return exact.rounded(jnp.minimum(scale, 65504.0) if dtype == jnp.float16 else scale, dtype)


def minifloat(magnitude: Array, mantissa_bits: int, least_exponent: int) -> tuple[Array, Array]:
    """The code and value of the nearest small float. Adding a power of two rounds at the mantissa's last bit."""
    shift = 23 - mantissa_bits
    exponent = jnp.maximum(bits_of(magnitude) & 0x7F800000, (127 + least_exponent) << 23)
    rounder = from_bits(exponent + (shift << 23))
    total = magnitude + rounder
    return (bits_of(total) & 0xFF) + (exponent >> shift) - ((127 + least_exponent) << mantissa_bits), total - rounder
