"""What a user has without Gemel: the ops in plain array code, for XLA and for `torch.compile`.

They cover the options that the rows use and no more. Run eagerly in torch, they also judge every contender's result.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
from torch.nn.attention.bias import causal_lower_right

from gemel.interop.contracts.cache import CacheShape, Layout, in_layout
from gemel.interop.contracts.checks import Array


class Framework(NamedTuple):
    """An array module, and the few operations that the two spell differently."""

    xp: Any
    cast: Callable[[Array, Any], Array]
    put: Callable[[Array, Any, Array], Array]
    take: Callable[[Array, Array], Array]
    attend: Callable[[Array, Array, Array], Array]


def _torch_put(array: Array, index: Any, values: Array) -> Array:
    array[index] = values
    return array


def _torch_attend(q: Array, k: Array, v: Array) -> Array:
    queries, keys = q.shape[1], k.shape[1]
    mask = causal_lower_right(queries, keys) if 1 < queries < keys else None
    heads_first = (array.transpose(1, 2) for array in (q, k, v))
    attention = torch.nn.functional.scaled_dot_product_attention
    return attention(*heads_first, attn_mask=mask, is_causal=queries == keys, enable_gqa=True).transpose(1, 2)


def _jax_attend(q: Array, k: Array, v: Array) -> Array:
    queries, keys = q.shape[1], k.shape[1]
    if queries == keys:
        return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")
    return jax.nn.dot_product_attention(q, k, v, mask=jnp.tri(queries, keys, keys - queries, dtype=bool))


TORCH = Framework(
    torch,
    cast=torch.Tensor.to,
    put=_torch_put,
    take=lambda array, columns: array.gather(1, columns),
    attend=_torch_attend,
)
JAX = Framework(
    jnp,
    cast=jnp.astype,
    put=lambda array, index, values: array.at[index].set(values),
    take=lambda array, columns: jnp.take_along_axis(array, columns, 1),
    attend=_jax_attend,
)


def rms_norm(f: Framework, x: Array, weight: Array) -> Array:
    return f.cast(_normed(f, x, weight), x.dtype)


def add_rms_norm(f: Framework, x: Array, residual: Array, weight: Array) -> tuple[Array, Array]:
    total = x + residual
    return rms_norm(f, total, weight), f.put(residual, ..., total)


def gated_activation(f: Framework, x: Array) -> Array:
    gate, up = (f.cast(half, f.xp.float32) for half in _halves(x))
    return f.cast(gate / (1 + f.xp.exp(-gate)) * up, x.dtype)


def apply_rope(f: Framework, q: Array, k: Array, positions: Array, table: Array, interleaved: bool) -> list[Array]:
    return [f.put(heads, ..., _rotated(f, heads, table[positions], interleaved)) for heads in (q, k)]


def qk_norm_rope(
    f: Framework,
    qkv: Array,
    q_weight: Array,
    k_weight: Array,
    positions: Array,
    table: Array,
    q_heads: int,
    k_heads: int,
) -> Array:
    q, k = _normed(f, qkv[:, :q_heads], q_weight), _normed(f, qkv[:, q_heads : q_heads + k_heads], k_weight)
    rotated = _rotated(f, f.xp.concatenate([q, k], axis=1), table[positions], interleaved=False)
    return f.put(qkv, (slice(None), slice(q_heads + k_heads)), rotated)


def write_cache(
    f: Framework, k: Array, v: Array, k_cache: Array, v_cache: Array, slots: Array, layout: Layout
) -> list[Array]:
    page_size = CacheShape.of(k_cache, layout).page_size
    rows = in_layout(layout, slots // page_size, slots % page_size, slice(None))
    return [f.put(k_cache, rows, k), f.put(v_cache, rows, v)]


def rope_and_cache(
    f: Framework,
    qkv: Array,
    k_cache: Array,
    v_cache: Array,
    positions: Array,
    slots: Array,
    table: Array,
    q_weight: Array,
    k_weight: Array,
) -> list[Array]:
    heads = k_cache.shape[2]
    sides = (qkv[:, : -2 * heads], q_weight), (qkv[:, -2 * heads : -heads], k_weight)
    q, k = (_rotated(f, _normed(f, *side), table[positions], interleaved=False) for side in sides)
    return [q, *write_cache(f, k, qkv[:, -heads:], k_cache, v_cache, slots, "NHD")]


def paged_attention(f: Framework, q: Array, k_cache: Array, v_cache: Array, block_table: Array, **_: Array) -> Array:
    """Gather the pages, then attend. The rows' sequences are all alike and fill their pages."""
    sequences = len(block_table)
    k, v = (cache[block_table].reshape(sequences, -1, *cache.shape[2:]) for cache in (k_cache, v_cache))
    return f.attend(q.reshape(sequences, -1, *q.shape[1:]), k, v).reshape(q.shape)


def sample(f: Framework, logits: Array, **_: Array) -> list[Array]:
    """Greedy, as the rows are."""
    tokens, wide = f.xp.argmax(logits, axis=1), f.cast(logits, f.xp.float32)
    shifted = wide - f.xp.amax(wide, axis=1, keepdims=True)
    logprobs = f.take(shifted, tokens[:, None])[:, 0] - f.xp.log(f.xp.exp(shifted).sum(axis=1))
    return [f.cast(tokens, f.xp.int32), logprobs]


def _normed(f: Framework, x: Array, weight: Array) -> Array:
    wide = f.cast(x, f.xp.float32)
    return wide * ((wide * wide).mean(axis=-1, keepdims=True) + 1e-6) ** -0.5 * weight


def _rotated(f: Framework, heads: Array, angles: Array, interleaved: bool) -> Array:
    cos, sin = _halves(f.cast(angles, f.xp.float32)[:, None])
    first, second = (heads[..., 0::2], heads[..., 1::2]) if interleaved else _halves(heads)
    pairs = f.xp.stack([first * cos - second * sin, second * cos + first * sin], axis=-1 if interleaved else -2)
    return f.cast(pairs.reshape(heads.shape), angles.dtype)


def _halves(x: Array) -> tuple[Array, Array]:
    half = x.shape[-1] // 2
    return x[..., :half], x[..., half:]
