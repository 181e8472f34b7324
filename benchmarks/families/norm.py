"""The norms."""

import torch
from torch import Tensor

from gemel.interop.contracts.checks import Array

from ..frameworks import Framework
from ..peer import Call
from ..row import TOKENS, Row, normal

EPS = 1e-6


def normed(f: Framework, x: Array, weight: Array) -> Array:
    wide = f.cast(x, f.xp.float32)
    return wide * ((wide * wide).mean(axis=-1, keepdims=True) + EPS) ** -0.5 * weight


def plain_rms_norm(f: Framework, x: Array, weight: Array) -> Array:
    return f.cast(normed(f, x, weight), x.dtype)


def plain_add_rms_norm(f: Framework, x: Array, residual: Array, weight: Array) -> tuple[Array, Array]:
    total = x + residual
    return plain_rms_norm(f, total, weight), f.put(residual, ..., total)


def vllm_rms_norm(x: Tensor, weight: Tensor) -> Call:
    out = torch.empty_like(x)
    return lambda: torch.ops._C.rms_norm(out, x, weight, EPS) or out


def vllm_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> Call:
    return lambda: torch.ops._C.fused_add_rms_norm(x, residual, weight, EPS) or (x, residual)


def norm(model: str, tokens: int, width: int, *, residual: bool) -> Row:
    def build() -> dict[str, Tensor]:
        arrays = {"x": normal(tokens, width), "weight": normal(width)}
        return arrays | ({"residual": normal(tokens, width)} if residual else {})

    shape, moved = f"{model}, {tokens} x {width}", (8 if residual else 4) * tokens * width + 2 * width
    if residual:
        return Row("norm", "add_rms_norm", shape, build, moved, plain_add_rms_norm, vllm_add_rms_norm)
    return Row("norm", "rms_norm", shape, build, moved, plain_rms_norm, vllm_rms_norm)


ROWS = [
    *(norm("Llama-3-8B", tokens, 4096, residual=False) for tokens in TOKENS),
    *(norm("DeepSeek-V3", tokens, 7168, residual=False) for tokens in TOKENS),
    *(norm("Llama-3-8B", tokens, 4096, residual=True) for tokens in TOKENS),
]
