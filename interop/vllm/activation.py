"""vLLM's activations."""

import math
from typing import Any

import torch
from torch import Tensor

from ..contracts.checks import dtype_name, expect, expect_choice
from .family import Family, merge_leading

REPLACES = {
    "gated_activation": (
        "silu_and_mul",
        "mul_and_silu",
        "gelu_and_mul",
        "gelu_tanh_and_mul",
        "fatrelu_and_mul",
        "silu_and_mul_with_clamp",
        "swigluoai_and_mul",
        "situ_and_mul",
        "masked_situ_and_mul",
        "masked_moe_activation",
    ),
    "activate": ("gelu_new", "gelu_fast", "gelu_quick", "relu_squared", "masked_moe_activation"),
}

MAX_AXES = 4


class ActivationOps(Family):
    """Each overwrites its first argument. A gated one maps `[..., 2 * width]` to `[..., width]`."""

    def silu_and_mul(self, result: Tensor, input: Tensor) -> None:
        """`silu(gate) * up`, with the gate in the first half of each row."""
        self._activation(result, input, "first", activation="silu")

    def mul_and_silu(self, out: Tensor, input: Tensor) -> None:
        """`silu(gate) * up`, with the gate in the second half."""
        self._activation(out, input, "second", activation="silu")

    def gelu_and_mul(self, out: Tensor, input: Tensor) -> None:
        """`gelu(gate) * up`."""
        self._activation(out, input, "first", activation="gelu")

    def gelu_tanh_and_mul(self, out: Tensor, input: Tensor) -> None:
        """`gelu(gate) * up`, in GELU's tanh form."""
        self._activation(out, input, "first", activation="gelu_tanh")

    def fatrelu_and_mul(self, out: Tensor, input: Tensor, threshold: float) -> None:
        """`gate * up` where the gate is above `threshold`, else `0 * up`."""
        self._activation(out, input, "first", activation="fatrelu", limit=threshold)

    def silu_and_mul_with_clamp(
        self, result: Tensor, input: Tensor, limit: float, alpha: float = 1.0, beta: float = 0.0
    ) -> None:
        """`gate * sigmoid(alpha * gate) * (up + beta)`, with the gate at most `limit` and `up` within it."""
        self._activation(result, input, "first", **_clamped(limit, alpha, beta))

    def swigluoai_and_mul(self, out: Tensor, input: Tensor, alpha: float = 1.702, limit: float = 7.0) -> None:
        """`silu_and_mul_with_clamp` with a `beta` of 1, and the gate in the even columns."""
        self._activation(out, input, "interleaved", **_clamped(limit, alpha, 1.0))

    def situ_and_mul(self, out: Tensor, input: Tensor, beta: float = 1.0, linear_beta: float = -1.0) -> None:
        """`beta * tanh(gate / beta) * sigmoid(gate) * up`. A positive `linear_beta` caps `up` the same way."""
        self._activation(out, input, "first", **situ_options(beta, linear_beta))

    def gelu_new(self, out: Tensor, input: Tensor) -> None:
        """GELU's tanh form, not gated."""
        self._activation(out, input, None, activation="gelu_tanh")

    def gelu_fast(self, out: Tensor, input: Tensor) -> None:
        """The same function as `gelu_new`."""
        self.gelu_new(out, input)

    def gelu_quick(self, out: Tensor, input: Tensor) -> None:
        """`x * sigmoid(1.702 * x)`, not gated."""
        self._activation(out, input, None, activation="silu", alpha=1.702)

    def relu_squared(self, out: Tensor, input: Tensor) -> None:
        """`max(x, 0) ** 2`, not gated."""
        self._activation(out, input, None, activation="relu2")

    def masked_situ_and_mul(
        self, out: Tensor, input: Tensor, expert_num_tokens: Tensor, beta: float = 1.0, linear_beta: float = -1.0
    ) -> None:
        """`situ_and_mul` on the first `expert_num_tokens` rows of each expert of `[experts, capacity, 2 * width]`."""
        self._activation(out, input, "first", counts=expert_num_tokens, **situ_options(beta, linear_beta))

    def masked_moe_activation(
        self,
        out: Tensor,
        input: Tensor,
        valid_token_counts: Tensor,
        activation: str,
        clamp_limit: float = 0.0,
        alpha: float = 1.0,
        beta: float = 0.0,
        situ_beta: float = 1.0,
        situ_linear_beta: float = -1.0,
    ) -> None:
        """The named activation on the first `valid_token_counts` rows of each expert. It ignores others' options."""
        forms: dict[str, tuple[str | None, dict[str, Any]]] = {
            **{name: ("first", {"activation": name}) for name in ("silu", "gelu", "gelu_tanh")},
            "situ": ("first", situ_options(situ_beta, situ_linear_beta)),
            "silu_with_clamp": ("first", _clamped(clamp_limit, alpha, beta)),
            "swigluoai_uninterleave": ("first", _clamped(clamp_limit, alpha, beta)),
            "swigluoai": ("interleaved", _clamped(clamp_limit, alpha, 1.0)),
            "swiglustep": ("first", {"activation": "swiglustep", "limit": clamp_limit}),
            **{f"{name}_no_mul": (None, {"activation": name}) for name in ("silu", "gelu", "gelu_tanh", "relu2")},
        }
        expect_choice("activation", activation, tuple(forms))
        gate, options = forms[activation]
        self._activation(out, input, gate, counts=torch.atleast_1d(valid_token_counts), **options)

    def _activation(self, out: Tensor, input: Tensor, gate: str | None, **options: Any) -> None:
        if input.ndim > MAX_AXES:
            expect("out", out, (*input.shape[:-1], input.shape[-1] // (2 if gate else 1)), (dtype_name(input),))
            for out_view, input_view in merge_leading(out, input):
                self._activation(out_view, input_view, gate, **options)
        elif gate:
            self.backend.gated_activation(input, gate=gate, out=out, **options)
        else:
            self.backend.activate(input, out=out, **options)


def _clamped(limit: float, alpha: float, beta: float) -> dict[str, Any]:
    return {"activation": "silu", "limit": None if limit == math.inf else limit, "alpha": alpha, "beta": beta}


def situ_options(beta: float, linear_beta: float) -> dict[str, Any]:
    """vLLM's two betas, as the options of `gated_activation`."""
    return {"activation": "situ", "alpha": beta, "limit": linear_beta if linear_beta > 0 else None}
