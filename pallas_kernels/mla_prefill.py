"""Latent attention's prefill: other kernels, around XLA's product."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..interop.contracts import mla_prefill as contracts
from ..interop.plans.mla_prefill import Context, Heads, Pieces, add_context, attend
from .attention import ragged_attention
from .latent_cache.gather import gather_latent_cache
from .latent_cache.writes import join_heads
from .merging import merge_attention
from .targets import ahead

__all__ = ["latent_prefill"]


def latent_prefill(
    q: Array,
    latent: Array,
    k_rope: Array,
    key_weight: Array,
    value_weight: Array,
    query_starts: Array,
    *,
    scale: float,
    cache: Array | None = None,
    block_table: Array | None = None,
    context_starts: Array | None = None,
    context_rows: int | None = None,
    chunk_rows: int = contracts.CHUNK_ROWS,
    record: str | None = None,
    cache_scale: Array | None = None,
    return_lse: bool = False,
) -> Array | tuple[Array, Array]:
    """Attend from `[tokens, heads, head_size]` to new and cached latents, expanded by head. Overwrites nothing."""
    contracts.latent_prefill(**locals())
    heads = Heads(q, key_weight, value_weight, query_starts)
    context = Context(cache, block_table, context_starts, cache_scale)
    attended = ahead.run(_attend, heads, latent, k_rope, query_starts, scale=scale, causal=True)
    if context_rows and 0 not in context.block_table.shape:
        attended = ahead.run(
            _add_context, heads, attended, context, scale=scale, rows=context_rows, chunk_rows=chunk_rows, record=record
        )
    return attended if return_lse else attended[0]


def _linear(x: Array, weight: Array) -> Array:
    # XLA would merge the two products of one input, and then copy their results apart.
    x, weight = lax.optimization_barrier((x, weight))
    # Left to itself, a GPU rounds float32 operands to TF32.
    return lax.dot_general(x, weight, (((1,), (1,)), ((), ())), "highest" if x.dtype == jnp.float32 else "default")


_PIECES = Pieces(
    gather_latent_cache, join_heads, ragged_attention, merge_attention, _linear, functools.partial(lax.fori_loop, 0)
)
# Two programs, so that calls with a context and without share the first.
_attend = jax.jit(functools.partial(attend, _PIECES), static_argnames=("scale", "causal"))
_add_context = jax.jit(
    functools.partial(add_context, _PIECES), static_argnames=("scale", "rows", "chunk_rows", "record")
)
