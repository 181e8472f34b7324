"""A cache's codes and scales, from float32 tiles that have a row for each head. The bits are the reference's."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ...interop.contracts.cache import FP8_E5M2, FP8_NAN, LARGEST_CODE, LEAST_TOKEN_SCALE, NVFP4_REACH
from ...interop.formats import FP8
from ..quantization.codes import LARGEST, bits_of, minifloat
from ..targets.base import Program, Target, spread
from ..targets.exact import Exact
from ..targets.runs import reduce_runs
from ..targets.triton import Triton

# The float32 before 0.5. Adding 0.5 itself would carry this very number up to 1.
_NEARLY_HALF = 0.5 - 2**-25
_LEAST_FP8 = 2.0**-9


class Encoded(NamedTuple):
    """Tiles of codes, and a tile with each one's entry in the scale cache, if there is any."""

    codes: list[Array]
    scales: Array | None = None


def held_dtype(target: Target, dtype: Any) -> Any:
    """How a kernel sees `dtype`. Ampere lacks fp8, and on a CPU, XLA widens a whole array of it for each store."""
    lacks_fp8 = isinstance(target, Triton) or getattr(target, "interpret", False) is True
    return jnp.uint8 if lacks_fp8 and jnp.dtype(dtype).name in (FP8, FP8_E5M2) else dtype


def as_stored(codes: Array, dtype: Any) -> Array:
    """Codes in the dtype of their ref. Those that are int32 hold a byte's bits."""
    return lax.bitcast_convert_type(codes.astype(jnp.uint8), dtype) if codes.dtype == jnp.int32 else codes


def fp8(exact: Exact, x: Array, scale: Array | float | None, dtype: str) -> Array:
    """The nearest codes to `x / scale`."""
    if isinstance(scale, float):
        x = exact.divided(x, scale)
    elif scale is not None:
        # `quotient` is exact below 1024, and a power of two brings e5m2's range under that.
        reach = 1.0 if dtype == FP8 else 64.0
        x = exact.quotient(x * (1 / reach), scale, exact.inverse(scale)) * reach
    if exact.is_hopper:
        return x.astype(dtype)  # It saturates.
    details = jnp.finfo(dtype)
    code, _ = minifloat(jnp.minimum(jnp.abs(x), LARGEST_CODE[dtype]), details.nmant, details.minexp)
    return jnp.where(x == x, code | (bits_of(x) >> 24) & 0x80, FP8_NAN)


def from_fp8(codes: Array, dtype: str) -> Array:
    """The float32 values of codes, or of their bytes."""
    if jnp.issubdtype(codes.dtype, jnp.floating):
        return codes.astype(jnp.float32)
    # e5m2 is the upper byte of a float16, and e4m3 is one with a shorter exponent.
    byte = codes.astype(jnp.int32)
    bits = byte << 8 if dtype == FP8_E5M2 else (byte & 0x80) << 8 | (byte & 0x7F) << 7
    values = lax.bitcast_convert_type(bits.astype(jnp.uint16), jnp.float16).astype(jnp.float32)
    return values if dtype == FP8_E5M2 else jnp.where(byte & 0x7F == FP8_NAN, jnp.nan, values * 256.0)


def by_token(exact: Exact, pieces: Sequence[Array], scales: Sequence[Array | None], dtype: str) -> Encoded:
    """Encode rows that come in `pieces`, with a new scale for each row."""
    pieces = [x if scale is None else exact.divided(x, scale) for x, scale in zip(pieces, scales, strict=True)]
    amax = functools.reduce(jnp.maximum, [jnp.max(jnp.abs(without_nan(x)), 1) for x in pieces])

    def scale_of(x: Array) -> Array:
        return jnp.maximum(exact.divided(jnp.minimum(spread(amax, x), LARGEST), LARGEST_CODE[dtype]), LEAST_TOKEN_SCALE)

    scaled = [x * exact.divided(1.0, scale_of(x)) for x in pieces]
    return Encoded([fp8(exact, x, None, dtype) if dtype == FP8 else _int8(x) for x in scaled], scale_of(pieces[0]))


def nvfp4(p: Program, exact: Exact, halves: Sequence[Array], scale: Array | None, four_over_six: bool) -> Encoded:
    """Encode rows that come as their even and their odd columns."""
    even, odd = halves = [without_nan(x) for x in halves]
    amax = reduce_runs(p, exact, "max", jnp.maximum(jnp.abs(even), jnp.abs(odd)))

    def attempt(top: float) -> tuple[Array, Array, Array]:
        unrounded = exact.divided(amax, top if scale is None else top * scale)
        scale_code, group_scale = minifloat(jnp.minimum(unrounded, LARGEST_CODE[FP8]), 3, -6)
        group_scale = exact.held(group_scale)
        # Where the scale is 0, any step will do.
        step = jnp.maximum(group_scale, _LEAST_FP8)
        step = step if scale is None else step * scale
        inverse, codes, errors = exact.inverse(step), [], []
        for x in halves:
            code, value = minifloat(jnp.minimum(exact.quotient(jnp.abs(x), step, inverse), 6.0), 1, 0)
            codes.append(jnp.where(group_scale > 0, code | (bits_of(x) >> 28) & 8, 0))
            # Each bound also keeps a product from being fused into the sum that follows it.
            wanted = jnp.minimum(jnp.abs(x if scale is None else x * exact.divided(1.0, scale)), NVFP4_REACH)
            miss = wanted - value * group_scale
            errors.append(jnp.minimum(miss * miss, LARGEST))
        return codes[0] | codes[1] << 4, scale_code, errors[0] + errors[1]

    codes, scales, errors = attempt(6.0)
    if four_over_six:
        other_codes, other_scales, other_errors = attempt(4.0)
        better = reduce_runs(p, exact, "sum", other_errors) < reduce_runs(p, exact, "sum", errors)
        codes, scales = jnp.where(better, other_codes, codes), jnp.where(better, other_scales, scales)
    return Encoded([codes], scales)


def _int8(x: Array) -> Array:
    x = jnp.minimum(jnp.maximum(without_nan(x), -128.0), 127.0)
    return (x + jnp.where(x < 0, -_NEARLY_HALF, _NEARLY_HALF)).astype(jnp.int32)


def without_nan(x: Array) -> Array:
    """`x`, with 0 for each NaN."""
    return jnp.where(x == x, x, 0.0)
