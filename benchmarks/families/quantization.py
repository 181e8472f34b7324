"""The quantizers, alone and fused."""

from typing import Any

import torch
from torch import Tensor

from gemel.interop.contracts import Ops
from gemel.interop.contracts.checks import Array
from gemel.interop.formats import parse

from ..frameworks import Framework
from ..peer import Call
from ..row import TOKENS, Row, normal
from .activation import plain_gated_activation
from .norm import EPS, plain_add_rms_norm, plain_rms_norm

# The contenders round in different places, which flips some codes. Sums of this many values hide only that.
_RUN = 256


def plain_quantize(f: Framework, x: Array, format: str, scales: Array | None = None) -> tuple[Array, Array]:
    xp, form = f.xp, parse(format)
    top, groups = form.element.limits[1], f.cast(x, xp.float32).reshape(len(x), -1, form.columns or x.shape[1])
    scales = xp.amax(xp.abs(groups), 2) / top if scales is None else scales
    scaled = xp.clip(groups / scales[:, :, None], -top, top).reshape(x.shape)
    return f.cast(scaled if form.element.kind == "fp8" else xp.round(scaled), getattr(xp, form.element.dtype)), scales


def plain_norm_and_quantize(
    f: Framework, x: Array, weight: Array, format: str, residual: Array | None = None
) -> tuple[Array, ...]:
    if residual is None:
        return plain_quantize(f, plain_rms_norm(f, x, weight), format)
    normed, residual = plain_add_rms_norm(f, x, residual, weight)
    return *plain_quantize(f, normed, format), residual


def plain_activate_and_quantize(f: Framework, x: Array, format: str, scales: Array | None = None) -> tuple[Array, ...]:
    return _computed(*plain_quantize(f, plain_gated_activation(f, x), format, scales), static=scales is not None)


def vllm_quantize(x: Tensor, format: str) -> Call:
    ops, (out, new) = torch.ops._C, _buffers(x, x.shape[1], format)
    op, *arguments = {
        "fp8:row": (ops.dynamic_per_token_scaled_fp8_quant, out, x, new, None),
        "int8:row": (ops.dynamic_scaled_int8_quant, out, x, new, None),
        "fp8:128": (ops.per_token_group_fp8_quant, x, out, new, 128, 1e-10, -448.0, 448.0, False, False, False),
    }[format]
    return lambda: op(*arguments) or (out, new)


def vllm_norm_and_quantize(x: Tensor, weight: Tensor, format: str, residual: Tensor | None = None) -> Call:
    ops, (out, scales) = torch.ops._C, _buffers(x, x.shape[1], format)
    arguments = out, x, weight, scales, EPS, None, residual
    results = (out, scales) if residual is None else (out, scales, residual)
    if format == "fp8:row":
        return lambda: ops.rms_norm_dynamic_per_token_quant(*arguments) or results
    return lambda: ops.rms_norm_per_block_quant(*arguments, 128, False) or results


def vllm_activate_and_quantize(x: Tensor, format: str, scales: Tensor | None = None) -> Call:
    ops, (out, new) = torch.ops._C, _buffers(x, x.shape[1] // 2, format)
    if scales is not None:
        return lambda: ops.silu_and_mul_quant(out, x, scales) or (out,)
    return lambda: ops.silu_and_mul_per_block_quant(out, x, new, 128, None, False) or (out, new)


def _computed(codes: Array, scales: Array, *_: Array, static: bool) -> tuple[Array, ...]:
    """Given scales are left out. To return an argument, XLA would launch a copy that a model does not need."""
    return (codes,) if static else (codes, scales)


def _buffers(x: Tensor, width: int, format: str) -> tuple[Tensor, Tensor]:
    form = parse(format)
    codes = x.new_empty(len(x), width, dtype=getattr(torch, form.element.dtype))
    return codes, x.new_empty(form.scales_shape(len(x), width), dtype=torch.float32)


def _decoded(results: list[Tensor]) -> list[Tensor]:
    """The sums of the positive and of the negative values in each run of columns, and any residual."""
    codes, scales, *residual = results if len(results) > 1 else (*results, torch.ones(1, 1, device=results[0].device))
    values = (codes.float().view(len(codes), scales.shape[1], -1) * scales[:, :, None]).view(-1, _RUN)
    return [values.clamp(min=0).sum(1), values.clamp(max=0).sum(1), *residual]


def quantizer(op: str, model: str, tokens: int, width: int, format: str, *, residual: bool = False) -> Row:
    parts = 2 if op == "activate_and_quantize" else 1

    def build() -> dict[str, Tensor]:
        arrays = {"x": normal(tokens, parts * width)}
        if op == "norm_and_quantize":
            arrays["weight"] = normal(width)
        if residual:
            arrays["residual"] = normal(tokens, width)
        return arrays | ({"scales": torch.full((1, 1), 0.05)} if format == "fp8:tensor" else {})

    def codes_and_scales(backend: Ops, **arguments: Any) -> Any:
        return _computed(*getattr(backend, op)(**arguments), static="scales" in arguments)

    plain, peer = {
        "quantize": (plain_quantize, vllm_quantize),
        "norm_and_quantize": (plain_norm_and_quantize, vllm_norm_and_quantize),
        "activate_and_quantize": (plain_activate_and_quantize, vllm_activate_and_quantize),
    }[op]
    down, across = parse(format).scales_shape(tokens, width)
    return Row(
        "quantization",
        op,
        f"{model}, {tokens} x {width}, {format}{', residual' if residual else ''}",
        build,
        (2 * parts + 1 + 4 * residual) * tokens * width + 4 * down * across + 2 * width * (op == "norm_and_quantize"),
        plain,  # type: ignore[arg-type]
        peer,  # type: ignore[arg-type]
        options={"format": format},
        composed=None if residual else codes_and_scales,
        settled=_decoded,
    )


ROWS = [
    *(quantizer("quantize", "Llama-3-8B", tokens, 4096, "fp8:row") for tokens in TOKENS),
    *(quantizer("quantize", "DeepSeek-V3", tokens, 7168, "fp8:128") for tokens in TOKENS),
    quantizer("quantize", "Llama-3-8B", 8192, 4096, "int8:row"),
    *(quantizer("norm_and_quantize", "DeepSeek-V3", tokens, 7168, "fp8:128") for tokens in TOKENS),
    *(quantizer("norm_and_quantize", "Llama-3-8B", tokens, 4096, "fp8:row", residual=True) for tokens in (1, 8192)),
    *(quantizer("activate_and_quantize", "DeepSeek-V3", tokens, 18432, "fp8:128") for tokens in TOKENS),
    quantizer("activate_and_quantize", "Llama-3-8B", 64, 14336, "fp8:tensor"),
]
