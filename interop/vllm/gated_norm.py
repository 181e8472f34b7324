"""vLLM's name for the gated norm."""

from torch import Tensor

from .family import Family

REPLACES = {"gated_rms_norm": ("rmsnorm_fn",)}


class GatedNormOps(Family):
    def rmsnorm_fn(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        z: Tensor | None = None,
        eps: float = 1e-6,
        group_size: int | None = None,
        norm_before_gate: bool = True,
        activation: str = "swish",
    ) -> Tensor:
        """Return the norm of `x`, gated by `z` before or after it."""
        normed: Tensor = self.backend.gated_rms_norm(
            x,
            z,
            weight,
            bias=bias,
            eps=eps,
            group_size=group_size,
            activation="silu" if activation == "swish" else activation,
            gate_first=not norm_before_gate,
        )
        return normed
