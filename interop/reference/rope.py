"""Rotary embedding and its fused forms, in NumPy."""

import numpy as np

from ..contracts import rope as contract
from ..contracts.cache import CacheShape, Layout
from .cache import write_cache
from .norm import unit_rms
from .precision import Array, rounded, widened

__all__ = ["apply_rope", "qk_norm_rope", "rope_and_cache"]


def apply_rope(
    q: Array,
    k: Array | None,
    positions: Array,
    table: Array,
    *,
    interleaved: bool = False,
    offset: int = 0,
    inverse: bool = False,
) -> tuple[Array, Array | None]:
    """See `contracts.rope.apply_rope`."""
    contract.apply_rope(**locals())
    span = slice(offset, offset + table.shape[1])

    def rotate(heads: Array) -> Array:
        result = heads.copy()
        turned = rotated(widened(heads[..., span]), positions, table, interleaved, inverse)
        result[..., span] = rounded(turned, heads.dtype)
        return result

    return rotate(q), None if k is None else rotate(k)


def qk_norm_rope(
    qkv: Array,
    q_weight: Array,
    k_weight: Array,
    positions: Array,
    table: Array,
    *,
    q_heads: int,
    k_heads: int,
    eps: float = 1e-6,
    interleaved: bool = False,
) -> Array:
    """See `contracts.rope.qk_norm_rope`."""
    contract.qk_norm_rope(**locals())
    q, k, others = np.split(qkv, [q_heads, q_heads + k_heads], axis=1)
    q, k = (
        rounded(rotated(unit_rms(widened(heads), eps) * widened(weight), positions, table, interleaved), qkv.dtype)
        for heads, weight in ((q, q_weight), (k, k_weight))
    )
    return np.concatenate([q, k, others], axis=1)


def rope_and_cache(
    qkv: Array,
    k_cache: Array,
    v_cache: Array,
    positions: Array,
    slots: Array,
    table: Array,
    *,
    q_weight: Array | None = None,
    k_weight: Array | None = None,
    eps: float = 1e-6,
    interleaved: bool = False,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    k_scale_cache: Array | None = None,
    v_scale_cache: Array | None = None,
    layout: Layout = "NHD",
    swizzled_v_scales: bool = False,
    four_over_six: bool = False,
    batch_invariant: bool = False,
    out: Array | None = None,
) -> tuple[Array, ...]:
    """See `contracts.rope.rope_and_cache`."""
    contract.rope_and_cache(**locals())
    k_heads = CacheShape.of(k_cache, layout).heads
    q_heads = qkv.shape[1] - 2 * k_heads
    if q_weight is None or k_weight is None:
        turned, _ = apply_rope(qkv, None, positions, table, interleaved=interleaved)
    else:
        turned = qk_norm_rope(
            qkv,
            q_weight,
            k_weight,
            positions,
            table,
            q_heads=q_heads,
            k_heads=k_heads,
            eps=eps,
            interleaved=interleaved,
        )
    q, k, v = turned[:, :q_heads], turned[:, q_heads:-k_heads], qkv[:, -k_heads:]
    return q.copy(), *write_cache(
        k, v, k_cache, v_cache, slots, k_scale=k_scale, v_scale=v_scale, k_scale_cache=k_scale_cache,
        v_scale_cache=v_scale_cache, layout=layout, swizzled_v_scales=swizzled_v_scales, four_over_six=four_over_six,
    )  # fmt: skip


def rotated(heads: Array, positions: Array, table: Array, interleaved: bool, inverse: bool = False) -> Array:
    """Rotate as many leading elements of each head as the table is wide."""
    size = table.shape[1]
    cos, sin = np.split(widened(table[positions.clip(0, len(table) - 1), None]), 2, axis=-1)
    if inverse:
        sin = -sin
    first, second = np.arange(size).reshape(-1, 2).T if interleaved else np.arange(size).reshape(2, -1)
    x, y = heads[..., first], heads[..., second]
    result = heads.copy()
    result[..., first] = x * cos - y * sin
    result[..., second] = y * cos + x * sin
    return result
