"""vLLM's copies of a cache."""

import ctypes
import functools
from typing import Any

import torch
from torch import Tensor

from ..contracts.checks import FLOATS, INDICES, dtype_name, expect, expect_choice, expect_count
from ..contracts.copies import runs_inside
from .cache_arguments import BYTES
from .family import Family

REPLACES = {
    "convert_cache": ("convert_fp8",),
    "copy_pages": ("swap_blocks", "swap_blocks_batch"),
}

# `cudaMemcpyDefault`: the addresses tell the direction.
_ANY_DIRECTION = 4


class CopyOps(Family):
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
        self.backend.convert_cache(src_cache, out_dtype=dtype_name(dst_cache), scale=scale, out=dst_cache)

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
