"""vLLM's activations."""

from torch import Tensor

from ..contracts.checks import dtype_name, expect
from .family import Family, merge_leading

MAX_AXES = 4


class ActivationOps(Family):
    def silu_and_mul(self, result: Tensor, input: Tensor) -> None:
        """Overwrite `result`, `[..., width]`, with `silu(gate) * up` from the halves of `input`, `[..., 2 * width]`."""
        if input.ndim <= MAX_AXES:
            self.backend.gated_activation(input, activation="silu", out=result)
            return
        expect("result", result, (*input.shape[:-1], input.shape[-1] // 2), (dtype_name(input),))
        for views in merge_leading(result, input):
            self.silu_and_mul(*views)
