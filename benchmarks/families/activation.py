"""The activations."""

import math
from collections.abc import Callable
from typing import Any

import torch
from jax.scipy.special import erf
from torch import Tensor

from gemel.interop.contracts.checks import Array

from ..frameworks import Framework, halves
from ..peer import Call
from ..row import TOKENS, Row, normal

GPT_OSS = {"gate": "interleaved", "limit": 7.0, "alpha": 1.702, "beta": 1.0}
KIMI_K3 = {"activation": "situ", "alpha": 4.0, "limit": 25.0}


def plain_activate(f: Framework, x: Array, activation: str = "silu", alpha: float = 1.0) -> Array:
    xp, gate = f.xp, f.cast(x, f.xp.float32)
    match activation:
        case "gelu":
            result = gate * (1 + (torch.erf if xp is torch else erf)(gate / math.sqrt(2))) / 2
        case "gelu_tanh":
            result = gate * (1 + xp.tanh(math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3))) / 2
        case "situ":
            result = alpha * xp.tanh(gate / alpha) / (1 + xp.exp(-gate))
        case _:
            result = gate / (1 + xp.exp(-alpha * gate))
    return f.cast(result, x.dtype)


def plain_gated_activation(
    f: Framework,
    x: Array,
    activation: str = "silu",
    gate: str = "first",
    limit: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    counts: Array | None = None,
    out: Array | None = None,
) -> Array:
    xp = f.xp
    g, up = (f.cast(part, xp.float32) for part in (halves(x) if gate == "first" else (x[..., ::2], x[..., 1::2])))
    if limit is not None and activation == "situ":
        up = limit * xp.tanh(up / limit)
    elif limit is not None:
        g, up = xp.clip(g, max=limit), xp.clip(up, -limit, limit) + beta
    result = f.cast(plain_activate(f, g, activation, alpha) * up, x.dtype)
    if counts is None:
        return result
    return xp.where((f.arange(x.shape[1], x) < counts[:, None])[:, :, None], result, out)


def vllm_op(name: str, *options: float) -> Callable[..., Call]:
    def peer(x: Tensor, **_: Any) -> Call:
        op, out = getattr(torch.ops._C, name), x.new_empty(len(x), x.shape[1] // (2 if "mul" in name else 1))
        return lambda: op(out, x, *options) or out

    return peer


def vllm_masked_silu(x: Tensor, counts: Tensor, out: Tensor) -> Call:
    return lambda: torch.ops._C.masked_moe_activation(out, x, counts, "silu") or out


def gated(model: str, tokens: int, width: int, peer: Callable[..., Call], form: str = "", **options: Any) -> Row:
    return Row(
        "activation",
        "gated_activation",
        f"{model}, {tokens} x {width}{form and ', '}{form}",
        lambda: {"x": normal(tokens, 2 * width)},
        6 * tokens * width,
        plain_gated_activation,
        peer,
        options=options,
    )


def masked(model: str, experts: int, capacity: int, width: int) -> Row:
    """The experts hold from no rows to half their capacity."""
    counts = [expert * capacity // (2 * experts) for expert in range(experts)]
    return Row(
        "activation",
        "gated_activation",
        f"{model}, {sum(counts)} of {experts} x {capacity} x {width}",
        lambda: {
            "x": normal(experts, capacity, 2 * width),
            "counts": torch.tensor(counts, dtype=torch.int32),
            "out": normal(experts, capacity, width),
        },
        6 * sum(counts) * width,
        plain_gated_activation,
        vllm_masked_silu,
        max_calls=12,
    )


def not_gated(model: str, tokens: int, width: int) -> Row:
    return Row(
        "activation",
        "activate",
        f"{model}, {tokens} x {width}, gelu_tanh",
        lambda: {"x": normal(tokens, width)},
        4 * tokens * width,
        plain_activate,
        vllm_op("gelu_new"),
        options={"activation": "gelu_tanh"},
    )


ROWS = [
    *(gated("Llama-3-8B", tokens, 14336, vllm_op("silu_and_mul")) for tokens in TOKENS),
    gated("Gemma-2-9B", 1, 14336, vllm_op("gelu_tanh_and_mul"), "gelu_tanh", activation="gelu_tanh"),
    gated("Gemma-7B", 64, 24576, vllm_op("gelu_and_mul"), "gelu", activation="gelu"),
    gated("gpt-oss", 8192, 2880, vllm_op("swigluoai_and_mul", 1.702, 7.0), "interleaved", **GPT_OSS),
    *(gated("Kimi-K3", tokens, 3072, vllm_op("situ_and_mul", 4.0, 25.0), "situ", **KIMI_K3) for tokens in (1, 8192)),
    masked("DeepSeek-V3", 32, 256, 2048),
    *(not_gated("Phi-2", tokens, 10240) for tokens in (64, 8192)),
]
