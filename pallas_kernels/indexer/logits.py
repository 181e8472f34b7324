"""The indexer's logits, plain and paged, from one kernel. `interop/plans/index.py` explains how it is divided."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ...interop.contracts import index_keys as contracts
from ...interop.plans import index as index_plan
from ...interop.plans.index import TOKENS, KeyPages
from ..attention.work import last_reached
from ..cache.codes import held_dtype
from ..targets import dispatch
from ..targets.base import Block, Program, Ref, Scalar, Target, divide, iota, next_power_of_2, output_buffer, spread
from ..targets.gpu import Access, GpuProgram
from ..targets.mosaic import MosaicGpu
from ..targets.triton import bounded
from . import products
from .pages import PagedKeys, PlainKeys, Shape, as_pages
from .windows import window_of

__all__ = ["index_logits", "paged_index_logits"]

_KEYS, _PORTABLE_GPU_KEYS = 128, 64


class _Batch(NamedTuple):
    """Where the windows come from: the first two, or else the rest."""

    starts: Any = None
    ends: Any = None
    block_table: Any = None
    query_starts: Any = None
    kv_lengths: Any = None


class _Tile(NamedTuple):
    """A program's tokens `[first, stop)`, the keys `[low, high)` that any of them sees, and each one's own window."""

    first: Array
    stop: Array
    low: Array
    high: Array
    window: Callable[[Array], tuple[Array, Array]]
    sequence: Scalar = 0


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
    """The float32 `[tokens, keys]` logits of `q` `[tokens, heads, size]` in windows of `k`. Overwrites only `out`."""
    results = contracts.index_logits(**locals())
    arrays = (q, k, weights, q_scale, k_scale, _Batch(starts, ends), out)
    return dispatch(_index_logits, results, *arrays, columns=len(k), scale=float(scale), fill=fill)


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
    """The float32 `[tokens, columns]` logits of a ragged batch `q` `[tokens, heads, size]`. Overwrites only `out`."""
    [result] = results = contracts.paged_index_logits(**locals())
    assert result
    arrays = (q, cache, weights, q_scale, None, _Batch(None, None, block_table, query_starts, kv_lengths), out)
    return dispatch(_index_logits, results, *arrays, columns=result.shape[1], scale=float(scale), fill=fill)


def _index_logits(
    target: Target,
    q: Array,
    k: Array,
    weights: Array,
    q_scale: Array | None,
    k_scale: Array | None,
    batch: _Batch,
    out: Array | None,
    *,
    columns: int,
    scale: float,
    fill: bool,
) -> Array:
    (tokens, heads, size), paged = q.shape, batch.block_table is not None
    tiles, reach, keys = pl.cdiv(tokens, TOKENS), columns, _KEYS
    if paged:
        (sequences, max_pages), layout = batch.block_table.shape, KeyPages.of(k, size)
        tiles = index_plan.batch_tiles(tokens, sequences, ragged=batch.query_starts is not None)
        reach = min(max_pages * layout.page_size, columns)
        keys = keys if target.is_gpu else layout.page_size
    shape, multiply = (keys, heads), products.portably
    if isinstance(target, MosaicGpu) and products.suits_hopper(q):
        multiply = products.on_hopper
    elif target.is_gpu:
        shape = (_PORTABLE_GPU_KEYS, max(next_power_of_2(heads), 64 if isinstance(target, MosaicGpu) else 16))
    # What has one value for each key is held in tiles that are as narrow as any target's can be.
    narrow = (shape[0], 8)
    shares = index_plan.shares(tiles, pl.cdiv(columns, shape[0]), target.processors if target.is_gpu else 0)

    def index_logits_kernel(p: Program, *refs: Ref) -> None:
        batch, (q, k, weights, q_scale, k_scale, out) = _Batch(*refs[:5]), refs[5:]
        source: products.Keys
        if paged:
            tile = _paged_tile(p.ids[0], batch, tokens, sequences, reach)
            source = PagedKeys(k, layout, batch.block_table, tile.sequence * max_pages, tile.high)
        else:
            tile = _plain_tile(p.ids[0], batch, tokens, reach)
            source = PlainKeys(k, k_scale, tile.high)

        def score(first: Array) -> None:
            scales = source.scales(p, first, narrow)

            def finish(token: Array, multiplied: Callable[[], Array]) -> None:
                gains, (start, end) = _by_head(p, weights, token, shape), tile.window(token)
                gains = gains if q_scale is None else gains * _by_head(p, q_scale, token, shape)
                key = first + iota(narrow, 0)
                logits = spread(jnp.sum(bounded(multiplied(), low=0.0) * gains, 1) * scale, key)
                logits = logits if scales is None else logits * scales
                seen = (key >= start) & (key < end)
                _store(p, out, token, first, narrow, jnp.where(seen, logits, -jnp.inf), None if fill else seen)

            multiply(p, q, source, first, (tile.first, tile.stop), shape, finish)

        def blank(first: Array) -> None:
            pl.loop(tile.first, tile.stop)(lambda token: _store(p, out, token, first, narrow, None, None))

        begin = p.ids[1] + (0 if fill else divide(tile.low, shape[0]))
        end = jnp.where(tile.first < tile.stop, divide((columns if fill else tile.high) + shape[0] - 1, shape[0]), 0)

        @pl.loop(0, divide(end - begin + shares - 1, shares))
        def _(step: Array) -> None:
            first = (begin + step * shares) * shape[0]
            seen = (first < tile.high) & (first + shape[0] > tile.low)
            lax.cond(seen, score, blank, first) if fill else score(first)

    q, k = (array.view(held_dtype(target, array.dtype)) for array in (q, k))
    others = [
        None if a is None else Block(a) for a in (weights, q_scale, None if k_scale is None else k_scale[:, None])
    ]
    [logits] = target.launch(
        index_logits_kernel,
        grid=(tiles, shares),
        tile=None,
        scalars=[None if array is None else array.reshape(-1) for array in batch],
        inputs=[Block(q), as_pages(k) if paged else Block(k), *others],
        outputs=[Block(output_buffer(out, (tokens, columns), jnp.float32))],
    )
    return logits


def _plain_tile(tile: Scalar, batch: _Batch, tokens: int, reach: int) -> _Tile:
    window = functools.partial(window_of, batch.starts, batch.ends, columns=reach, queries=1)

    def widen(token: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        start, end = window(token)
        return jnp.minimum(bounds[0], start), jnp.maximum(bounds[1], end)

    first = jnp.int32(tile * TOKENS)
    stop = jnp.minimum(first + TOKENS, tokens)
    low, high = lax.fori_loop(first, stop, widen, (jnp.int32(reach), jnp.int32(0)))
    return _Tile(first, stop, low, high, window)


def _paged_tile(tile: Scalar, batch: _Batch, tokens: int, sequences: int, reach: int) -> _Tile:
    if batch.query_starts is None:
        each = tokens // sequences
        found = divide(tile, pl.cdiv(each, TOKENS))
        first, stop = found * each + (tile - found * pl.cdiv(each, TOKENS)) * TOKENS, (found + 1) * each
    else:
        found, first, stop = _find_tokens(tile, batch.query_starts, tokens, sequences)
    sequence, zero = jnp.minimum(found, max(sequences - 1, 0)), jnp.int32(0)
    # How far a token's position is ahead of its row.
    ahead = jnp.where(found < sequences, jnp.clip(batch.kv_lengths[sequence], 0, contracts.MAX_KEYS), 0) - stop
    stop = jnp.minimum(first + TOKENS, stop)

    def window(token: Array) -> tuple[Array, Array]:
        return zero, jnp.minimum(token + 1 + ahead, reach)

    return _Tile(first, stop, zero, window(stop - 1)[1], window, sequence)


def _find_tokens(tile: Scalar, query_starts: Ref, tokens: int, sequences: int) -> tuple[Array, Array, Array]:
    """A tile's sequence, its first token, and the one past that sequence's last."""

    def first_tile(sequence: Array) -> Array:
        return divide(query_starts[sequence] + sequence * (TOKENS - 1), TOKENS)

    found = last_reached(lambda sequence: first_tile(sequence) <= tile, sequences)
    stop = jnp.where(found < sequences, query_starts[jnp.minimum(found + 1, sequences)], tokens)
    return found, jnp.maximum(query_starts[found] + (tile - first_tile(found)) * TOKENS, 0), jnp.minimum(stop, tokens)


def _by_head(p: Program, ref: Ref, token: Array, shape: Shape) -> Array:
    """A token's row of `ref` as float32, for every key. Padded heads get 0."""
    if not isinstance(p, GpuProgram):
        return p.fetch(ref.at[pl.ds(token, 1)], shape).astype(jnp.float32)
    head, heads = iota(shape, 1), ref.shape[1]
    access = Access(ref.ref, shape, (token, head), head < heads if heads < shape[1] else None, 2 - heads % 2, 1)
    return p.gather(access)[0].astype(jnp.float32)


def _store(
    p: Program, out: Ref, token: Array, first: Array, shape: Shape, logits: Array | None, seen: Array | None
) -> None:
    """Store a tile's first column, or else -inf, along a token's row: where `seen`, or else everywhere."""
    columns = out.shape[1]
    if isinstance(p, GpuProgram):
        key = first + iota(shape, 0)
        wanted = (iota(shape, 1) < 1) & (key < columns if seen is None else seen)
        p.scatter(
            Access(out.ref, shape, (token, key), wanted, 1, 1), [jnp.float32(-jnp.inf) if logits is None else logits]
        )
        return

    def store(count: int) -> None:
        row = out.at[pl.ds(token, 1), pl.ds(first, count)]
        values = jnp.full((1, count), -jnp.inf) if logits is None else logits.T[:1, :count]
        if seen is not None:
            values = jnp.where(seen.astype(jnp.int32).T[:1, :count] != 0, values, p.fetch(row, (1, count)))
        p.fill(row, lambda staged: p.store(staged, values))

    # A copy has a fixed size, so a last, partial block has one of its own.
    if columns >= shape[0]:
        pl.when(first + shape[0] <= columns)(lambda: store(shape[0]))
    if columns % shape[0]:
        pl.when(first + shape[0] > columns)(lambda: store(columns % shape[0]))
