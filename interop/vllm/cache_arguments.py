"""How vLLM's arguments describe a cache: its format by name, and its layout by strides."""

from typing import Any

import torch
from torch import Tensor

from ..contracts.cache import FP8_E5M2, NVFP4_GROUP, Layout
from ..contracts.checks import FLOATS, INDICES, dtype_name, expect, expect_choice
from ..formats import FP8
from ..records import RECORDS

BYTES = ("uint8", FP8, FP8_E5M2)
PLAIN_DTYPES = ("auto", "float16", "bfloat16")
FP8_DTYPES = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
NVFP4_DTYPES = ("nvfp4", "nvfp4_4over6")
RECORD_DTYPES = {"fp8_ds_mla": "fp8_g128", "nvfp4_ds_mla": "fp4_g16"}


def as_bytes(name: str, tensor: Tensor, dtype: torch.dtype = torch.uint8) -> Tensor:
    """View a tensor that vLLM holds as any bytes."""
    expect(name, tensor, None, BYTES)
    return tensor.view(dtype)


def as_e4m3(name: str, tensor: Tensor) -> Tensor:
    """View such a tensor as codes."""
    return as_bytes(name, tensor, torch.float8_e4m3fn)


def typed_cache(name: str, cache: Tensor, kv_cache_dtype: str, scale: Tensor | None) -> dict[str, Any]:
    """The arguments for a cache of floats or of plain fp8."""
    expect_choice("kv_cache_dtype", kv_cache_dtype, (*PLAIN_DTYPES, *FP8_DTYPES))
    if kv_cache_dtype in PLAIN_DTYPES:
        expect(name, cache, None, FLOATS)
        return {"cache": cache}
    return {"cache": as_bytes(name, cache, FP8_DTYPES[kv_cache_dtype]), "scale": scale}


def record_cache(name: str, cache: Tensor, record: str, latent: Tensor) -> dict[str, Any]:
    """The arguments for a cache of records. vLLM's 656 bytes keep the rope key in the dtype that it came in."""
    if record == "fp8_g128" and cache.shape[-1] == RECORDS["fp8_g128_no_rope"].size:
        record = "fp8_g128_no_rope"
    elif record == "fp8_g128" and latent.dtype == torch.float16:
        record = "fp8_g128_float16"
    return {"cache": as_bytes(name, cache), "record": record}


def expect_pages(name: str, cache: Tensor, page_size: int) -> None:
    """Check a cache against the page size that is passed beside it."""
    expect(name, cache, ("pages", page_size, "width"), (dtype_name(cache),))


def expect_row(cache: dict[str, Any], latent: Tensor, k_pe: Tensor) -> None:
    """Check that two arrays fill a row exactly: the ops would take the last columns of a wider `k_pe`."""
    width = RECORDS[cache["record"]].width if "record" in cache else cache["cache"].shape[-1]
    size = expect("the latent", latent, None, FLOATS)[-1]
    expect("k_pe", k_pe, (*latent.shape[:-1], width - size), FLOATS)


def with_slots(slot_mapping: Tensor, **tensors: Tensor) -> list[Tensor]:
    """Tensors without the padding that has no slot."""
    (slots,) = expect("slot_mapping", slot_mapping, ("tokens",), INDICES)
    for name, tensor in tensors.items():
        if len(tensor) < slots:
            raise ValueError(f"slot_mapping must have at most the {len(tensor)} tokens of {name}, got {slots}")
    return [tensor[:slots] for tensor in tensors.values()]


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
