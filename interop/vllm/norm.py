"""vLLM's norms."""

from torch import Tensor

from .family import Family

REPLACES = {"rms_norm": ("rms_norm",), "add_rms_norm": ("fused_add_rms_norm",)}


class NormOps(Family):
    def rms_norm(self, result: Tensor, input: Tensor, weight: Tensor | None, epsilon: float) -> None:
        """Overwrite `result` with the RMS norm of `input`, `[..., width]`.

        `weight` is `[width]`, `[input.shape[0], width]` or None.
        """
        self.backend.rms_norm(input, weight, eps=epsilon, out=result)

    def fused_add_rms_norm(self, input: Tensor, residual: Tensor, weight: Tensor | None, epsilon: float) -> None:
        """Overwrite `residual` with `input + residual`, and `input` with the RMS norm of that sum."""
        self.backend.add_rms_norm(input, residual, weight, eps=epsilon, out=input)
