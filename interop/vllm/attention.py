"""vLLM's attention."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..contracts.attention import MAX_SPAN
from .cache_arguments import in_memory_order, nvfp4_views
from .family import Family, refuse

REPLACES = {
    "paged_attention": ("unified_attention", "flash_attn_varlen_func"),
    "ragged_attention": ("flash_attn_varlen_func",),
}

# vLLM's kernel splits long contexts and picks its loads with these. Ours makes its own choices.
TUNING_ARGUMENTS = frozenset(
    {"seq_threshold_3D", "num_par_softmax_segments", "softmax_segm_output", "softmax_segm_max", "softmax_segm_expsum"}
    | {"use_td", "window_aware_segments"}
)
# Of vLLM's `KVQuantMode`: none, fp8, int8 and fp8 by token and head, and NVFP4. The tensors tell these apart.
QUANT_MODES = (0, 1, 2, 3, 5)


class AttentionOps(Family):
    def unified_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        cu_seqlens_q: Tensor,
        max_seqlen_q: int,
        seqused_k: Tensor,
        max_seqlen_k: int,
        softmax_scale: float,
        causal: bool | Tensor,
        window_size: Sequence[int] | None,
        block_table: Tensor,
        softcap: float | None,
        q_descale: Tensor | None,
        k_descale: Tensor | None,
        v_descale: Tensor | None,
        alibi_slopes: Tensor | None = None,
        output_scale: Tensor | None = None,
        qq_bias: Tensor | None = None,
        sinks: Tensor | None = None,
        mm_prefix_range: Tensor | None = None,
        use_alibi_sqrt: bool = False,
        chunk_lookback: int = -1,
        *,
        rswa_prefix_lens: Tensor | None = None,
        rswa_window: int | None = None,
        kv_quant_mode: int = 0,
        k_scale_cache: Tensor | None = None,
        v_scale_cache: Tensor | None = None,
        mm_prefix_clamp_sliding_window: bool = False,
        **tuning: object,
    ) -> None:
        """Overwrite `out` with the attention of `q`, `[tokens, q_heads, head_size]`, over the paged `k` and `v`.

        The caches are `[pages, page_size, heads, size]`, with any strides; uint8 ones are vLLM's NVFP4 pages. Rows of
        `out` from `cu_seqlens_q[-1]` on are not written. The two maximum lengths and `tuning` only size vLLM's launch,
        so they have no effect, and nor has the descale of a float tensor or of one with a scale cache.
        """
        unknown = {name: name not in TUNING_ARGUMENTS for name in tuning}
        refuse("unified_attention", unknown | {f"kv_quant_mode {kv_quant_mode}": kv_quant_mode not in QUANT_MODES})
        options = _sight(causal, window_size)
        if isinstance(causal, Tensor) and options["window"] and options["lookahead"] == 0:
            options["lookahead"] = options["window"] - 1  # vLLM mirrors a decoder's window where a flag is off.
        if rswa_prefix_lens is not None and rswa_window is not None:
            options |= {"kept_keys": rswa_prefix_lens, "window": rswa_window}
        elif chunk_lookback >= 0 and options["window"]:
            if options["window"] <= chunk_lookback:
                raise ValueError(f"window_size must hold {chunk_lookback + 1} chunks, got {options['window']} keys")
            options |= {"chunk_size": options["window"] // (chunk_lookback + 1), "chunk_lookback": chunk_lookback}
        if k_scale_cache is not None or v_scale_cache is not None:
            k_descale = v_descale = None
        self.backend.paged_attention(
            q,
            **_caches(k, v, k_scale_cache, v_scale_cache),
            block_table=block_table,
            query_starts=cu_seqlens_q,
            kv_lengths=seqused_k,
            scale=softmax_scale,
            **options,
            prefix_ranges=mm_prefix_range,
            window_limits_ranges=mm_prefix_clamp_sliding_window,
            soft_cap=softcap if softcap and softcap > 0 else None,
            alibi_slopes=alibi_slopes,
            alibi_sqrt=use_alibi_sqrt and alibi_slopes is not None,
            tree_bias=qq_bias,
            sinks=sinks,
            **_scales(q, k, q_descale, k_descale, v_descale),
            out_scale=output_scale,
            out=out,
        )

    def flash_attn_varlen_func(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        max_seqlen_q: int,
        cu_seqlens_q: Tensor,
        max_seqlen_k: int,
        cu_seqlens_k: Tensor | None = None,
        seqused_k: Tensor | None = None,
        q_v: Tensor | None = None,
        dropout_p: float = 0.0,
        softmax_scale: float | None = None,
        causal: bool = False,
        window_size: Sequence[int] | None = None,
        softcap: float = 0.0,
        alibi_slopes: Tensor | None = None,
        deterministic: bool = False,
        return_attn_probs: bool = False,
        block_table: Tensor | None = None,
        return_softmax_lse: bool = False,
        out: Tensor | None = None,
        scheduler_metadata: Tensor | None = None,
        q_descale: Tensor | None = None,
        k_descale: Tensor | None = None,
        v_descale: Tensor | None = None,
        num_splits: int = 0,
        output_scale: Tensor | None = None,
        fa_version: int = 2,
        s_aux: Tensor | None = None,
        cp_world_size: int = 1,
        cp_rank: int = 0,
        cp_tot_seqused_k: Tensor | None = None,
        *,
        dynamic_causal: Tensor | None = None,
        **others: object,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Attend from `q`, `[tokens, q_heads, head_size]`. Returns the result, or also float32 `[q_heads, tokens]`.

        `k` and `v` are `[keys, heads, size]` beside `cu_seqlens_k`, or pages as in `unified_attention` beside
        `block_table` and `seqused_k`. Only `out` is overwritten. The maximum lengths, `scheduler_metadata`,
        `num_splits` and `fa_version` have no effect. A row that sees no key has a log-sum-exp of -inf, as in version 3.
        """
        asked_for = {"q_v": q_v is not None, "dropout_p": dropout_p > 0, "return_attn_probs": return_attn_probs}
        asked_for |= {"cp_world_size": cp_world_size > 1} | {name: value is not None for name, value in others.items()}
        refuse("flash_attn_varlen_func", asked_for)
        if (block_table is None) != (seqused_k is None) or (block_table is None) == (cu_seqlens_k is None):
            raise ValueError("flash_attn_varlen_func needs either cu_seqlens_k, or block_table and seqused_k")
        options = {
            "scale": softmax_scale,
            **_sight(causal if dynamic_causal is None else dynamic_causal, window_size),
            "soft_cap": softcap if softcap and softcap > 0 else None,
            "alibi_slopes": alibi_slopes,
            "sinks": s_aux,
            **_scales(q, k, q_descale, k_descale, v_descale),
            "return_lse": return_softmax_lse,
            "out_scale": output_scale,
            "out": out,
        }
        if block_table is None:
            return self.backend.ragged_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, **options)
        batch = {"block_table": block_table, "query_starts": cu_seqlens_q, "kv_lengths": seqused_k}
        return self.backend.paged_attention(q, **_caches(k, v, None, None), **batch, **options)


def _sight(causal: bool | Tensor, window_size: Sequence[int] | None) -> dict[str, Any]:
    """vLLM's window is how far a query sees each way, where -1 is all the way."""
    if window_size is not None and len(window_size) != 2:
        raise ValueError(f"window_size must be (left, right), got {window_size}")
    left, right = (reach if 0 <= reach < MAX_SPAN else None for reach in window_size or (-1, -1))
    flags = {"causal_sequences": causal} if isinstance(causal, Tensor) else {"causal": bool(causal)}
    return {**flags, "window": None if left is None else left + 1, "lookahead": right}


def _caches(k: Tensor, v: Tensor, k_scale_cache: Tensor | None, v_scale_cache: Tensor | None) -> dict[str, Any]:
    is_nvfp4 = k.dtype == torch.uint8
    if is_nvfp4:
        (k, k_scale_cache), (v, v_scale_cache) = nvfp4_views(k), nvfp4_views(v)
    k_cache, v_cache, layout = in_memory_order(k, v)

    def like_caches(scales: Tensor | None) -> Tensor | None:
        if scales is None or scales.ndim < 3:
            return scales
        scales = scales[..., None] if scales.ndim == 3 else scales
        return scales if layout == "NHD" else scales.transpose(1, 2)

    scale_caches = {"k_scale_cache": like_caches(k_scale_cache), "v_scale_cache": like_caches(v_scale_cache)}
    return {"k_cache": k_cache, "v_cache": v_cache, **scale_caches, "layout": layout, "swizzled_v_scales": is_nvfp4}


def _scales(q: Tensor, k: Tensor, *descales: Tensor | None) -> dict[str, Tensor | None]:
    """The descales of tensors that hold codes. vLLM expands each over the batch, which a bridge would have to copy."""

    def scale(descale: Tensor | None, codes: Tensor) -> Tensor | None:
        if descale is None or codes.element_size() > 1:
            return None
        return descale[tuple(slice(1) if stride == 0 else slice(None) for stride in descale.stride())]

    return dict(zip(("q_scale", "k_scale", "v_scale"), map(scale, descales, (q, k, k)), strict=True))
