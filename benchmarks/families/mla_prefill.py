"""Latent attention's prefill, with its products: a first chunk, and one that has a context."""

import torch
from torch import Tensor

from gemel.interop.contracts.checks import Array

from ..frameworks import Framework
from ..peer import Call
from ..row import Row, normal

LATENT, PLAIN, ROPE, VALUE, PAGE_SIZE = 512, 128, 64, 128, 64


def plain_latent_prefill(
    f: Framework, q: Array, latent: Array, k_rope: Array, key_weight: Array, value_weight: Array, **context: Array
) -> Array:
    xp, rows = f.xp, f.xp.hstack([latent, k_rope])
    if "cache" in context:
        rows = xp.vstack([context["cache"][context["block_table"][0]].reshape(-1, LATENT + ROPE), rows])
    plain, v = (xp.einsum("tl,hdl->thd", rows[:, :LATENT], weight) for weight in (key_weight, value_weight))
    k = xp.concatenate([plain, xp.broadcast_to(rows[:, None, LATENT:], (*plain.shape[:2], ROPE))], 2)
    # The frameworks' fast attention wants values as wide as keys.
    return f.attend(q[None], k[None], xp.concatenate([v, v[..., :ROPE]], 2)[None])[0, ..., :VALUE]


def vllm_latent_prefill(
    q: Tensor,
    latent: Tensor,
    k_rope: Tensor,
    key_weight: Tensor,
    value_weight: Tensor,
    query_starts: Tensor,
    scale: float,
    **context: Tensor,
) -> Call:
    """cuBLAS, a join and FlashAttention-3 for the new tokens, and again after a gather for the context."""
    (tokens, heads, _), expansion = q.shape, torch.cat([key_weight, value_weight], 1).flatten(0, 1)

    def attend(latent: Tensor, rope: Tensor, key_starts: Tensor, causal: bool) -> list[Tensor]:
        plain, v = (latent @ expansion.T).view(len(latent), heads, -1).split([PLAIN, VALUE], 2)
        k = q.new_empty(len(latent), heads, PLAIN + ROPE)
        torch.ops._C.fused_kimi_k3_mla_kv_concat(plain, rope, k)
        return torch.ops._vllm_fa3_C.fwd(
            q, k, v, None, None, None, None, query_starts, key_starts, None, None, None, tokens, len(k), None,
            *[None] * 8, scale, causal, -1, -1, 0.0, True, None, 0, None, 0, None, 1, 0, None,
        )[:2]  # fmt: skip

    def call() -> Tensor:
        attended, lse = attend(latent, k_rope, query_starts, causal=True)
        if context:
            rows, starts = q.new_empty(context["context_rows"], LATENT + ROPE), context["context_starts"]
            torch.ops._C_cache_ops.cp_gather_cache(context["cache"], rows, context["block_table"], starts, 1, None)
            earlier = attend(rows[:, :LATENT], rows[:, LATENT:], starts, causal=False)
            torch.ops._C.merge_attn_states(attended, None, *earlier, attended, lse, None, None)
        return attended

    return call


def prefill(model: str, heads: int, tokens: int, context: int) -> Row:
    def build() -> dict[str, Tensor]:
        arrays = {
            "q": normal(tokens, heads, PLAIN + ROPE),
            "latent": normal(tokens, LATENT),
            "k_rope": normal(tokens, ROPE),
            "key_weight": normal(heads, PLAIN, LATENT) * LATENT**-0.5,
            "value_weight": normal(heads, VALUE, LATENT) * LATENT**-0.5,
            "query_starts": torch.tensor([0, tokens]).int(),
        }
        if context:
            arrays["cache"] = normal(context // PAGE_SIZE, PAGE_SIZE, LATENT + ROPE)
            arrays["block_table"] = torch.randperm(context // PAGE_SIZE).int()[None]
            arrays["context_starts"] = torch.tensor([0, context]).int()
        return arrays

    keys, per_pair = tokens + context, PLAIN + ROPE + VALUE
    return Row(
        "mla",
        "latent_prefill",
        f"{model}, {tokens} after {context}",
        build,
        2 * (tokens * heads * per_pair + keys * (LATENT + ROPE) + heads * (PLAIN + VALUE) * LATENT),
        plain_latent_prefill,
        vllm_latent_prefill,
        heads * (tokens * (tokens + 2 * context) * per_pair + 2 * keys * LATENT * (PLAIN + VALUE)),
        {"scale": (PLAIN + ROPE) ** -0.5} | ({"context_rows": context} if context else {}),
        max_calls=6,
        # JAX's cuDNN attention stops at heads of 128.
        without=("xla",),
    )


ROWS = [prefill("an eighth of DeepSeek-V3", 16, 8192, 0), prefill("an eighth of DeepSeek-V3", 16, 2048, 8192)]
