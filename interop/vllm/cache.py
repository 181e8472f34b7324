"""vLLM's cache writes."""

from typing import Any

from torch import Tensor

from ..contracts.checks import FLOATS, dtype_name, expect, expect_choice
from .cache_arguments import BYTES, FP8_DTYPES, NVFP4_DTYPES, PLAIN_DTYPES, in_memory_order, nvfp4_views, with_slots
from .family import Family

REPLACES = {
    "write_cache": ("reshape_and_cache_flash",),
    "write_transposed_cache": ("reshape_and_cache",),
}

_INTERLEAVED_BYTES = 16


class CacheOps(Family):
    def reshape_and_cache_flash(
        self,
        key: Tensor,
        value: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        v_scale: Tensor,
    ) -> None:
        """Store `key` and `value`, `[tokens, heads, head_size]`, or their codes, in their slots of the caches.

        The caches are `[pages, page_size, heads, head_size]`, with any strides; for NVFP4, see `nvfp4_views`. Tokens
        past the end of `slot_mapping`, and those with a negative slot, are not written. The scales have 1 or `heads`
        elements; a cache that is not quantized does not use their values.
        """
        expect_choice("kv_cache_dtype", kv_cache_dtype, (*PLAIN_DTYPES, *FP8_DTYPES, *NVFP4_DTYPES))
        k, v = _written_rows(key, value, slot_mapping)
        expect("v_scale", v_scale, expect("k_scale", k_scale, None, FLOATS), FLOATS)
        options = _scales(kv_cache_dtype, k_scale, v_scale, heads=k.shape[1])
        if kv_cache_dtype in NVFP4_DTYPES:
            (k_cache, k_scales), (v_cache, v_scales) = nvfp4_views(key_cache), nvfp4_views(value_cache)
            options["k_scale_cache"], options["v_scale_cache"], _ = in_memory_order(k_scales, v_scales)
            options |= {"swizzled_v_scales": True, "four_over_six": kv_cache_dtype == "nvfp4_4over6"}
        else:
            k_cache, v_cache = _typed_caches(key_cache, value_cache, kv_cache_dtype, key)
        k_cache, v_cache, layout = in_memory_order(k_cache, v_cache)
        self.backend.write_cache(k, v, k_cache, v_cache, slot_mapping, layout=layout, **options)

    def reshape_and_cache(
        self,
        key: Tensor,
        value: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        v_scale: Tensor,
        interleaved_v: bool = False,
    ) -> None:
        """As `reshape_and_cache_flash`, for the caches of vLLM's first attention kernel, and without NVFP4.

        `key_cache` is `[pages, heads, head_size / x, page_size, x]`, and `value_cache` is
        `[pages, heads, head_size, page_size]`. With `interleaved_v`, the memory of the last two axes is instead
        ordered as `[page_size / p, head_size, p]`, where `p` elements make 16 bytes.
        """
        expect_choice("kv_cache_dtype", kv_cache_dtype, (*PLAIN_DTYPES, *FP8_DTYPES))
        k, v = _written_rows(key, value, slot_mapping)
        k_cache, v_cache = _typed_caches(key_cache, value_cache, kv_cache_dtype, key)
        axes = ("pages", "heads", "head_size", "page_size")
        pages, heads, size, page_size = expect("value_cache", v_cache, axes, (dtype_name(v_cache),))
        rows = _INTERLEAVED_BYTES // v_cache.itemsize
        if interleaved_v and (page_size % rows or not v_cache[:1, :1].is_contiguous()):
            found = f"shape {list(v_cache.shape)} and strides {list(v_cache.stride())}"
            raise ValueError(f"interleaved_v needs a dense value_cache with pages of a multiple of {rows}, got {found}")
        v_cache = v_cache.view(pages, heads, page_size // rows, size, rows) if interleaved_v else v_cache[:, :, None]
        scales = _scales(kv_cache_dtype, k_scale, v_scale, heads=k.shape[1])
        self.backend.write_transposed_cache(k, v, k_cache, v_cache, slot_mapping, **scales)


def _written_rows(key: Tensor, value: Tensor, slot_mapping: Tensor) -> list[Tensor]:
    """The keys and values without the padding that has no slot."""
    expect("key", key, ("tokens", "heads", "head_size"), FLOATS)
    expect("value", value, ("tokens", "heads", "head_size"), FLOATS)
    return with_slots(slot_mapping, key=key, value=value)


def _scales(kv_cache_dtype: str, k_scale: Tensor, v_scale: Tensor, heads: int) -> dict[str, Any]:
    scales = {"k_scale": k_scale, "v_scale": v_scale}
    for name, scale in scales.items():
        expect(name, scale, None, FLOATS)
        if scale.numel() not in (1, heads):
            raise ValueError(f"{name} must have 1 or {heads} elements, got {scale.numel()}")
    return {} if kv_cache_dtype in PLAIN_DTYPES else {name: scale.reshape(-1) for name, scale in scales.items()}


def _typed_caches(key_cache: Tensor, value_cache: Tensor, kv_cache_dtype: str, key: Tensor) -> tuple[Tensor, Tensor]:
    """The caches in the dtype that `kv_cache_dtype` names. vLLM holds fp8 as any bytes."""
    dtype = FP8_DTYPES.get(kv_cache_dtype, key.dtype)
    for name, cache in (("key_cache", key_cache), ("value_cache", value_cache)):
        expect(name, cache, None, BYTES if kv_cache_dtype in FP8_DTYPES else (dtype_name(key),))
    return key_cache.view(dtype), value_cache.view(dtype)
