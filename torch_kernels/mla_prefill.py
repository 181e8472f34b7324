"""Latent attention's prefill: other kernels, around torch's product."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..interop.contracts import mla_prefill as contracts
from ..interop.plans.mla_prefill import Attended, Context, Heads, Pieces, add_context, attend
from ..interop.replay import replayed
from .attention import ragged_attention
from .latent_cache.gather import gather_latent_cache
from .latent_cache.writes import join_heads
from .merging import merge_attention

__all__ = ["latent_prefill"]


@replayed
def latent_prefill(
    q: Tensor,
    latent: Tensor,
    k_rope: Tensor,
    key_weight: Tensor,
    value_weight: Tensor,
    query_starts: Tensor,
    *,
    scale: float,
    cache: Tensor | None = None,
    block_table: Tensor | None = None,
    context_starts: Tensor | None = None,
    context_rows: int | None = None,
    chunk_rows: int = contracts.CHUNK_ROWS,
    record: str | None = None,
    cache_scale: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attend from `[tokens, heads, head_size]` to new and cached latents, expanded by head. Overwrites nothing."""
    contracts.latent_prefill(
        q, latent, k_rope, key_weight, value_weight, query_starts, scale=scale, cache=cache, block_table=block_table,
        context_starts=context_starts, context_rows=context_rows, chunk_rows=chunk_rows, record=record,
        cache_scale=cache_scale, return_lse=return_lse,
    )  # fmt: skip
    heads = Heads(q, key_weight, value_weight, query_starts)
    context = Context(cache, block_table, context_starts, cache_scale)
    attended = attend(_PIECES, heads, latent, k_rope, query_starts, scale=scale, causal=True)
    if context_rows and 0 not in context.block_table.shape:
        attended = add_context(
            _PIECES, heads, attended, context, scale=scale, rows=context_rows, chunk_rows=chunk_rows, record=record
        )
    return attended if return_lse else attended[0]


def _repeat(times: int, step: Callable[[int, Attended], Attended], attended: Attended) -> Attended:
    for turn in range(times):
        attended = step(turn, attended)
    return attended


_PIECES = Pieces(
    gather_latent_cache, join_heads, ragged_attention, merge_attention, torch.nn.functional.linear, _repeat
)
