"""vLLM's cache writes, and its way of telling a cache's layout by strides."""

import torch
from torch import Tensor

from ..contracts.cache import NVFP4_GROUP, Layout
from ..contracts.checks import FLOATS, INDICES, expect, expect_choice
from ..formats import FP8
from .family import Family, refuse

REPLACES = {"write_cache": ("reshape_and_cache_flash",)}

BYTES = ("uint8", FP8)
PLAIN_DTYPES = ("auto", "float16", "bfloat16")
QUANTIZED_DTYPES = ("fp8", "fp8_e4m3", "fp8_e5m2", "nvfp4", "nvfp4_4over6")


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
        """Copy `key` and `value`, `[tokens, heads, head_size]`, into their slots of the caches.

        The caches are `[pages, page_size, heads, head_size]`, with any strides. Tokens past the end of `slot_mapping`,
        and those with a negative slot, are not written. The scales have 1 or `heads` elements; a cache that is not
        quantized does not use their values.
        """
        refuse("reshape_and_cache_flash", {f"kv_cache_dtype {kv_cache_dtype}": kv_cache_dtype in QUANTIZED_DTYPES})
        expect_choice("kv_cache_dtype", kv_cache_dtype, PLAIN_DTYPES)
        tokens, heads, _ = expect("key", key, ("tokens", "heads", "head_size"), FLOATS)
        (slots,) = expect("slot_mapping", slot_mapping, ("tokens",), INDICES)
        if slots > tokens:
            raise ValueError(f"slot_mapping must have at most the {tokens} tokens of key, got {slots}")
        expect("v_scale", v_scale, expect("k_scale", k_scale, None, FLOATS), FLOATS)
        if k_scale.numel() not in (1, heads):
            raise ValueError(f"k_scale must have 1 or {heads} elements, got {k_scale.numel()}")
        k_cache, v_cache, layout = in_memory_order(key_cache, value_cache)
        self.backend.write_cache(key[:slots], value[:slots], k_cache, v_cache, slot_mapping, layout=layout)


def nvfp4_views(cache: Tensor) -> tuple[Tensor, Tensor]:
    """The codes and the scales in one of vLLM's NVFP4 caches, both with axes `[pages, page_size, heads, ...]`.

    The cache's own axes only give its sizes. A page has all its codes and then all its scales, each ordered by head
    first if the cache's strides are.
    """
    pages, page_size, heads, width = expect("an NVFP4 cache", cache, ("pages", "page_size", "heads", "bytes"), BYTES)
    groups, extra = divmod(width, NVFP4_GROUP // 2 + 1)
    by_head = cache.stride(2) > cache.stride(1)
    if extra or not (cache.transpose(1, 2) if by_head else cache)[:1].is_contiguous():
        found = f"shape {list(cache.shape)} and strides {list(cache.stride())}"
        raise ValueError(f"an NVFP4 cache must have dense pages with 9 bytes for each 16 values, got {found}")

    def region(start: int, size: int) -> Tensor:
        strides = (size, page_size * size) if by_head else (heads * size, size)
        offset = cache.storage_offset() + page_size * heads * start
        return cache.as_strided((pages, page_size, heads, size), (cache.stride(0), *strides, 1), offset)

    return region(0, width - groups).view(torch.uint8), region(width - groups, groups).view(torch.float8_e4m3fn)


def in_memory_order(k_cache: Tensor, v_cache: Tensor) -> tuple[Tensor, Tensor, Layout]:
    """View vLLM's caches with their axes in the order of memory, where a bridge can share them without a copy."""
    if k_cache.ndim == v_cache.ndim == 4 and k_cache.stride(2) > k_cache.stride(1):
        return k_cache.transpose(1, 2), v_cache.transpose(1, 2), "HND"
    return k_cache, v_cache, "NHD"
