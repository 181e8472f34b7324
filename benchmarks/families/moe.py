"""The expert layer."""

import torch
import triton.language as tl
from torch import Tensor

from gemel.interop.contracts.checks import Array

from .. import peer
from ..frameworks import Framework, halves
from ..row import TOKENS, Row, normal
from .matmul import chosen_experts, experts_hit, grouped_limits


def plain_layer(f: Framework, x: Array, w1: Array, w2: Array, weights: Array, ids: Array) -> Array:
    """Sort the routes, run the framework's grouped product twice, and undo the sort."""
    xp, flat = f.xp, ids.reshape(-1)
    order = xp.argsort(flat)
    ends = f.cast(xp.searchsorted(flat[order], f.arange(len(w1), x), side="right"), xp.int32)
    gate, up = (f.cast(half, xp.float32) for half in halves(f.grouped_matmul(x[order // ids.shape[1]], w1, ends)))
    results = f.grouped_matmul(f.cast(gate / (1 + xp.exp(-gate)) * up, x.dtype), w2, ends)
    places = f.put(xp.zeros_like(flat), order, f.arange(len(flat), x))
    return f.cast((results[places].reshape(*ids.shape, -1) * weights[:, :, None]).sum(axis=1), x.dtype)


def vllm_layer(x: Tensor, w1: Tensor, w2: Tensor, weights: Tensor, ids: Tensor) -> peer.Call:
    """vLLM's Triton expert kernel with its settings for this card, between its CUDA alignment, activation and sum."""
    (tokens, top_k), (experts, hidden, inner) = ids.shape, w2.shape
    vllm = peer.module("model_executor.layers.fused_moe.fused_moe")
    config = vllm.try_get_optimal_moe_config(w1.shape, w2.shape, top_k, None, tokens)
    gate_up, results = (x.new_empty(tokens, top_k, width) for width in (2 * inner, hidden))
    activated, out = x.new_empty(tokens * top_k, inner), torch.empty_like(x)
    unquantized = (config, tl.bfloat16, False, False, False, False, False)

    def call() -> Tensor:
        blocks = vllm._prepare_expert_assignment(ids, config, tokens, top_k, experts, None)
        multiply = vllm.invoke_fused_moe_triton_kernel
        multiply(x, w1, gate_up, None, None, weights, *blocks, False, top_k, *unquantized)
        torch.ops._C.silu_and_mul(activated, gate_up.flatten(0, 1))
        multiply(activated, w2, results, None, None, weights, *blocks, True, 1, *unquantized)
        torch.ops._moe_C.moe_sum(results, out)
        return out

    return call


def layer(model: str, tokens: int, top_k: int, experts: int, hidden: int, inner: int) -> Row:
    def build() -> dict[str, Tensor]:
        return {
            "x": normal(tokens, hidden),
            "w1": normal(experts, 2 * inner, hidden).mul_(hidden**-0.5),
            "w2": normal(experts, hidden, inner).mul_(inner**-0.5),
            "weights": torch.randn(tokens, top_k).softmax(1),
            "ids": chosen_experts(tokens, top_k, experts),
        }

    moved = 2 * hidden * (3 * inner * experts_hit(tokens, top_k, experts) + 2 * tokens)
    flops, label = 6 * tokens * top_k * hidden * inner, "experts, prefill" if tokens > 256 else "experts, decode"
    shape, limits = f"{model}, {tokens} tokens", grouped_limits(experts, tokens * top_k, max(hidden, inner))
    return Row("moe", "fused_experts", shape, build, moved, plain_layer, vllm_layer, flops, label=label, **limits)


ROWS = [
    *(layer("Qwen3-30B-A3B", tokens, 8, 128, 2048, 768) for tokens in TOKENS),
    *(layer("Mixtral-8x7B", tokens, 2, 8, 4096, 14336) for tokens in TOKENS),
    *(layer("an eighth of DeepSeek-V3", tokens, 8, 256, 7168, 256) for tokens in TOKENS),
]
