"""vLLM's two norms of latent attention in one launch."""

from typing import Any

from torch import Tensor

from ..contracts.checks import FLOATS, expect
from .family import Family

REPLACES = {
    "dual_rms_norm": (
        "fused_mla_dual_rms_norm",
        "fused_mla_dual_rms_norm_per_token_quant",
        "fused_mla_dual_rms_norm_group_quant",
    )
}


class DualNormOps(Family):
    def fused_mla_dual_rms_norm(
        self, x1: Tensor, x1_weight: Tensor, x2: Tensor, x2_weight: Tensor, x1_epsilon: float, x2_epsilon: float
    ) -> tuple[Tensor, ...]:
        """Return the RMS norms of `x1` and of `x2`."""
        return self._dual_norm(x1, x1_weight, x2, x2_weight, eps=x1_epsilon, second_eps=x2_epsilon)

    def fused_mla_dual_rms_norm_per_token_quant(
        self, x1: Tensor, x1_weight: Tensor, x2: Tensor, x2_weight: Tensor, x1_epsilon: float, x2_epsilon: float
    ) -> tuple[Tensor, ...]:
        """Return the first norm's fp8 codes, a scale for each row, and the second norm."""
        return self._dual_norm(x1, x1_weight, x2, x2_weight, eps=x1_epsilon, second_eps=x2_epsilon, format="fp8:row")

    def fused_mla_dual_rms_norm_group_quant(
        self, x1: Tensor, x1_weight: Tensor, x2: Tensor, x2_weight: Tensor, x1_epsilon: float, x2_epsilon: float
    ) -> tuple[Tensor, ...]:
        """Return the first norm's fp8 codes, a scale for each 128 of them, and the second norm."""
        return self._dual_norm(x1, x1_weight, x2, x2_weight, eps=x1_epsilon, second_eps=x2_epsilon, format="fp8:128")

    def _dual_norm(self, x1: Tensor, weight: Tensor, x2: Tensor, other: Tensor, **options: Any) -> tuple[Tensor, ...]:
        expect("x1_weight", weight, expect("x1", x1, ("rows", "width"), FLOATS)[1:], FLOATS)
        return tuple(self.backend.dual_rms_norm(x1, weight, other, second=x2, **options))
