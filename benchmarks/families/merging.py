"""Joining attention over a cached context with attention over the new tokens."""

import torch
from torch import Tensor

from gemel.interop.contracts.checks import Array

from ..frameworks import Framework
from ..peer import Call
from ..row import TOKENS, Row, normal


def plain_merge_attention(
    f: Framework, prefix: Array, prefix_lse: Array, suffix: Array, suffix_lse: Array, return_lse: bool
) -> tuple[Array, Array]:
    lse = f.xp.logaddexp(prefix_lse, suffix_lse)
    prefix_share, suffix_share = (f.xp.exp(side - lse).T[:, :, None] for side in (prefix_lse, suffix_lse))
    return f.cast(prefix * prefix_share + suffix * suffix_share, prefix.dtype), lse


def vllm_merge_attention(
    prefix: Tensor, prefix_lse: Tensor, suffix: Tensor, suffix_lse: Tensor, return_lse: bool
) -> Call:
    results = torch.empty_like(prefix), torch.empty_like(prefix_lse)
    arguments = *results, prefix, prefix_lse, suffix, suffix_lse, None, None
    return lambda: torch.ops._C.merge_attn_states(*arguments) or results


def merged(model: str, tokens: int, heads: int, head_size: int) -> Row:
    def build() -> dict[str, Tensor]:
        sides = {side: normal(tokens, heads, head_size) for side in ("prefix", "suffix")}
        return sides | {f"{side}_lse": torch.randn(heads, tokens) for side in sides}

    return Row(
        "merging",
        "merge_attention",
        f"{model}, {tokens} x {heads} x {head_size}",
        build,
        3 * tokens * heads * (2 * head_size + 4),
        plain_merge_attention,
        vllm_merge_attention,
        options={"return_lse": True},
    )


ROWS = [*(merged("Llama-3-8B", tokens, 32, 128) for tokens in TOKENS), merged("DeepSeek-V3", 512, 128, 128)]
