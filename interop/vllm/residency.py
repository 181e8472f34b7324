"""vLLM's HiSparse ops: a cache's rows on the host, and a hot cache of some of them on the device."""

import itertools

import torch
from torch import Tensor

from ..contracts.checks import dtype_name, expect
from ..pinned_tensors import mapped
from .family import Family, tensor_at

REPLACES = {
    "resolve_residency": ("hisparse_resolve_residency",),
    "forget_rows": ("hisparse_invalidate_written_slots",),
    "fetch_rows": ("hisparse_gather_plan", "hisparse_gather_compact"),
}


class ResidencyOps(Family):
    def hisparse_resolve_residency(
        self,
        host_cache: Tensor,
        hot_cache: Tensor,
        hot_block_table: Tensor,
        global_indices: Tensor,
        hot_indices: Tensor,
        device_global_indices: Tensor,
        lru_slots: Tensor,
        request_state_indices: Tensor | None,
        region_stride: int,
        max_union_rows: int,
        stats: Tensor | None = None,
        attention_indices: Tensor | None = None,
        attention_block_stride: int = 0,
        request_ids: Tensor | None = None,
        source_block_table: Tensor | None = None,
        source_block_size: int = 0,
        valid_counts: Tensor | None = None,
        swap_host_physical_rows: Tensor | None = None,
        swap_device_physical_rows: Tensor | None = None,
        swap_counts: Tensor | None = None,
        resident_block_table: Tensor | None = None,
        resident_block_size: int = 0,
        num_valid_rows: Tensor | None = None,
    ) -> None:
        """Overwrite `hot_indices` with the slots of the chosen rows, and list the misses. It reads neither cache.

        A request may choose more than `max_union_rows` rows, which is fatal in vLLM. Those that find no cell give -1.
        """
        host_rows, page_size = len(_as_bytes(host_cache, hot_cache)[0]), hot_cache.shape[1]
        expect("device_global_indices", device_global_indices, ("states", region_stride), ("int32",))
        if not 1 <= max_union_rows <= region_stride:
            raise ValueError(f"max_union_rows must be from 1 to region_stride, {region_stride}, got {max_union_rows}")
        if (request_ids is None) != (source_block_table is None):
            raise ValueError("request_ids and source_block_table must be given together")
        if resident_block_table is not None and resident_block_size != page_size:
            raise ValueError(f"resident_block_size must be that of hot_cache, {page_size}, got {resident_block_size}")
        if stats is not None:
            expect("stats", stats, (2,), ("uint64", "int64"))
        self.backend.resolve_residency(
            global_indices,
            device_global_indices,
            lru_slots,
            hot_block_table,
            page_size=page_size,
            host_rows=host_rows,
            requests=request_ids,
            states=request_state_indices,
            valid_tokens=None if num_valid_rows is None else num_valid_rows.flatten(),
            host_table=source_block_table,
            host_page_size=None if source_block_table is None else source_block_size,
            resident_table=resident_block_table,
            miss_rows=swap_host_physical_rows,
            miss_slots=swap_device_physical_rows,
            miss_counts=swap_counts,
            strided_slots=attention_indices,
            page_stride=None if attention_indices is None else attention_block_stride,
            counts=valid_counts,
            totals=None if stats is None else stats[:, None].view(torch.int32),
            out=hot_indices,
        )

    def hisparse_invalidate_written_slots(
        self,
        device_global_indices_ptrs: Tensor,
        request_state_indices: Tensor,
        req_id_per_token: Tensor,
        written_slots: Tensor,
        num_state_rows: int,
        region_stride: int,
    ) -> None:
        """Forget the written rows in the dense int32 tables at these raw addresses, which nothing can check.

        The addresses are read on the host, so a CUDA graph cannot capture this: give it the backend's `forget_rows`.
        Evenly spaced tables take one launch, and others one each.
        """
        expect("device_global_indices_ptrs", device_global_indices_ptrs, ("tables",), ("int64",))
        addresses, size = sorted(set(device_global_indices_ptrs.tolist())), num_state_rows * region_stride
        if min(num_state_rows, region_stride) < 1 or any(address <= 0 or address % 4 for address in addresses):
            raise ValueError("the tables must not be empty, nor device_global_indices_ptrs null or misaligned")
        steps = {(later - earlier) // 4 for earlier, later in itertools.pairwise(addresses)}
        stacks = [addresses] if len(steps) == 1 else [[address] for address in addresses]
        for stack in stacks:
            shape, strides = (len(stack), num_state_rows, region_stride), (min(steps, default=size), region_stride, 1)
            held = tensor_at(stack[0], shape, strides, torch.int32, written_slots)
            self.backend.forget_rows(written_slots, req_id_per_token, held, states=request_state_indices)

    def hisparse_gather_plan(
        self, host_cache: Tensor, hot_cache: Tensor, global_indices: Tensor, hot_indices: Tensor, miss_mask: Tensor
    ) -> None:
        """Copy the host's rows to their hot slots, wherever `miss_mask` is not 0."""
        source, cache = _as_bytes(mapped(host_cache), hot_cache)
        self.backend.fetch_rows(global_indices, hot_indices, source, cache, mask=miss_mask)

    def hisparse_gather_compact(
        self,
        host_cache: Tensor,
        hot_cache: Tensor,
        miss_global_indices: Tensor,
        miss_hot_indices: Tensor,
        miss_counts: Tensor,
    ) -> None:
        """Likewise for the first `miss_counts` entries of each row, as the resolver lists them."""
        source, cache = _as_bytes(mapped(host_cache), hot_cache)
        self.backend.fetch_rows(miss_global_indices, miss_hot_indices, source, cache, counts=miss_counts)


def _as_bytes(host_cache: Tensor, hot_cache: Tensor) -> tuple[Tensor, Tensor]:
    """The two caches may differ in dtype, but not in the bytes of a row."""
    expect("host_cache", host_cache, ("rows", "width"), (dtype_name(host_cache),))
    expect("hot_cache", hot_cache, ("pages", "page_size", "width"), (dtype_name(hot_cache),))
    host, hot = host_cache.view(torch.uint8), hot_cache.view(torch.uint8)
    if host.shape[1] != hot.shape[2]:
        raise ValueError(f"hot_cache must have the host's rows of {host.shape[1]} bytes, got {hot.shape[2]}")
    return host, hot
