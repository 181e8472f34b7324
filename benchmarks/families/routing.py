"""The router. No two experts or groups come close to a tie, so every correct contender gives the same ids."""

import math
from typing import Any

import torch
from torch import Tensor

from gemel.interop.contracts.checks import Array

from ..frameworks import Framework
from ..peer import Call
from ..row import TOKENS, Row


def plain_route(
    f: Framework,
    logits: Array,
    top_k: int,
    scoring: str,
    renormalize: bool,
    bias: Array | None = None,
    groups: int = 1,
    kept_groups: int = 1,
    scale: float = 1.0,
) -> tuple[Array, Array]:
    xp, x = f.xp, f.cast(logits, f.xp.float32)
    if scoring == "softmax":
        powers = xp.exp(x - xp.amax(x, 1)[:, None])
        scores = powers / powers.sum(1)[:, None]
    else:
        scores = 1 / (1 + xp.exp(-x)) if scoring == "sigmoid" else xp.sqrt(xp.log1p(xp.exp(x)))
    merits = scores if bias is None else scores + bias
    if kept_groups < groups:
        members = merits.reshape(len(x), groups, -1)
        group_scores = f.top_k(members, 2)[0].sum(2)
        kept = group_scores >= f.top_k(group_scores, kept_groups)[0][:, -1:]
        merits = xp.where(kept[:, :, None], members, -math.inf).reshape(x.shape)
    ids = f.top_k(merits, top_k)[1]
    weights = f.take(scores, ids)
    return scale * (weights / weights.sum(1)[:, None] if renormalize else weights), f.cast(ids, xp.int32)


def vllm_route(
    logits: Tensor,
    top_k: int,
    scoring: str,
    renormalize: bool,
    bias: Tensor | None = None,
    groups: int | None = None,
    kept_groups: int | None = None,
    scale: float = 1.0,
) -> Call:
    ops = torch.ops._moe_C
    if groups:
        return lambda: ops.grouped_topk(logits, groups, kept_groups, top_k, renormalize, scale, bias, 1)
    weights, ids, places = (
        logits.new_empty(len(logits), top_k, dtype=dtype) for dtype in (torch.float32, torch.int32, torch.int32)
    )
    rest = {"softmax": (bias, None), "sigmoid": (bias, scale, None), "softplus_sqrt": (scale, bias, None, None, None)}
    op = getattr(ops, f"topk_{scoring}")
    return lambda: op(weights, ids, places, logits, renormalize, *rest[scoring]) or (weights, ids)


def distinct_logits(tokens: int, experts: int) -> dict[str, Tensor]:
    """Even steps from -4 to 4, shuffled. bfloat16 holds them exactly, for a power of two up to 512."""
    return {"logits": (torch.rand(tokens, experts).argsort() * (8 / experts) - 4).bfloat16()}


def distinct_merits(tokens: int, experts: int, groups: int, scoring: str) -> dict[str, Tensor]:
    """Float32 logits whose biased scores are even steps, shuffled. Each group's are offset, so that no sums tie."""
    offsets = torch.arange(experts) // (experts // groups) / (4 * groups)
    bias = 0.2 * torch.rand(experts) - 0.1
    scores = 0.15 + 0.7 * (torch.rand(tokens, experts).argsort() + offsets) / experts - bias
    return {"logits": scores.logit() if scoring == "sigmoid" else scores.square().expm1().log(), "bias": bias}


def router(
    model: str, tokens: int, experts: int, top_k: int, scoring: str, *, biased: bool = False, **rest: Any
) -> Row:
    def build() -> dict[str, Tensor]:
        if biased:
            return distinct_merits(tokens, experts, rest.get("groups", 1), scoring)
        return distinct_logits(tokens, experts)

    return Row(
        "routing",
        "route",
        f"{model}, {tokens} x {experts}, top {top_k} by {scoring}",
        build,
        tokens * (experts * (4 if biased else 2) + 8 * top_k),
        plain_route,
        vllm_route,
        options={"top_k": top_k, "scoring": scoring, "renormalize": True, **rest},
        label="route, in groups" if "groups" in rest else None,
    )


ROWS = [
    *(router("Qwen3-30B-A3B", tokens, 128, 8, "softmax") for tokens in TOKENS),
    *(router("DBRX", tokens, 16, 4, "softmax") for tokens in (64, 8192)),
    *(router("many experts", tokens, 512, 3, "sigmoid") for tokens in (1, 64)),
    *(router("DeepSeek-V4", tokens, 256, 6, "softplus_sqrt", biased=True, scale=1.5) for tokens in (1, 8192)),
    *(
        router(model, tokens, experts, 8, "sigmoid", biased=True, groups=groups, kept_groups=kept, scale=scale)
        for model, experts, groups, kept, scale in (("DeepSeek-V3", 256, 8, 4, 2.5), ("Kimi-K2", 384, 1, 1, 2.827))
        for tokens in TOKENS
    ),
]
