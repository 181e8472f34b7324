"""vLLM's merge of two results of attention."""

from torch import Tensor

from .family import Family

REPLACES = {"merge_attention": ("merge_attn_states",)}


class MergingOps(Family):
    def merge_attn_states(
        self,
        output: Tensor,
        output_lse: Tensor | None,
        prefix_output: Tensor,
        prefix_lse: Tensor,
        suffix_output: Tensor,
        suffix_lse: Tensor,
        prefill_tokens_with_context: int | None,
        output_scale: Tensor | None = None,
    ) -> None:
        """Overwrite `output`, `[tokens, heads, head_size]`, and `output_lse`, `[heads, tokens]`, with the merge.

        The arguments are in the order of vLLM's compiled op, not of its Python wrapper. Inputs may have wider heads
        than `output`, whose ends are padding. An empty side is never multiplied, and two of them give zeros.
        """
        prefix, suffix = (side[..., : output.shape[-1]] for side in (prefix_output, suffix_output))
        self.backend.merge_attention(
            prefix,
            prefix_lse,
            suffix,
            suffix_lse,
            prefix_tokens=prefill_tokens_with_context,
            out_scale=output_scale,
            out=output,
            out_lse=output_lse,
        )
