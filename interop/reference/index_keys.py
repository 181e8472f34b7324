"""The indexer's cache and logits, in NumPy."""

import numpy as np

from ..contracts import index_keys as contract
from ..contracts.index_keys import ScaleFormat, groups_of
from ..records import Record, indexer_record
from . import records
from .precision import Array, rounded, widened
from .rope import rotated

__all__ = ["gather_index_keys", "index_logits", "paged_index_logits", "write_index_keys"]


def write_index_keys(
    k: Array,
    cache: Array,
    slots: Array,
    *,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-6,
    positions: Array | None = None,
    table: Array | None = None,
    scale_format: ScaleFormat = "power_of_two",
) -> Array:
    """See `contracts.index_keys.write_index_keys`."""
    contract.write_index_keys(**locals())
    keys = widened(k)
    if weight is not None:
        keys = (keys - keys.mean(1, keepdims=True)) / np.sqrt(keys.var(1, keepdims=True) + eps) * widened(weight)
    if bias is not None:
        keys = keys + widened(bias)
    if positions is not None and table is not None:
        keys = rotated(keys[:, None], positions, table, interleaved=False)[:, 0]
    keys = k if weight is None and table is None else rounded(keys, k.dtype)
    inside = (slots >= 0) & (slots < cache.shape[0] * cache.shape[1])
    page, row = np.divmod(slots[inside].astype(np.int64), cache.shape[1])
    if cache.dtype != np.uint8:
        cache = cache.copy()
        cache[page, row] = keys[inside]
        return cache
    record = _record_of(cache, k.shape[1])._replace(rounds_up=scale_format != "unrounded")
    cache = records.write(cache, slots, keys, record)
    if scale_format == "exponent":
        exponents = records.read(cache, slots[inside], record.scales).view(np.int32) >> 23
        places = record.scales.offset(row, cache.shape[1])[:, None] + np.arange(record.scales.size)
        cache.reshape(len(cache), -1)[page[:, None], places] = exponents.repeat(4, 1)
    return cache


def gather_index_keys(
    cache: Array, block_table: Array, key_starts: Array, k: Array, k_scale: Array
) -> tuple[Array, Array]:
    """See `contracts.index_keys.gather_index_keys`."""
    contract.gather_index_keys(**locals())
    k, k_scale, record = k.copy(), k_scale.copy(), _record_of(cache, k.shape[1])
    for pages, start, end in zip(block_table, key_starts.clip(0, len(k)), key_starts[1:].clip(0, len(k)), strict=False):
        slots = _slots_of(cache, pages)[: max(end - start, 0)]
        k[start : start + len(slots)] = records.read(cache, slots, record.codes)
        k_scale[start : start + len(slots)] = records.read(cache, slots, record.scales)
    return k, k_scale


def index_logits(
    q: Array,
    k: Array,
    weights: Array,
    starts: Array,
    ends: Array,
    *,
    q_scale: Array | None = None,
    k_scale: Array | None = None,
    scale: float = 1.0,
    fill: bool = True,
    out: Array | None = None,
) -> Array:
    """See `contracts.index_keys.index_logits`."""
    [result] = contract.index_logits(**locals())
    assert result
    logits, queries = _blank(result.shape, fill, out), _scaled(q, q_scale)
    keys = _scaled(k, k_scale)
    for token, window in enumerate(map(slice, starts.clip(0), ends.clip(0))):
        logits[token, window] = scale * _scores(queries[token], keys[window], weights[token])
    return logits


def paged_index_logits(
    q: Array,
    cache: Array,
    weights: Array,
    block_table: Array,
    query_starts: Array | None,
    kv_lengths: Array,
    *,
    columns: int | None = None,
    q_scale: Array | None = None,
    scale: float = 1.0,
    fill: bool = True,
    out: Array | None = None,
) -> Array:
    """See `contracts.index_keys.paged_index_logits`."""
    [result] = contract.paged_index_logits(**locals())
    assert result
    logits, queries, size = _blank(result.shape, fill, out), _scaled(q, q_scale), q.shape[2]
    values = records.decode(cache, _record_of(cache, size)) if cache.dtype == np.uint8 else cache
    if query_starts is None:
        query_starts = np.linspace(0, len(q), len(block_table) + 1).round().astype(int)
    for pages, start, stop, length in zip(block_table, query_starts, query_starts[1:], kv_lengths, strict=False):
        keys = _scaled(values.reshape(-1, size)[_slots_of(cache, pages)[: logits.shape[1]]], None)
        for token in range(start, stop):
            seen = keys[: max(int(length) - (int(stop) - 1 - token), 0)]
            logits[token, : len(seen)] = scale * _scores(queries[token], seen, weights[token])
    return logits


def _scores(queries: Array, keys: Array, weights: Array) -> Array:
    return widened(weights) @ np.maximum(queries @ keys.T, 0)


@np.errstate(invalid="ignore")
def _scaled(rows: Array, scales: Array | None) -> Array:
    return widened(rows) if scales is None else widened(rows) * scales[..., None]


def _blank(shape: tuple[int, ...], fill: bool, out: Array | None) -> Array:
    return np.full(shape, -np.inf, np.float32) if fill or out is None else out.copy()


def _record_of(cache: Array, size: int) -> Record:
    return indexer_record(size, size // groups_of(cache, size))


def _slots_of(cache: Array, pages: Array) -> Array:
    """The slot of each position that a row of the table reaches."""
    return (
        pages.clip(0, len(cache) - 1).astype(np.int64)[:, None] * cache.shape[1] + np.arange(cache.shape[1])
    ).ravel()
