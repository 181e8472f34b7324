"""vLLM's writes into the latent cache, and its gathers."""

import itertools

import torch
from torch import Tensor

from ..contracts.checks import FLOATS, INDICES, dtype_name, expect, expect_choice, expect_count
from ..pinned import device_view
from .cache import FP8_DTYPES, PLAIN_DTYPES
from .family import Family
from .latent_rows import RECORD_DTYPES, as_bytes, expect_row, record_cache, tensor_at, typed_cache, with_slots

REPLACES = {
    "write_latent_cache": ("concat_and_cache_mla", "concat_and_cache_mla_grouped"),
    "latent_rope_and_cache": ("concat_and_cache_mla_rope_fused",),
    "join_heads": ("concat_mla_q",),
    "gather_latent_cache": (
        "gather_and_maybe_dequant_cache",
        "cp_gather_cache",
        "cp_gather_and_upconvert_fp8_kv_cache",
        "cp_gather_and_upconvert_nvfp4_kv_cache",
    ),
}

# A dtype of each size that the gather copies.
_CARRIERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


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

    def gather_and_maybe_dequant_cache(
        self,
        src_cache: Tensor,
        dst: Tensor,
        block_table: Tensor,
        cu_seq_lens: Tensor,
        token_to_seq: Tensor,
        num_tokens: int,
        kv_cache_dtype: str,
        scale: Tensor,
        seq_starts: Tensor | None,
    ) -> None:
        """Copy or decode each sequence's rows into the first `num_tokens` of `dst`. `token_to_seq` is redundant."""
        expect_count("num_tokens", num_tokens)
        if num_tokens > expect("dst", dst, ("rows", "width"), FLOATS)[0]:
            raise ValueError(f"num_tokens must be at most the {len(dst)} rows of dst, got {num_tokens}")
        cache = typed_cache("src_cache", src_cache, kv_cache_dtype, scale)
        sequences = expect("cu_seq_lens", cu_seq_lens, ("sequences + 1",), INDICES)[0] - 1
        self._gather(dst[:num_tokens], block_table, cu_seq_lens, sequences, seq_starts, **cache)

    def cp_gather_cache(
        self,
        src_cache: Tensor,
        dst: Tensor,
        block_table: Tensor,
        cu_seq_lens: Tensor,
        batch_size: int,
        seq_starts: Tensor | None,
    ) -> None:
        """Copy each sequence's entries of `src_cache`, `[pages, page_size, ...]`, into `dst`, bit for bit."""
        expect("cu_seq_lens", cu_seq_lens, (batch_size + 1,), INDICES)
        expect("dst", dst, ("rows", *src_cache.shape[2:]), (dtype_name(src_cache),))
        if dst.itemsize not in _CARRIERS:
            raise TypeError(f"src_cache must have elements of 1, 2 or 4 bytes, got {dtype_name(src_cache)}")
        carrier, width = _CARRIERS[dst.itemsize], src_cache.shape[2:].numel()
        cache, out = src_cache.view(carrier).view(*src_cache.shape[:2], width), dst.view(carrier).view(len(dst), width)
        self._gather(out, block_table, cu_seq_lens, batch_size, seq_starts, cache=cache)

    def cp_gather_and_upconvert_fp8_kv_cache(
        self,
        src_cache: Tensor,
        dst: Tensor,
        block_table: Tensor,
        workspace_starts: Tensor,
        batch_size: int,
        seq_starts: Tensor | None,
        host_cache: Tensor | None = None,
        host_row_ids: Tensor | None = None,
        device_row_ids: Tensor | None = None,
    ) -> None:
        """Decode records of 656 bytes into `dst`, to whose end the last sequence runs.

        With the last three arguments, rows that have no device row come from `host_cache`, which must be pinned.
        """
        expect("dst", dst, None, ("bfloat16",))
        expect("workspace_starts", workspace_starts, (batch_size,), INDICES)
        if host_cache is not None:
            host_cache = device_view(as_bytes("host_cache", host_cache))
        cache = {"cache": as_bytes("src_cache", src_cache), "record": "fp8_g128"}
        host = {"host_cache": host_cache, "host_rows": host_row_ids, "resident_slots": device_row_ids}
        self._gather(dst, block_table, workspace_starts, batch_size, seq_starts, **cache, **host)

    def cp_gather_and_upconvert_nvfp4_kv_cache(
        self,
        src_cache: Tensor,
        dst: Tensor,
        block_table: Tensor,
        workspace_starts: Tensor,
        batch_size: int,
        seq_starts: Tensor | None = None,
    ) -> None:
        """Decode records of 352 bytes into `dst`, to whose end the last sequence runs."""
        expect("dst", dst, None, ("bfloat16",))
        expect("workspace_starts", workspace_starts, (batch_size,), INDICES)
        self._gather(dst, block_table, workspace_starts, batch_size, seq_starts, cache=src_cache, record="fp4_g16")

    def _gather(
        self, out: Tensor, table: Tensor, starts: Tensor, sequences: int, firsts: Tensor | None, **cache: object
    ) -> None:
        """The table and the first positions may have been allocated for more than `sequences`."""
        if len(table) < sequences:
            raise ValueError(f"block_table must have a row for each of {sequences} sequences, got {len(table)}")
        if sequences:
            table, firsts = table[:sequences], None if firsts is None else firsts[:sequences]
            self.backend.gather_latent_cache(block_table=table, starts=starts, first_positions=firsts, out=out, **cache)
