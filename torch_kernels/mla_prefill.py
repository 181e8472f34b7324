"""Latent attention's prefill: other kernels, around torch's product."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..interop.contracts import mla_prefill as contracts
from ..interop.mla_prefill import Attended, Pieces, prefill
from .attention import ragged_attention
from .latent_cache import gather_latent_cache, join_heads
from .merging import merge_attention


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
    arguments = locals()
    contracts.latent_prefill(**arguments)
    return prefill(_PIECES, **arguments)


def _repeat(times: int, step: Callable[[int, Attended], Attended], attended: Attended) -> Attended:
    for turn in range(times):
        attended = step(turn, attended)
    return attended


_PIECES = Pieces(
    gather_latent_cache, join_heads, ragged_attention, merge_attention, torch.nn.functional.linear, _repeat
)
