"""The cache writes, in NumPy. The codes are specified, so their arithmetic is float32, step for step."""

import ml_dtypes
import numpy as np

from ..contracts import cache as contract
from ..contracts.cache import (
    FP8_NAN,
    LARGEST_CODE,
    LEAST_TOKEN_SCALE,
    NVFP4_GROUP,
    NVFP4_REACH,
    CacheShape,
    Layout,
    swizzled_place,
)
from ..contracts.checks import FLOATS
from ..formats import FP8
from .precision import Array, widened

__all__ = ["write_cache", "write_transposed_cache"]

_F32 = np.float32


def write_cache(
    k: Array,
    v: Array,
    k_cache: Array,
    v_cache: Array,
    slots: Array,
    *,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    k_scale_cache: Array | None = None,
    v_scale_cache: Array | None = None,
    layout: Layout = "NHD",
    swizzled_v_scales: bool = False,
    four_over_six: bool = False,
) -> tuple[Array, ...]:
    """See `contracts.cache.write_cache`."""
    contract.write_cache(**locals())
    shape = CacheShape.of(k_cache, layout)
    places = slot_places(slots, shape.pages, shape.page_size)
    caches, scale_caches = [], []
    sides = (k, k_cache, k_scale, k_scale_cache, False), (v, v_cache, v_scale, v_scale_cache, swizzled_v_scales)
    for x, cache, scale, scale_cache, swizzled in sides:
        codes, scales = encoded(x, cache.dtype.name, scale, scale_cache is not None, four_over_six)
        caches.append(cache.copy())
        for token, page, row in places:
            as_nhd(caches[-1], layout)[page, row] = codes[token]
        if scale_cache is None or scales is None:
            continue
        scale_caches.append(scale_cache.copy())
        for token, page, row in places:
            for group in range(groups := scales.shape[2]):
                line, column = swizzled_place(row, group, groups) if swizzled else (row, group)
                as_nhd(scale_caches[-1], layout)[page, line, :, column] = scales[token, :, group]
    return *caches, *scale_caches


def write_transposed_cache(
    k: Array,
    v: Array,
    k_cache: Array,
    v_cache: Array,
    slots: Array,
    *,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
) -> tuple[Array, Array]:
    """See `contracts.cache.write_transposed_cache`."""
    contract.write_transposed_cache(**locals())
    (pages, heads, _, page_size, run), rows = k_cache.shape, v_cache.shape[4]
    (keys, _), (values, _) = encoded(k, k_cache.dtype.name, k_scale), encoded(v, v_cache.dtype.name, v_scale)
    k_cache, v_cache = k_cache.copy(), v_cache.copy()
    for token, page, row in slot_places(slots, pages, page_size):
        k_cache[page, :, :, row] = keys[token].reshape(heads, -1, run)
        v_cache[page, :, row // rows, :, row % rows] = values[token]
    return k_cache, v_cache


def as_nhd(cache: Array, layout: Layout) -> Array:
    """A view of a cache as `[pages, page_size, heads, head_size]`."""
    return cache if layout == "NHD" else cache.swapaxes(1, 2)


def slot_places(slots: Array, pages: int, page_size: int) -> list[tuple[int, int, int]]:
    """Each token that is written, with its page and row."""
    return [(token, *divmod(int(slot), page_size)) for token, slot in enumerate(slots) if 0 <= slot < pages * page_size]


@np.errstate(all="ignore")
def encoded(
    x: Array, dtype: str, scale: Array | None, has_scale_cache: bool = False, four_over_six: bool = False
) -> tuple[Array, Array | None]:
    """What a cache and its scale cache hold for `[tokens, heads, size]`."""
    if dtype in FLOATS:
        return x, None
    x, scale = x.astype(_F32), np.ones((1, 1), _F32) if scale is None else scale.reshape(-1, 1)
    if dtype == "uint8":
        return _nvfp4(x, scale, four_over_six)
    x = x / scale
    if not has_scale_cache:
        return nearest_fp8(x, dtype), None
    amax = np.abs(np.nan_to_num(x)).max(2, keepdims=True)
    scales = np.maximum(amax / _F32(LARGEST_CODE[dtype]), _F32(LEAST_TOKEN_SCALE))
    x = x * (1 / scales)
    if dtype == FP8:
        return nearest_fp8(x, dtype), scales
    x = widened(np.nan_to_num(x).clip(-128, 127))
    return np.trunc(x + np.copysign(0.5, x)).astype(np.int8), scales


def nearest_fp8(x: Array, dtype: str) -> Array:
    """The nearest codes, saturated."""
    codes = x.clip(-LARGEST_CODE[dtype], LARGEST_CODE[dtype]).astype(dtype)
    codes.view(np.uint8)[np.isnan(x)] = FP8_NAN
    return codes


def _nvfp4(x: Array, scale: Array, four_over_six: bool) -> tuple[Array, Array]:
    groups = np.where(np.isnan(x), 0, x).reshape(*x.shape[:2], x.shape[2] // NVFP4_GROUP, NVFP4_GROUP)
    scale = scale[..., None]

    def attempt(top: int) -> tuple[Array, Array, Array]:
        scales = nearest_fp8(np.abs(groups).max(3, keepdims=True) / (top * scale), FP8).astype(_F32)
        codes = np.where(scales > 0, groups / (scales * scale), 0).clip(-6, 6).astype(ml_dtypes.float4_e2m1fn)
        wanted = np.minimum(np.abs(groups) * (1 / scale), NVFP4_REACH)
        error = np.square(wanted - np.abs(codes.astype(_F32)) * scales)
        while error.shape[3] > 1:
            error = error[..., 0::2] + error[..., 1::2]
        return codes.view(np.uint8), scales, error

    codes, scales, error = attempt(6)
    if four_over_six:
        other_codes, other_scales, other_error = attempt(4)
        better = other_error < error
        codes, scales = np.where(better, other_codes, codes), np.where(better, other_scales, scales)
    codes = codes.reshape(x.shape)
    return codes[..., 0::2] | codes[..., 1::2] << 4, scales[..., 0].astype(FP8)
