"""vLLM's name for attention over residuals."""

from torch import Tensor

from .family import Family

REPLACES = {"attend_residuals": ("kimi_k3_attn_res",)}


class ResidualOps(Family):
    def kimi_k3_attn_res(
        self,
        prefix: Tensor,
        delta: Tensor | None,
        blocks: Tensor,
        norm_weight: Tensor,
        qk_weight: Tensor,
        output_norm_weight: Tensor | None,
        output: Tensor,
        num_blocks: int,
        block_write_idx: int,
        eps: float,
        output_norm_eps: float,
    ) -> None:
        """Add `delta` to `prefix`, save that unless the index is -1, and mix it with the first blocks into `output`."""
        self.backend.attend_residuals(
            prefix,
            blocks,
            norm_weight,
            qk_weight,
            count=num_blocks,
            delta=delta,
            save_at=None if block_write_idx == -1 else block_write_idx,
            eps=eps,
            out_weight=output_norm_weight,
            out_eps=output_norm_eps,
            out=output,
        )
