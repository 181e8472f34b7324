"""Attention, in NumPy."""

from collections.abc import Iterable
from typing import Any

import ml_dtypes
import numpy as np

from ..contracts import attention as contract
from ..contracts.attention import Options, Tables
from ..contracts.cache import Layout, swizzled_place
from ..contracts.checks import Results
from .cache import as_nhd
from .precision import Array, rounded, widened

__all__ = ["paged_attention", "ragged_attention"]


def paged_attention(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    block_table: Array,
    query_starts: Array,
    kv_lengths: Array,
    *,
    scale: float | None = None,
    causal: bool = True,
    causal_sequences: Array | None = None,
    window: int | None = None,
    lookahead: int | None = None,
    chunk_size: int | None = None,
    chunk_lookback: int = 0,
    kept_keys: Array | None = None,
    prefix_ranges: Array | None = None,
    window_limits_ranges: bool = False,
    soft_cap: float | None = None,
    alibi_slopes: Array | None = None,
    alibi_sqrt: bool = False,
    tree_bias: Array | None = None,
    sinks: Array | None = None,
    q_scale: Array | None = None,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    k_scale_cache: Array | None = None,
    v_scale_cache: Array | None = None,
    swizzled_v_scales: bool = False,
    layout: Layout = "NHD",
    return_lse: bool = False,
    out_scale: Array | None = None,
    out_dtype: str | None = None,
    batch_invariant: bool = False,
    out: Array | None = None,
) -> Array | tuple[Array, Array]:
    """See `contracts.attention.paged_attention`."""
    arguments = dict(locals())
    results = contract.paged_attention(**arguments)
    dtype = contract.operand_dtype(q, k_cache, Tables.of(arguments))

    def gathered(pages: Array, length: int, cache: Array, scale_cache: Array | None, swizzled: bool) -> Array:
        entry, row = np.divmod(np.arange(length), as_nhd(cache, layout).shape[1])
        # Entries behind a window may be anything.
        page = pages[entry].clip(0, len(cache) - 1)
        codes = as_nhd(cache, layout)[page, row]
        if scale_cache is None:
            return widened(codes)
        if codes.dtype == np.uint8:
            codes = np.stack([codes & 15, codes >> 4], -1).view(ml_dtypes.float4_e2m1fn)
            codes = codes.reshape(*codes.shape[:2], 2 * cache.shape[-1])
        groups = scale_cache.shape[-1]
        place = row[:, None], np.arange(codes.shape[-1]) * groups // codes.shape[-1]
        row, group = swizzled_place(*place, groups) if swizzled else place
        scales = as_nhd(scale_cache, layout)[page[:, None], row, :, group].swapaxes(1, 2)
        return widened(rounded(codes.astype(np.float32) * scales.astype(np.float32), dtype))

    sequences = (
        (gathered(*where, k_cache, k_scale_cache, False), gathered(*where, v_cache, v_scale_cache, swizzled_v_scales))
        for where in zip(block_table, kv_lengths, strict=True)
    )
    return _attention(arguments, results, sequences)


def ragged_attention(
    q: Array,
    k: Array,
    v: Array,
    query_starts: Array,
    key_starts: Array,
    *,
    scale: float | None = None,
    causal: bool = True,
    causal_sequences: Array | None = None,
    window: int | None = None,
    lookahead: int | None = None,
    chunk_size: int | None = None,
    chunk_lookback: int = 0,
    kept_keys: Array | None = None,
    prefix_ranges: Array | None = None,
    window_limits_ranges: bool = False,
    soft_cap: float | None = None,
    alibi_slopes: Array | None = None,
    alibi_sqrt: bool = False,
    tree_bias: Array | None = None,
    sinks: Array | None = None,
    q_scale: Array | None = None,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    return_lse: bool = False,
    out_scale: Array | None = None,
    out_dtype: str | None = None,
    out: Array | None = None,
) -> Array | tuple[Array, Array]:
    """See `contracts.attention.ragged_attention`."""
    arguments = dict(locals())
    results = contract.ragged_attention(**arguments)
    rows = map(slice, key_starts[:-1], key_starts[1:])
    return _attention(arguments, results, ((widened(k[own]), widened(v[own])) for own in rows))


def _attention(
    arguments: dict[str, Any], results: Results, sequences: Iterable[tuple[Array, Array]]
) -> Array | tuple[Array, Array]:
    """`sequences` gives the keys and the values of each, `[length, kv_heads, size]`."""
    tables, options = Tables.of(arguments), Options(*Options.values_in(arguments))
    q, starts, scale, out = (arguments[name] for name in ("q", "query_starts", "scale", "out"))
    tokens, q_heads, head_size = q.shape
    assert results[0]
    attended = np.zeros(results[0].shape, results[0].dtype) if out is None else out.copy()
    lse = np.full((q_heads, tokens), -np.inf, np.float32)
    sinks = np.full(q_heads, -np.inf) if tables.sinks is None else widened(tables.sinks)
    for s, (keys, values) in enumerate(sequences):
        (length, kv_heads, _), queries = keys.shape, starts[s + 1] - starts[s]
        q_scale, k_scale, v_scale = (
            np.broadcast_to(1.0 if each is None else widened(each), (len(starts) - 1, kv_heads))[s, :, None, None]
            for each in (tables.q_scale, tables.k_scale, tables.v_scale)
        )
        keys, values = keys.swapaxes(0, 1) * k_scale, values.swapaxes(0, 1) * v_scale
        for i, row in enumerate(range(starts[s], starts[s + 1])):
            position = int(length - queries + i)
            seen = np.flatnonzero(_is_visible(options, tables, s, position, np.arange(length)))
            query = widened(q[row]).reshape(kv_heads, -1, head_size) * q_scale
            scores = (query @ keys[:, seen].mT).reshape(q_heads, -1) * (head_size**-0.5 if scale is None else scale)
            scores = _capped_and_biased(scores, options, tables, s, position - seen, i, queries)
            weights, lse[:, row] = _softmax(scores, sinks)
            result = (weights.reshape(kv_heads, q_heads // kv_heads, -1) @ values[:, seen]).reshape(q_heads, -1)
            if tables.out_scale is not None:
                result = (result / tables.out_scale.item()).clip(-448, 448)
            attended[row] = rounded(result, attended.dtype)
    return (attended, lse) if arguments["return_lse"] else attended


def _is_visible(options: Options, tables: Tables, sequence: int, position: int, key: Array) -> Array:
    in_window = position - key < (np.inf if options.window is None else options.window)
    recent = in_window.copy()
    if options.chunk_size is not None:
        recent &= position // options.chunk_size - key // options.chunk_size <= options.chunk_lookback
    if tables.kept_keys is not None:
        recent |= key < tables.kept_keys[sequence]
    causal = options.causal if tables.causal_sequences is None else tables.causal_sequences[sequence]
    visible = recent & (key - position <= (0 if causal else np.inf if options.lookahead is None else options.lookahead))
    for first, last in [] if tables.prefix_ranges is None else tables.prefix_ranges[sequence]:
        if first < last and first <= position <= last:
            visible |= (first <= key) & (key <= last) & (in_window | (not options.window_limits_ranges))
    return visible


def _capped_and_biased(
    scores: Array, options: Options, tables: Tables, sequence: int, distance: Array, query: int, queries: int
) -> Array:
    """`scores` are `[q_heads, keys]`, of keys that lie `distance` before the sequence's `query`-th of `queries`."""
    if options.soft_cap is not None:
        scores = options.soft_cap * np.tanh(scores / options.soft_cap)
    if tables.alibi_slopes is not None:
        slopes = widened(tables.alibi_slopes[sequence] if tables.alibi_slopes.ndim == 2 else tables.alibi_slopes)
        scores = scores - slopes[:, None] * (np.sqrt(distance.clip(0)) if options.alibi_sqrt else np.abs(distance))
    if tables.tree_bias is not None and queries <= len(tables.tree_bias):
        node = query - distance
        scores = scores + np.where(node >= 0, tables.tree_bias[query, node.clip(0)], 0)
    return scores


def _softmax(scores: Array, sinks: Array) -> tuple[Array, Array]:
    """Each head's weights and log-sum-exp. A head with no finite score has weights of 0."""
    with np.errstate(invalid="ignore"):
        lse = np.logaddexp.reduce(np.column_stack([sinks, scores]), axis=1)
    return np.exp(scores - np.where(lse == -np.inf, 0, lse)[:, None]), lse
