"""DeepSeek-V4's fused inserts. Queries and the one shared head are each 512 wide, and end with their rope values."""

from typing import Any

import torch
from torch import Tensor

from ..contracts.checks import FLOATS, expect, expect_count
from ..formats import FP8
from ..records import RECORDS
from .cache_arguments import as_e4m3, expect_pages
from .family import Family, refuse

REPLACES = {
    "latent_rope_and_cache": (
        "fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert",
        "fused_deepseek_v4_qnorm_rope_kv_rope_full_cache_bf16_insert",
        "fused_deepseek_v4_qnorm_rope_kv_rope_full_cache_fp8_insert",
        "fused_deepseek_v4_kv_rope_insert",
    )
}

_SIZE, _ROPE_SIZE = 512, 64
# Interleaved queries hold this many elements of each head in turn.
_CHUNK = 16


class DeepseekV4Ops(Family):
    def fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert(
        self,
        q_in: Tensor,
        kv: Tensor,
        k_cache: Tensor,
        slot_mapping: Tensor,
        position_ids: Tensor,
        cos_sin_cache: Tensor,
        q_head_padded: int,
        eps: float,
        cache_block_size: int,
        apply_q_norm: bool = True,
        kv_mxfp8: bool = False,
        apply_q_rope: bool = True,
        is_q_interleaved: bool = False,
    ) -> Tensor:
        """Return the normed and rotated queries, padded with 0 to `q_head_padded` heads, and store `kv` as a record.

        With 0 such heads there are no queries. Interleaved queries are only padded: they take no norm and no rotation.
        """
        tokens, heads, _ = expect("q_in", q_in, ("tokens", "heads", _SIZE), FLOATS)
        expect_count("q_head_padded", q_head_padded)
        if 0 < q_head_padded < heads:
            raise ValueError(f"q_head_padded must be 0 or at least the {heads} heads of q_in, got {q_head_padded}")
        q, result = q_in[:, :q_head_padded], q_in.new_empty(tokens, q_head_padded, _SIZE)
        out = result
        if is_q_interleaved and q_head_padded:
            asked = {"is_q_interleaved with apply_q_norm or apply_q_rope": apply_q_norm or apply_q_rope}
            refuse("fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert", asked)
            q, out = (each.view(tokens, _SIZE // _CHUNK, each.shape[1] * _CHUNK) for each in (q, out))
        options = {"q_eps": eps if apply_q_norm else None, "rotate_q": apply_q_rope, "out": out}
        cache = _records(k_cache, cache_block_size, kv_mxfp8)
        self._insert(q, kv, slot_mapping, position_ids, cos_sin_cache, cache_block_size, **cache, **options)
        return result

    def fused_deepseek_v4_qnorm_rope_kv_rope_full_cache_bf16_insert(
        self,
        q: Tensor,
        kv: Tensor,
        k_cache: Tensor,
        slot_mapping: Tensor,
        position_ids: Tensor,
        cos_sin_cache: Tensor,
        eps: float,
        cache_block_size: int,
        apply_q_norm: bool = True,
    ) -> None:
        """Norm and rotate `q` in place, and store the rotated `kv`."""
        expect("k_cache", k_cache, None, FLOATS)
        options = {"cache": k_cache, "q_eps": eps if apply_q_norm else None, "out": q}
        self._insert(q, kv, slot_mapping, position_ids, cos_sin_cache, cache_block_size, **options)

    def fused_deepseek_v4_qnorm_rope_kv_rope_full_cache_fp8_insert(
        self,
        q: Tensor,
        kv: Tensor,
        q_fp8: Tensor,
        k_cache: Tensor,
        slot_mapping: Tensor,
        position_ids: Tensor,
        cos_sin_cache: Tensor,
        fp8_scale: Tensor,
        q_fp8_scale_inv: Tensor,
        eps: float,
        cache_block_size: int,
        apply_q_norm: bool = True,
    ) -> None:
        """As the bfloat16 form, with codes in `q_fp8` and in the cache. Only the queries' scale comes inverted."""
        expect("q_fp8", q_fp8, q.shape, (FP8, "uint8"))
        options = {"q_eps": eps if apply_q_norm else None, "q_factor": q_fp8_scale_inv, "out": as_e4m3("q_fp8", q_fp8)}
        cache = _codes(k_cache, fp8_scale)
        self._insert(q, kv, slot_mapping, position_ids, cos_sin_cache, cache_block_size, **cache, **options)

    def fused_deepseek_v4_kv_rope_insert(
        self,
        kv: Tensor,
        k_cache: Tensor,
        slot_mapping: Tensor,
        position_ids: Tensor,
        cos_sin_cache: Tensor,
        cache_block_size: int,
        fp8_scale: Tensor | None = None,
        kv_mxfp8: bool = False,
    ) -> None:
        """The other three without their queries. The dtype of `k_cache` tells which."""
        expect("k_cache", k_cache, None, ("uint8",) if kv_mxfp8 else ("uint8", FP8, *FLOATS))
        cache: dict[str, Any] = {"cache": k_cache}
        if k_cache.dtype == torch.uint8:
            cache = _records(k_cache, cache_block_size, kv_mxfp8)
        elif k_cache.dtype == torch.float8_e4m3fn:
            cache = _codes(k_cache, fp8_scale)
        no_queries = kv.new_empty(len(kv), 0, _SIZE)
        self._insert(no_queries, kv, slot_mapping, position_ids, cos_sin_cache, cache_block_size, **cache)

    def _insert(
        self, q: Tensor, kv: Tensor, slots: Tensor, positions: Tensor, table: Tensor, page_size: int, **options: Any
    ) -> None:
        expect("kv", kv, ("tokens", _SIZE), FLOATS)
        expect("cos_sin_cache", table, ("max_positions", _ROPE_SIZE), FLOATS)
        expect_pages("k_cache", options["cache"], page_size)
        self.backend.latent_rope_and_cache(
            q, None, kv, None, slots=slots, positions=positions, table=table, interleaved=True, **options
        )


def _records(k_cache: Tensor, page_size: int, kv_mxfp8: bool) -> dict[str, Any]:
    """A cache of two axes has pages that may be padded."""
    record = "fp8_g32" if kv_mxfp8 else "fp8_g64"
    size = RECORDS[record].size
    if k_cache.ndim == 2:
        if not 0 < page_size * size <= k_cache.shape[1]:
            raise ValueError(f"k_cache must have pages of {page_size} x {size} bytes, got {k_cache.shape[1]}")
        k_cache = k_cache[:, : page_size * size].unflatten(1, (page_size, size))
    return {"cache": k_cache, "record": record}


def _codes(k_cache: Tensor, scale: Tensor | None) -> dict[str, Any]:
    expect("fp8_scale", scale, None, ("float32",))
    return {"cache": as_e4m3("k_cache", k_cache), "scale": scale, "scaling": "reciprocal"}
