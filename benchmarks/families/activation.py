"""The activations."""

import torch
from torch import Tensor

from gemel.interop.contracts.checks import Array

from ..frameworks import Framework, halves
from ..peer import Call
from ..row import TOKENS, Row, normal


def plain_gated_activation(f: Framework, x: Array) -> Array:
    gate, up = (f.cast(half, f.xp.float32) for half in halves(x))
    return f.cast(gate / (1 + f.xp.exp(-gate)) * up, x.dtype)


def vllm_gated_activation(x: Tensor) -> Call:
    out = x.new_empty(len(x), x.shape[1] // 2)
    return lambda: torch.ops._C.silu_and_mul(out, x) or out


def activation(model: str, tokens: int, width: int) -> Row:
    shape = f"{model}, {tokens} x {width}"
    return Row(
        "activation",
        "gated_activation",
        shape,
        lambda: {"x": normal(tokens, 2 * width)},
        6 * tokens * width,
        plain_gated_activation,
        vllm_gated_activation,
    )


ROWS = [
    *(activation("Llama-3-8B", tokens, 14336) for tokens in TOKENS),
]
