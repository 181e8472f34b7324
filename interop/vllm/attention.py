"""vLLM's attention."""

from torch import Tensor

from .cache import in_memory_order
from .family import Family, refuse

REPLACES = {"paged_attention": ("unified_attention",)}

# vLLM's kernel splits long contexts with these. Ours chooses its own split and scratch.
TUNING_ARGUMENTS = frozenset(
    {"seq_threshold_3D", "num_par_softmax_segments", "softmax_segm_output", "softmax_segm_max", "softmax_segm_expsum"}
)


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
        causal: bool,
        window_size: tuple[int, int] | None,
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
        **tuning: object,
    ) -> None:
        """Overwrite `out` with the causal attention of `q`, `[tokens, q_heads, head_size]`, over the paged `k` and `v`.

        The caches are `[pages, page_size, heads, head_size]`, with any strides. Rows of `out` from `cu_seqlens_q[-1]`
        on are not written. The two maximum lengths and `tuning` only size vLLM's launch, and the descales only apply
        to fp8 tensors, so none of them has an effect. Any other departure from plain causal attention is refused.
        """
        unsupported = {
            "causal other than True": isinstance(causal, Tensor) or not causal,
            "window_size": window_size is not None and window_size[0] >= 0,  # causal masking hides all to the right
            "softcap": softcap is not None and softcap > 0,
            "fp8 q, k or v": any(tensor.element_size() == 1 for tensor in (q, k, v)),
            "alibi_slopes": alibi_slopes is not None,
            "output_scale": output_scale is not None,
            "qq_bias": qq_bias is not None,
            "sinks": sinks is not None,
            "mm_prefix_range": mm_prefix_range is not None,
            "use_alibi_sqrt": use_alibi_sqrt,
            "chunk_lookback": chunk_lookback >= 0,
        }
        refuse("unified_attention", unsupported | {name: name not in TUNING_ARGUMENTS for name in tuning})
        k_cache, v_cache, layout = in_memory_order(k, v)
        self.backend.paged_attention(
            q, k_cache, v_cache, block_table, cu_seqlens_q, seqused_k, scale=softmax_scale, layout=layout, out=out
        )
