"""The quantizers, in NumPy. Their bytes are specified, so the arithmetic is float32, step for step."""

import ml_dtypes
import numpy as np

from ..contracts import quantization as contract
from ..contracts.activation import Activation, Formula, Gate
from ..contracts.checks import Result, Results
from ..formats import FP8, LEAST_RANGE, LEAST_SCALE, SWIZZLE_GROUPS, SWIZZLE_ROWS, Format, Rule, parse
from .activation import activated
from .norm import unit_rms
from .precision import Array, widened
from .precision import rounded as rounded_to

__all__ = ["activate_and_quantize", "norm_and_quantize", "quantize"]

_F32 = np.float32
_LARGEST = np.finfo(_F32).max


def quantize(
    x: Array,
    scales: Array | None = None,
    zeros: Array | None = None,
    *,
    format: str,
    global_scale: Array | None = None,
    max_amax: Array | None = None,
    offsets: Array | None = None,
    scale_offsets: Array | None = None,
    out: Array | None = None,
    out_scales: Array | None = None,
    out_zeros: Array | None = None,
) -> tuple[Array, Array, Array | None]:
    """See `contracts.quantization.quantize`."""
    results = contract.quantize(**locals())
    form = parse(format)
    codes, found, zeros = _encoded(x, form, results, scales, zeros, _by_row(global_scale, offsets, len(x)), max_amax)
    written = _owned(offsets, len(x))
    return *_stored(codes, found, form, results, written, offsets, scale_offsets, out, out_scales), zeros


def norm_and_quantize(
    x: Array,
    weight: Array | None = None,
    scales: Array | None = None,
    *,
    format: str,
    residual: Array | None = None,
    eps: float = 1e-6,
    zero_centered: bool = False,
    round_twice: bool = False,
    global_scale: Array | None = None,
    max_amax: Array | None = None,
    out: Array | None = None,
    out_scales: Array | None = None,
) -> tuple[Array, Array, Array | None]:
    """See `contracts.quantization.norm_and_quantize`."""
    contract.norm_and_quantize(**locals())
    total = widened(x) + (0 if residual is None else widened(residual))
    stored = rounded_to(total, x.dtype)
    normed = widened(rounded_to(unit_rms(total, eps), x.dtype)) if round_twice else unit_rms(widened(stored), eps)
    normed = rounded_to(normed if weight is None else normed * (widened(weight) + zero_centered), x.dtype)
    codes, scales, _ = quantize(normed, scales, format=format, global_scale=global_scale, max_amax=max_amax)
    return codes, scales, None if residual is None else stored


def activate_and_quantize(
    x: Array,
    scales: Array | None = None,
    *,
    format: str,
    activation: Activation = "silu",
    gate: Gate = "first",
    limit: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    rounded: bool = True,
    global_scale: Array | None = None,
    max_scale: Array | None = None,
    offsets: Array | None = None,
    scale_offsets: Array | None = None,
    counts: Array | None = None,
    rows_per_count: int = 1,
    unused_scale: float | None = None,
    out: Array | None = None,
    out_scales: Array | None = None,
) -> tuple[Array, Array]:
    """See `contracts.quantization.activate_and_quantize`."""
    results = contract.activate_and_quantize(**locals())
    form, rows = parse(format), x.reshape(-1, x.shape[-1])
    values = rounded_to(activated(Formula(activation, gate, limit, alpha, beta), rows), x.dtype if rounded else _F32)
    global_scale = _by_row(global_scale, offsets, len(rows))
    codes, found, _ = _encoded(values, form, results, scales, None, global_scale, None, max_scale)
    written = _owned(offsets, len(rows))
    if counts is not None:
        written = (np.arange(x.shape[-2]) < widened(counts)[:, None] * rows_per_count).ravel()
    if unused_scale is not None:
        out_scales = np.full_like(found, unused_scale)
    return _stored(codes, found, form, results, written, offsets, scale_offsets, out, out_scales)


@np.errstate(all="ignore")
def _encoded(
    x: Array,
    form: Format,
    results: Results,
    scales: Array | None,
    zeros: Array | None,
    global_scale: Array,
    max_amax: Array | None,
    max_scale: Array | None = None,
) -> tuple[Array, Array, Array | None]:
    """The codes, and the scales and zero points as plain matrices."""
    assert results[1]
    rule, dtype, x = form.rule(static=scales is not None), results[1].dtype, x.astype(_F32)
    sizes = zip(x.shape, (form.rows, form.columns), strict=True)
    block_of = np.ix_(*(np.arange(length) // (size or length or 1) for length, size in sizes))

    def extreme(function: np.ufunc, start: float) -> Array:
        if form.rows is None:
            return function.reduce(x, None, keepdims=True, initial=start)
        return function.reduceat(x, np.arange(0, x.shape[1], form.columns or x.shape[1]), 1)

    if scales is not None:
        stored, zeros, factors = scales.copy(), None if zeros is None else zeros.copy(), _reciprocal(scales)
    else:
        low, high = (extreme(function, 0).clip(-_LARGEST, _LARGEST) for function in (np.fmin, np.fmax))
        amax = np.maximum(np.abs(low), np.abs(high))
        if rule.scales == "nvfp4":
            stored = (global_scale * (amax * _F32(1 / 6))).clip(0, 448).astype(FP8)
            factors = _reciprocal(stored.astype(_F32) * _reciprocal(global_scale))
        elif rule.scales == "mxfp4":
            fraction, exponent = np.frexp(amax)
            stored = np.where(amax > 0, exponent + 124 + (fraction >= 0.875), 0).clip(0).astype(np.uint8)
            factors = np.where(stored > 0, np.ldexp(_F32(1), 127 - stored.astype(int)), 0)
        elif rule.scales == "range":
            widen = (rule.kind == "unsigned") | (high - low <= amax * _F32(LEAST_RANGE))
            low, high = np.where(widen, low.clip(None, 0), low), np.where(widen, high.clip(0), high)
            stored = _storable((high - low).clip(0, _LARGEST) / _F32(rule.max_code - rule.min_code), dtype)
            factors = _reciprocal(scales := stored.astype(_F32))
            zeros = np.rint(_F32(rule.min_code) - np.where(scales > 0, low / scales, 0))
            zeros = zeros.clip(0, rule.max_code).astype(np.uint8) if rule.kind == "unsigned" else zeros.astype(np.int32)
        else:
            amax = np.maximum(amax if max_amax is None else np.minimum(amax, max_amax), _F32(rule.min_amax))
            scales = np.minimum(amax / _F32(rule.max_code), _LARGEST if max_scale is None else max_scale)
            scales = np.maximum(scales, _F32(rule.min_scale))
            if rule.power_of_two:
                scales = 2 ** np.ceil(np.log2(widened(scales)))
            stored = _storable(scales, "float32" if form.layout == "packed" else dtype)
            factors = _reciprocal(scales := stored.astype(_F32))
            if rule.scaling == "ratio" and max_scale is None:
                factors = np.where(scales > 0, _F32(rule.max_code) / amax, 0)
            if form.layout == "packed":
                stored = (np.log2(scales) + 127).clip(0).astype(np.uint8)

    scaled = x * factors[block_of]
    if rule.scaling == "quotient" and scales is not None:
        scaled = np.where(factors[block_of] != 0, x / scales[block_of], scaled)
    return _codes(scaled, 0 if zeros is None else zeros[block_of], rule).view(form.element.dtype), stored, zeros


def _reciprocal(scales: Array) -> Array:
    return np.where(np.abs(scales) < np.finfo(_F32).tiny, 0, 1 / scales)


def _storable(scales: Array, dtype: str) -> Array:
    return np.where(scales < LEAST_SCALE, 0, scales).clip(0, float(ml_dtypes.finfo(dtype).max)).astype(dtype)


def _codes(scaled: Array, zeros: Array | int, rule: Rule) -> Array:
    """The bytes that hold the codes."""
    if rule.kind in ("fp8", "fp4"):
        codes = scaled.clip(rule.min_code, rule.max_code).astype(FP8 if rule.bits == 8 else ml_dtypes.float4_e2m1fn)
    else:
        whole = widened(np.trunc(scaled) if rule.truncated else np.rint(scaled)) + zeros
        codes = (whole.clip(rule.min_code, rule.max_code) + rule.zero).astype(int).astype(np.uint8)
    fields = codes.view(np.uint8).reshape(len(codes), codes.shape[1] * rule.bits // 8, 8 // rule.bits)
    packed: Array = ((fields & 2**rule.bits - 1) << np.arange(0, 8, rule.bits)).sum(2).astype(np.uint8)
    return packed


def _expert_of(offsets: Array, rows: int) -> Array:
    return (np.searchsorted(offsets, np.arange(rows), "right") - 1).clip(0, len(offsets) - 2)


def _by_row(global_scale: Array | None, offsets: Array | None, rows: int) -> Array:
    if global_scale is None:
        return np.ones(1, _F32)
    # An infinite one comes of a tensor of zeros.
    return (global_scale if offsets is None else global_scale[_expert_of(offsets, rows), None]).clip(None, 2.0**126)


def _owned(offsets: Array | None, rows: int) -> Array | None:
    return None if offsets is None else (offsets[0] <= np.arange(rows)) & (np.arange(rows) < offsets[-1])


def _stored(
    codes: Array,
    scales: Array,
    form: Format,
    results: Results,
    written: Array | None,
    offsets: Array | None,
    scale_offsets: Array | None,
    out: Array | None,
    out_scales: Array | None,
) -> tuple[Array, Array]:
    """Lay the scales out, and put the rows that are `written`, or all, in copies of their buffers."""
    assert results[0] and results[1]
    codes = _merged(codes, written, out, results[0])
    _, across = form.padded_scales_shape(len(scales), results[0].shape[-1] * form.element.per_byte)
    if form.layout == "packed":
        scales = np.pad(scales, ((0, 0), (0, across - scales.shape[1])))
    if form.layout != "swizzled":
        return codes, _merged(scales, written, out_scales, results[1])

    row, group = np.mgrid[: len(scales), : scales.shape[1]]
    first, swizzled = np.zeros_like(row), np.zeros(results[1].shape, scales.dtype)
    if offsets is not None and scale_offsets is not None:
        expert = _expert_of(offsets, len(scales))[:, None]
        row, first = row - offsets[expert], first + scale_offsets[expert]
        swizzled = swizzled if out_scales is None else out_scales.copy()
    tile = row // SWIZZLE_ROWS * (across // SWIZZLE_GROUPS) + group // SWIZZLE_GROUPS
    place = first * across + tile * 512 + row % 32 * 16 + row // 32 % 4 * 4 + group % 4
    wanted = (place >= 0) & (place < swizzled.size) & (True if written is None else written[:, None])
    swizzled.reshape(-1)[place[wanted]] = scales[wanted]
    return codes, swizzled


def _merged(rows: Array, written: Array | None, buffer: Array | None, result: Result) -> Array:
    if written is None:
        return rows.reshape(result.shape)
    merged = np.zeros_like(rows) if buffer is None else buffer.reshape(rows.shape).copy()
    merged[written] = rows[written]
    return merged.reshape(result.shape)
