"""vLLM's writes into the latent cache."""

import itertools

import torch
from torch import Tensor

from ..contracts.checks import FLOATS, INDICES, expect, expect_choice
from .cache_arguments import (
    FP8_DTYPES,
    PLAIN_DTYPES,
    RECORD_DTYPES,
    expect_row,
    record_cache,
    typed_cache,
    with_slots,
)
from .family import Family, tensor_at

REPLACES = {
    "write_latent_cache": ("concat_and_cache_mla", "concat_and_cache_mla_grouped"),
    "latent_rope_and_cache": ("concat_and_cache_mla_rope_fused",),
    "join_heads": ("concat_mla_q",),
}


class LatentCacheOps(Family):
    def concat_and_cache_mla(
        self,
        kv_c: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        """Store `[kv_c, k_pe]`, its codes or its record in each token's slot of `kv_cache`.

        Only plain fp8 uses `scale`. "fp8_ds_mla" also takes a `k_pe` of no columns, with rows of 528 or 656 bytes.
        """
        expect_choice("kv_cache_dtype", kv_cache_dtype, (*PLAIN_DTYPES, *FP8_DTYPES, *RECORD_DTYPES))
        latent, k_rope = with_slots(slot_mapping, kv_c=kv_c, k_pe=k_pe)
        if kv_cache_dtype in RECORD_DTYPES:
            cache = record_cache("kv_cache", kv_cache, RECORD_DTYPES[kv_cache_dtype], kv_c)
        else:
            cache = typed_cache("kv_cache", kv_cache, kv_cache_dtype, None if skip_scale else scale)
        if has_rope := k_pe.shape[-1] > 0:
            expect_row(cache, latent, k_rope)
        self.backend.write_latent_cache(latent, k_rope if has_rope else None, slots=slot_mapping, **cache)

    def concat_and_cache_mla_grouped(
        self,
        kv_c: Tensor,
        k_pe: Tensor,
        kv_cache_ptrs: Tensor,
        slot_mapping: Tensor,
        block_size: int,
        block_stride: int,
        entry_stride: int,
        kv_scales: Tensor | None = None,
        kv_cache_dtype: str = "auto",
    ) -> None:
        """`concat_and_cache_mla` for each layer of `[layers, tokens, size]`, into the caches at raw addresses.

        Nothing can check an address. The backends take arrays, so the addresses and the last slot are read back to the
        host, which a CUDA graph cannot capture. Caches that are evenly spaced take one launch, and others one each.
        """
        expect_choice("kv_cache_dtype", kv_cache_dtype, ("auto", "bfloat16", *FP8_DTYPES))
        layers, tokens, size = expect("kv_c", kv_c, ("layers", "tokens", "latent_size"), ("bfloat16",))
        width = size + expect("k_pe", k_pe, (layers, tokens, "rope_size"), ("bfloat16",))[2]
        expect("kv_cache_ptrs", kv_cache_ptrs, (layers,), ("int64",))
        expect("slot_mapping", slot_mapping, (layers, tokens), INDICES)
        if (kv_scales is not None) != (kv_cache_dtype in FP8_DTYPES):
            raise ValueError(f"kv_scales must be given for fp8 and only then, and kv_cache_dtype is {kv_cache_dtype!r}")
        if kv_scales is not None:
            expect("kv_scales", kv_scales, (layers,), ("float32",))
        if not (block_size > 0 and min(block_stride, entry_stride) >= width):
            raise ValueError(f"block_size must be positive, and both strides at least a row's {width} elements")
        if not slot_mapping.numel():
            return
        addresses, last_slots = kv_cache_ptrs.tolist(), slot_mapping.amax(1).tolist()
        dtype = FP8_DTYPES.get(kv_cache_dtype, torch.bfloat16)
        if any(address <= 0 or address % dtype.itemsize for address in addresses):
            raise ValueError(f"kv_cache_ptrs must hold addresses of {dtype}, got {addresses}")
        steps = {second - first for first, second in itertools.pairwise(addresses)}
        pages = [max(slot, 0) // block_size + 1 for slot in last_slots]
        is_stack = len(steps) == 1 and min(steps) >= max(pages) * block_stride * dtype.itemsize
        for group in [slice(0, layers)] if is_stack else [slice(i, i + 1) for i in range(layers)]:
            shape = (group.stop - group.start, max(pages[group]), block_size, width)
            strides = (min(steps) // dtype.itemsize if is_stack else 0, block_stride, entry_stride, 1)
            cache = tensor_at(addresses[group.start], shape, strides, dtype, kv_c)
            scale = None if kv_scales is None else kv_scales[group]
            self.backend.write_latent_cache(kv_c[group], k_pe[group], cache, slot_mapping[group], scale=scale)

    def concat_and_cache_mla_rope_fused(
        self,
        positions: Tensor,
        q_pe: Tensor,
        k_pe: Tensor,
        kv_c: Tensor,
        cos_sin_cache: Tensor,
        is_neox: bool,
        slot_mapping: Tensor,
        kv_cache: Tensor,
        kv_cache_dtype: str,
        kv_cache_scale: Tensor,
    ) -> None:
        """Rotate `q_pe` in place, and `k_pe` where it has a slot, then store as `concat_and_cache_mla` does."""
        cache = typed_cache("kv_cache", kv_cache, kv_cache_dtype, kv_cache_scale)
        positions, q, k_rope, latent = with_slots(slot_mapping, positions=positions, q_pe=q_pe, k_pe=k_pe, kv_c=kv_c)
        expect_row(cache, latent, k_rope)
        expect("q_pe", q, (len(q), "heads", k_pe.shape[-1]), FLOATS)
        angles = {"positions": positions, "table": cos_sin_cache, "interleaved": not is_neox}
        self.backend.latent_rope_and_cache(
            q, None, latent, k_rope, slots=slot_mapping, update_k_rope=True, out=q, **angles, **cache
        )

    def concat_mla_q(self, ql_nope: Tensor, q_pe: Tensor, q_out: Tensor) -> None:
        """Fill each head of `q_out` with that of `ql_nope`, then that of `q_pe`."""
        expect("q_pe", q_pe, ("tokens", "heads", "rope_size"), FLOATS)
        self.backend.join_heads(ql_nope, q_pe, out=q_out)
