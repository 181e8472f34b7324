"""vLLM's names for the indexer's cache and logits."""

import torch
from torch import Tensor

from ..contracts.checks import expect
from ..contracts.index_keys import ScaleFormat
from .family import Family

REPLACES = {
    "write_index_keys": ("indexer_k_quant_and_cache",),
    "gather_index_keys": ("cp_gather_indexer_k_quant_cache",),
    "index_logits": ("fp8_mqa_logits",),
    "paged_index_logits": ("fp8_paged_mqa_logits",),
}
_SCALE_FORMATS: dict[str, ScaleFormat] = {"ue8m0": "power_of_two", "mxfp8": "exponent"}


class IndexKeysOps(Family):
    def indexer_k_quant_and_cache(
        self, k: Tensor, kv_cache: Tensor, slot_mapping: Tensor, quant_block_size: int, kv_cache_dtype: str
    ) -> None:
        """Encode `k` into its slots. Scales are powers of two for "ue8m0" and "mxfp8", and otherwise unrounded."""
        size = k.shape[-1]
        if quant_block_size <= 0 or size % quant_block_size:
            raise ValueError(f"quant_block_size must divide the keys' size of {size}, got {quant_block_size}")
        expect("kv_cache", kv_cache, ("pages", "page_size", size + 4 * size // quant_block_size), ("uint8",))
        scale_format = _SCALE_FORMATS.get(kv_cache_dtype, "unrounded")
        self.backend.write_index_keys(k, kv_cache, slot_mapping[: len(k)], scale_format=scale_format)

    def cp_gather_indexer_k_quant_cache(
        self, kv_cache: Tensor, dst_k: Tensor, dst_scale: Tensor, block_table: Tensor, cu_seq_lens: Tensor
    ) -> None:
        """Copy each sequence's codes to `dst_k`, and the bytes of its scales to `dst_scale`."""
        expect("dst_k", dst_k, ("rows", "size"), ("float8_e4m3fn", "uint8"))
        expect("dst_scale", dst_scale, ("rows", "bytes"), ("uint8", "float32"))
        k, k_scale = dst_k.view(torch.float8_e4m3fn), dst_scale.view(torch.float32)
        self.backend.gather_index_keys(kv_cache, block_table, cu_seq_lens[: len(block_table) + 1], k, k_scale)

    def fp8_mqa_logits(
        self, q: Tensor, kv: tuple[Tensor, Tensor], weights: Tensor, cu_seqlen_ks: Tensor, cu_seqlen_ke: Tensor
    ) -> Tensor:
        """The `[tokens, keys]` logits of `kv`, the codes and their scales, with -inf outside each token's window."""
        k, k_scale = kv
        return self.backend.index_logits(
            q, k, weights, cu_seqlen_ks, cu_seqlen_ke, k_scale=k_scale.squeeze(1) if k_scale.ndim == 2 else k_scale
        )

    def fp8_paged_mqa_logits(
        self,
        q: Tensor,
        kv_cache: Tensor,
        weights: Tensor,
        context_lens: Tensor,
        block_tables: Tensor,
        schedule_metadata: Tensor | None,
        max_model_len: int,
    ) -> Tensor:
        """The logits of `q` `[sequences, new tokens, heads, size]`, with -inf past a token. The schedule is unused."""
        expect("q", q, (len(block_tables), "new tokens", "heads", "size"), ("float8_e4m3fn",))
        expect("kv_cache", kv_cache, ("pages", "page_size", 1, "width"), ("uint8",))
        return self.backend.paged_index_logits(
            q.flatten(0, 1), kv_cache.squeeze(2), weights, block_tables, None, context_lens, columns=max_model_len
        )
