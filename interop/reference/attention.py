"""Attention, in NumPy."""

import numpy as np

from ..contracts import attention as contract
from ..contracts.cache import Layout
from .cache import as_nhd
from .precision import Array, rounded, widened


def paged_attention(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    block_table: Array,
    query_starts: Array,
    kv_lengths: Array,
    *,
    scale: float | None = None,
    layout: Layout = "NHD",
    return_lse: bool = False,
    out: Array | None = None,
) -> Array | tuple[Array, Array]:
    """See `contracts.attention.paged_attention`."""
    contract.paged_attention(
        q, k_cache, v_cache, block_table, query_starts, kv_lengths, scale=scale, layout=layout, out=out
    )
    tokens, q_heads, head_size = q.shape
    if scale is None:
        scale = head_size**-0.5
    attended = np.zeros(q.shape, q.dtype) if out is None else out.copy()
    lse = np.full((q_heads, tokens), -np.inf, np.float32)
    for pages, start, stop, length in zip(block_table, query_starts[:-1], query_starts[1:], kv_lengths, strict=True):
        keys, values = (_gathered(as_nhd(cache, layout), pages, length) for cache in (k_cache, v_cache))
        for row in range(start, stop):
            visible = max(0, length - (stop - 1 - row))
            result, lse[:, row] = _attend(widened(q[row]) * scale, keys[:, :visible], values[:, :visible])
            attended[row] = rounded(result, q.dtype)
    return (attended, lse) if return_lse else attended


def _gathered(cache: Array, pages: Array, length: int) -> Array:
    """One sequence's keys or values, `[heads, length, head_size]`."""
    page, row = np.divmod(np.arange(length), cache.shape[1])
    return widened(cache[pages[page], row]).swapaxes(0, 1)


def _attend(query: Array, keys: Array, values: Array) -> tuple[Array, Array]:
    """The result and log-sum-exp of one token's heads, over all the keys given."""
    kv_heads, length, head_size = keys.shape
    if length == 0:
        return np.zeros_like(query), np.full(len(query), -np.inf)
    scores = query.reshape(kv_heads, -1, head_size) @ keys.mT
    peak = scores.max(axis=-1, keepdims=True)
    weights = np.exp(scores - peak)
    total = weights.sum(axis=-1, keepdims=True)
    return (weights @ values / total).reshape(query.shape), (peak + np.log(total)).ravel()
