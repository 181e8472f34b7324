"""Joining two results of attention. Bound by memory: a program takes several heads of one token."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ..interop.contracts import merging as contracts
from ..interop.formats import FP8
from .quantization import codes
from .targets import dispatch
from .targets.base import Block, Buffer, Program, Ref, Target, next_power_of_2
from .targets.exact import Exact

__all__ = ["merge_attention"]

# The elements of a GPU's tile: one 16-byte load of each side for each thread.
_TILE = 1024


def merge_attention(
    prefix: Array,
    prefix_lse: Array,
    suffix: Array,
    suffix_lse: Array,
    *,
    prefix_tokens: int | None = None,
    out_scale: Array | None = None,
    return_lse: bool = False,
    out: Array | None = None,
    out_lse: Array | None = None,
) -> Array | tuple[Array, Array]:
    """Join float `[tokens, heads, head_size]` by their float32 `[heads, tokens]` lses, into `out` and `out_lse`."""
    results = contracts.merge_attention(**locals())
    return dispatch(
        _merge_attention,
        results,
        *(prefix, prefix_lse, suffix, suffix_lse, out_scale),
        prefix_tokens=len(prefix) if prefix_tokens is None else int(prefix_tokens),
        return_lse=len(results) > 1,
    )


def _merge_attention(
    target: Target,
    prefix: Array,
    prefix_lse: Array,
    suffix: Array,
    suffix_lse: Array,
    out_scale: Array | None,
    *,
    prefix_tokens: int,
    return_lse: bool,
) -> list[Array | None]:
    tokens, heads, head_size = prefix.shape
    tile_heads = max(min(_TILE // next_power_of_2(head_size), heads) if target.is_gpu else heads, 1)
    tiles = max(pl.cdiv(heads, tile_heads), 1)

    def merge_attention_kernel(p: Program, out_scale: Ref | None, *refs: Ref) -> None:
        *sides, out, out_lse = refs
        prefix, suffix = (p.load(rows).astype(jnp.float32) for rows in sides[:2])
        # Spread over the padding too. Unmasked, a thread's copies are one value, and are loaded and weighed once.
        prefix_lse, suffix_lse = (p.load(logs, (tile_heads, prefix.shape[1])) for logs in sides[2:])
        scale = None if out_scale is None else jnp.full(prefix.shape, out_scale[0])
        merged, lse = _merged(prefix, prefix_lse, suffix, suffix_lse)
        if prefix_tokens < tokens:
            has_prefix = jnp.full(merged.shape, lax.div(p.ids[0], tiles)) < prefix_tokens
            merged, lse = jnp.where(has_prefix, merged, suffix), jnp.where(has_prefix, lse, suffix_lse)
        p.store(out, merged if scale is None else codes.result_in_fp8(Exact(target, p), merged, scale))
        if out_lse is not None:
            p.store(out_lse, lse)

    def place(program: Array, used: int) -> tuple[Array, Array]:
        # Past the tokens that are `used`, the last stands in. It is in a cache, so main memory is not read.
        token = lax.div(program, tiles)
        return token if used == tokens else jnp.minimum(token, max(used - 1, 0)), lax.rem(program, tiles)

    def heads_block(array: Buffer, used: int = tokens) -> Block:
        return Block(array, (None, tile_heads, array.shape[2]), lambda i, *_: (*place(i, used), 0))

    def lse_block(array: Buffer) -> Block:
        if not target.is_gpu:
            return heads_block(array)
        return Block(array, (tile_heads, 1), lambda i, *_: place(i, tokens)[::-1])

    if not target.is_gpu:  # A TPU's block cannot be one column of a matrix.
        prefix_lse, suffix_lse = prefix_lse.T[:, :, None], suffix_lse.T[:, :, None]
    merged, lse = target.launch(
        merge_attention_kernel,
        grid=(tokens * pl.cdiv(heads, tile_heads),),
        tile=(tile_heads, head_size),
        scalars=[None if out_scale is None else out_scale.reshape(1)],
        inputs=[heads_block(prefix, prefix_tokens), heads_block(suffix), lse_block(prefix_lse), lse_block(suffix_lse)],
        outputs=[
            heads_block(jax.ShapeDtypeStruct(prefix.shape, prefix.dtype if out_scale is None else jnp.uint8)),
            lse_block(jax.ShapeDtypeStruct(prefix_lse.shape, jnp.float32)) if return_lse else None,
        ],
    )
    return [merged if out_scale is None else merged.view(FP8), lse if target.is_gpu or lse is None else lse[..., 0].T]


def _merged(prefix: Array, prefix_lse: Array, suffix: Array, suffix_lse: Array) -> tuple[Array, Array]:
    """An empty side is dropped by a select: its weight of 0 would not clear a NaN."""
    no_prefix, no_suffix = jnp.abs(prefix_lse) == math.inf, jnp.abs(suffix_lse) == math.inf
    prefix_lse, suffix_lse = jnp.where(no_prefix, -math.inf, prefix_lse), jnp.where(no_suffix, -math.inf, suffix_lse)
    peak = jnp.maximum(jnp.maximum(prefix_lse, suffix_lse), -codes.LARGEST)
    prefix_weight, suffix_weight = jnp.exp(prefix_lse - peak), jnp.exp(suffix_lse - peak)
    total = prefix_weight + suffix_weight
    inverse = 1 / jnp.maximum(total, 1.0)
    prefix, suffix = jnp.where(no_prefix, 0.0, prefix), jnp.where(no_suffix, 0.0, suffix)
    return prefix * (prefix_weight * inverse) + suffix * (suffix_weight * inverse), peak + jnp.log(total)
