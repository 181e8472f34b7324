"""vLLM's cache writes and copies, and its ways of telling a cache's format by name and its layout by strides."""

import ctypes
import functools
from typing import Any

import torch
from torch import Tensor

from ..contracts.cache import FP8_E5M2, NVFP4_GROUP, Layout
from ..contracts.checks import FLOATS, INDICES, dtype_name, expect, expect_choice, expect_count
from ..contracts.copies import runs_inside
from ..formats import FP8
from .family import Family

REPLACES = {
    "write_cache": ("reshape_and_cache_flash",),
    "write_transposed_cache": ("reshape_and_cache",),
    "convert_cache": ("convert_fp8",),
    "copy_pages": ("swap_blocks", "swap_blocks_batch"),
}

BYTES = ("uint8", FP8, FP8_E5M2)
PLAIN_DTYPES = ("auto", "float16", "bfloat16")
FP8_DTYPES = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
NVFP4_DTYPES = ("nvfp4", "nvfp4_4over6")
_INTERLEAVED_BYTES = 16
# `cudaMemcpyDefault`: the addresses tell the direction.
_ANY_DIRECTION = 4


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
        k, v = _with_slots(key, value, slot_mapping)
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
        k, v = _with_slots(key, value, slot_mapping)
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

    def convert_fp8(self, dst_cache: Tensor, src_cache: Tensor, scale: float, kv_cache_dtype: str) -> None:
        """Fill `dst_cache` with the e4m3 codes of a float `src_cache`, or with the values of its codes."""
        expect_choice("kv_cache_dtype", kv_cache_dtype, ("fp8", "fp8_e4m3"))
        shape = expect("src_cache", src_cache, None, (*FLOATS, *BYTES))
        if dtype_name(src_cache) in FLOATS:
            expect("dst_cache", dst_cache, shape, BYTES)
            dst_cache = dst_cache.view(torch.float8_e4m3fn)
        else:
            expect("dst_cache", dst_cache, shape, FLOATS)
            src_cache = src_cache.view(torch.float8_e4m3fn)
        self.backend.convert_cache(src_cache, dtype=dtype_name(dst_cache), scale=scale, out=dst_cache)

    def swap_blocks(self, src: Tensor, dst: Tensor, block_size_in_bytes: int, block_mapping: Tensor) -> None:
        """Copy block `a` of the memory of `src` over block `b` of that of `dst`, for each row `(a, b)` in order.

        `block_mapping` is on the CPU. Either tensor may be there too. The copies are queued on the current stream.
        """
        expect_count("block_size_in_bytes", block_size_in_bytes)
        expect("block_mapping", block_mapping, ("blocks", 2), INDICES)
        _expect_on_cpu("block_mapping", block_mapping)
        if src.is_cuda and dst.is_cuda and src.device != dst.device:
            raise ValueError(f"dst must be on the CPU or on the GPU of src, {src.device}, got {dst.device}")
        if not (block_size_in_bytes and len(block_mapping)):
            return
        source, destination = _blocks(src, block_size_in_bytes), _blocks(dst, block_size_in_bytes)
        starts, places = block_mapping.T
        for name, blocks, named in (("src", source, starts), ("dst", destination, places)):
            if outside := named[(named < 0) | (named >= len(blocks))].tolist():
                raise ValueError(f"block_mapping must stay inside the {len(blocks)} blocks of {name}, got {outside[0]}")
        # A graph cannot record the mapping's way to the device.
        on_one_device = src.device == dst.device and not (src.is_cuda and torch.cuda.is_current_stream_capturing())
        if on_one_device and _are_independent(source, destination, starts, places):
            starts, places = (named.contiguous().to(src.device, non_blocking=True) for named in (starts, places))
            self.backend.copy_pages(source, destination, starts, places)
            return
        is_shared = source.untyped_storage().data_ptr() == destination.untyped_storage().data_ptr()
        singly = [(start, place, 1) for start, place in block_mapping.tolist()]
        for start, place, count in singly if is_shared else runs_inside(source, destination, starts, places, None):
            destination[place : place + count].copy_(source[start : start + count], non_blocking=True)

    def swap_blocks_batch(
        self, src_ptrs: Tensor, dst_ptrs: Tensor, sizes: Tensor, is_src_access_order_any: bool = False
    ) -> None:
        """Copy `sizes` bytes from raw addresses to others, on the current stream. Nothing can check an address.

        The three vectors are on the CPU. Addresses belong to no backend, so these are CUDA's own transfers, or the
        host's if no GPU is in use. `is_src_access_order_any` is a permission, of which no use is made.
        """
        copies = expect("src_ptrs", src_ptrs, ("copies",), ("int64",))
        for name, vector in (("src_ptrs", src_ptrs), ("dst_ptrs", dst_ptrs), ("sizes", sizes)):
            expect(name, vector, copies, ("int64",))
            _expect_on_cpu(name, vector)
        if (sizes < 0).any() or ((sizes > 0) & ((src_ptrs == 0) | (dst_ptrs == 0))).any():
            raise ValueError("sizes must not be negative, nor src_ptrs and dst_ptrs null")
        stream = torch.cuda.current_stream().cuda_stream if torch.cuda.is_initialized() else None
        for source, destination, size in zip(src_ptrs.tolist(), dst_ptrs.tolist(), sizes.tolist(), strict=True):
            if stream is None:
                ctypes.memmove(destination, source, size)
            elif size and (error := _cuda_memcpy_async()(destination, source, size, _ANY_DIRECTION, stream)):
                raise RuntimeError(f"copying {size} bytes from {source:#x} to {destination:#x} gave CUDA error {error}")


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


def _with_slots(key: Tensor, value: Tensor, slot_mapping: Tensor) -> tuple[Tensor, Tensor]:
    """The keys and values without the padding that has no slot."""
    tokens, _, _ = expect("key", key, ("tokens", "heads", "head_size"), FLOATS)
    expect("value", value, ("tokens", "heads", "head_size"), FLOATS)
    (slots,) = expect("slot_mapping", slot_mapping, ("tokens",), INDICES)
    if slots > tokens:
        raise ValueError(f"slot_mapping must have at most the {tokens} tokens of key, got {slots}")
    return key[:slots], value[:slots]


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


def _expect_on_cpu(name: str, tensor: Tensor) -> None:
    if not tensor.is_cpu:
        raise ValueError(f"{name} must be on the CPU, got {tensor.device}")


def _blocks(tensor: Tensor, size: int) -> Tensor:
    """A tensor's memory as `[blocks, size]` bytes, with the padding that its strides skip."""
    storage, start = tensor.untyped_storage(), tensor.storage_offset() * tensor.itemsize
    span = max((length * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True)), default=1)
    blocks = min(span * tensor.itemsize, storage.nbytes() - start) // size
    return tensor.new_empty(0, dtype=torch.uint8).set_(storage, start, (blocks, size), (size, 1))


def _are_independent(source: Tensor, destination: Tensor, starts: Tensor, places: Tensor) -> bool:
    """Whether copies may run in any order, since none overwrites a byte that any reads or another writes."""
    size = source.shape[1]
    read, written = source.data_ptr() + size * starts.long().unique(), destination.data_ptr() + size * places.long()
    return bool((torch.cat([read, written]).sort().values.diff() >= size).all())


@functools.cache
def _cuda_memcpy_async() -> Any:
    """From the CUDA runtime that torch has loaded."""
    function = ctypes.CDLL(f"libcudart.so.{str(torch.version.cuda).partition('.')[0]}").cudaMemcpyAsync
    function.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p
    return function
