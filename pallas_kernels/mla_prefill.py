"""Latent attention's prefill: other kernels, around XLA's product."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..interop.contracts import mla_prefill as contracts
from ..interop.mla_prefill import Pieces, prefill
from .attention import ragged_attention
from .latent_cache import gather_latent_cache, join_heads
from .merging import merge_attention
from .targets import ahead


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
    arguments = locals()
    contracts.latent_prefill(**arguments)
    return ahead.run(_prefill, **arguments)


def _linear(x: Array, weight: Array) -> Array:
    # Left to itself, a GPU rounds float32 operands to TF32.
    return lax.dot_general(x, weight, (((1,), (1,)), ((), ())), "highest" if x.dtype == jnp.float32 else "default")


_PIECES = Pieces(
    gather_latent_cache, join_heads, ragged_attention, merge_attention, _linear, functools.partial(lax.fori_loop, 0)
)
_prefill = jax.jit(
    functools.partial(prefill, _PIECES), static_argnames=("scale", "context_rows", "chunk_rows", "record", "return_lse")
)
