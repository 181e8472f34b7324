"""Latent attention, in NumPy."""

import math

import numpy as np

from ..contracts import mla as contract
from ..records import record_named
from .precision import Array, rounded, widened
from .records import decode

__all__ = ["latent_attention", "sparse_latent_attention"]


def latent_attention(
    q: Array,
    cache: Array,
    block_table: Array,
    query_starts: Array,
    kv_lengths: Array,
    *,
    scale: float,
    value_size: int = 512,
    causal: bool = True,
    record: str | None = None,
    q_rope: Array | None = None,
    q_scale: Array | None = None,
    cache_scale: Array | None = None,
    return_lse: bool = False,
    batch_invariant: bool = False,
    out: Array | None = None,
    out_lse: Array | None = None,
) -> Array | tuple[Array, Array]:
    """See `contracts.mla.latent_attention`."""
    result, *others = contract.latent_attention(**locals())
    assert result
    queries, pages = _queries(q, q_rope, q_scale), _pages(cache, record, cache_scale, q)
    attended = np.zeros(result.shape, result.dtype) if out is None else out.copy()
    lse = np.full(q.shape[1::-1], -np.inf, np.float32)
    for table, start, stop, length in zip(block_table, query_starts, query_starts[1:], kv_lengths, strict=False):
        entry, row = np.divmod(np.arange(length), cache.shape[1])
        keys = pages[table[entry], row]
        for token in range(start, stop):
            seen = keys[: max(length - (stop - 1 - token), 0)] if causal else keys
            weights, lse[:, token] = _softmax(queries[token] @ seen.T * scale)
            attended[token] = rounded(weights @ seen[:, :value_size], result.dtype)
    return (attended, lse) if others else attended


def sparse_latent_attention(
    q: Array,
    cache: Array,
    slots: Array,
    *,
    scale: float,
    value_size: int = 512,
    record: str | None = None,
    counts: Array | None = None,
    extra_cache: Array | None = None,
    extra_slots: Array | None = None,
    extra_counts: Array | None = None,
    sinks: Array | None = None,
    q_rope: Array | None = None,
    q_scale: Array | None = None,
    cache_scale: Array | None = None,
    return_lse: bool = False,
    empty_lse: float = -math.inf,
    return_max_scores: bool = False,
    out: Array | None = None,
) -> Array | tuple[Array, ...]:
    """See `contracts.mla.sparse_latent_attention`."""
    result, *_ = contract.sparse_latent_attention(**locals())
    assert result
    queries = _queries(q, q_rope, q_scale)
    sources = [
        (_pages(pages, record, cache_scale, q).reshape(-1, queries.shape[-1]), lists, lengths)
        for pages, lists, lengths in ((cache, slots, counts), (extra_cache, extra_slots, extra_counts))
        if pages is not None and lists is not None
    ]
    attended = np.empty(result.shape, result.dtype)
    lse, max_scores = np.empty((2, *q.shape[1::-1]), np.float32)
    for token, query in enumerate(queries):
        keys = np.concatenate([_listed(*source, token) for source in sources])
        scores = query @ keys.T * scale
        weights, logs = _softmax(scores)
        if sinks is not None and len(keys):
            weights /= 1 + np.exp(widened(sinks) - logs)[:, None]
        attended[token] = rounded(weights @ keys[:, :value_size], result.dtype)
        lse[:, token], max_scores[:, token] = logs if len(keys) else empty_lse, scores.max(1, initial=-np.inf)
    others = [lse] * return_lse + [max_scores] * return_max_scores
    return (attended, *others) if others else attended


def _queries(q: Array, q_rope: Array | None, scale: Array | None) -> Array:
    whole = q if q_rope is None else np.concatenate([q, q_rope], -1)
    return widened(whole) * (1 if scale is None else scale.item())


def _pages(cache: Array, record: str | None, scale: Array | None, q: Array) -> Array:
    if record is not None:
        cache = rounded(decode(cache, record_named(record)), contract.operand_dtype(q))
    return widened(cache) * (1 if scale is None else scale.item())


def _listed(rows: Array, slots: Array, counts: Array | None, token: int) -> Array:
    entries = slots[token] if counts is None else slots[token, : max(counts[token], 0)]
    return rows[entries[(entries >= 0) & (entries < len(rows))]]


def _softmax(scores: Array) -> tuple[Array, Array]:
    """Each head's weights and log-sum-exp."""
    lse = np.logaddexp.reduce(scores, axis=1)
    return np.exp(scores - lse[:, None]), lse
