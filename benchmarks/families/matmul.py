"""The products for a few rows, and for groups of rows."""

from typing import Any

import torch
from torch import Tensor

from gemel.interop.contracts.checks import Array

from ..frameworks import Framework
from ..peer import Call
from ..row import Row, normal


def plain_skinny_matmul(f: Framework, x: Array, weight: Array) -> Array:
    return f.linear(f.cast(x, weight.dtype), weight)


def plain_grouped_matmul(f: Framework, x: Array, weight: Array, offsets: Array, **_: Array) -> Array:
    return f.grouped_matmul(x, weight, offsets[1:])


def vllm_skinny_matmul(x: Tensor, weight: Tensor) -> Call:
    out = weight.new_empty(len(x), len(weight))
    if weight.dtype == torch.float32:
        return lambda: torch.ops._C.fp32_router_gemm(out, x, weight) or out
    return lambda: torch.ops._C.dsv3_fused_a_gemm(out, x, weight.T, True) or out


def skinny(model: str, rows: int, outputs: int, inputs: int, dtype: torch.dtype, *, in_vllm: bool = True) -> Row:
    def build() -> dict[str, Tensor]:
        return {"x": normal(rows, inputs), "weight": torch.randn(outputs, inputs, dtype=dtype)}

    shape, moved = f"{model}, {rows} x {inputs} to {outputs}", inputs * (dtype.itemsize * outputs + 2 * rows)
    peer = vllm_skinny_matmul if in_vllm else None
    return Row("matmul", "skinny_matmul", shape, build, moved, plain_skinny_matmul, peer, 2 * rows * outputs * inputs)


def grouped(model: str, tokens: int, top_k: int, groups: int, outputs: int, inputs: int) -> Row:
    rows = tokens * top_k

    def build() -> dict[str, Tensor]:
        counts = torch.bincount(chosen_experts(tokens, top_k, groups).flatten(), minlength=groups)
        offsets = torch.cat([counts.new_zeros(1), counts.cumsum(0)]).int()
        arrays = {"x": normal(rows, inputs), "weight": normal(groups, outputs, inputs), "offsets": offsets}
        return arrays | {"out": normal(rows, outputs)}

    moved = 2 * (experts_hit(tokens, top_k, groups) * outputs * inputs + rows * (outputs + inputs))
    shape, flops = f"{model}, {rows} x {inputs} to {outputs}", 2 * rows * outputs * inputs
    return Row(
        "matmul",
        "grouped_matmul",
        shape,
        build,
        moved,
        plain_grouped_matmul,
        None,
        flops,
        **grouped_limits(groups, rows, inputs),
    )


def grouped_limits(groups: int, rows: int, width: int) -> dict[str, Any]:
    """A row's settings. On a GPU, XLA's `ragged_dot` makes a masked copy of all the rows for each group."""
    return {"max_calls": 6, "without": ("xla",) if 2 * groups * rows * width > 2**34 else ()}


def experts_hit(tokens: int, top_k: int, experts: int) -> int:
    """How many experts uniform routing reaches, on average."""
    return round(experts * (1 - (1 - top_k / experts) ** tokens))


def chosen_experts(tokens: int, top_k: int, experts: int) -> Tensor:
    """Uniform ids `[tokens, top_k]` that reach exactly `experts_hit` experts, so that a row's bytes are known."""
    while True:
        ids = torch.rand(tokens, experts).topk(top_k).indices.int()
        if len(ids.unique()) == experts_hit(tokens, top_k, experts):
            return ids


ROWS = [
    *(skinny("DeepSeek-V3's latents", rows, 2112, 7168, torch.bfloat16) for rows in (1, 16)),
    *(skinny("MiniMax-M2's float32 router", rows, 256, 3072, torch.float32) for rows in (1, 32)),
    *(skinny("Qwen3-30B-A3B's router", rows, 128, 2048, torch.bfloat16, in_vllm=False) for rows in (1, 64)),
    *(grouped("Qwen3-30B-A3B", tokens, 8, 128, 1536, 2048) for tokens in (1, 64, 8192)),
]
