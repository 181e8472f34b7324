"""Latent attention, dense and sparse. `docs/kernels.md` explains the schedule."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array

from ...interop.contracts import mla as contracts
from ...interop.contracts.attention import Options, Tables
from ...interop.contracts.checks import Result
from ...interop.plans import latent as latent_plan
from ...interop.plans.attention import rows_to_tile_for
from ...interop.records import RECORDS
from ...interop.tuning import tuned
from ..attention.balance import balance
from ..attention.operands import loadable
from ..targets import dispatch
from ..targets.base import Block, Target, output_buffer
from ..targets.mosaic import MosaicGpu
from ..targets.sources import Strip
from . import hopper, portable
from .merge import merge_parts
from .problem import Problem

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
    """Attend from ragged `q` `[tokens, heads, width]` to a paged cache of latent rows. Overwrites only the two `out`s.

    Returns `[tokens, heads, value_size]`, and with `return_lse` also the float32 log-sum-exp `[heads, tokens]`.
    """
    results = contracts.latent_attention(**locals())
    arrays = (q, q_rope, [cache], [block_table], [kv_lengths, None], query_starts, [q_scale, cache_scale], None, out)
    options = {"scale": float(scale), "record": record, "causal": causal, "return_lse": len(results) > 1}
    return dispatch(_latent_attention, results, *arrays, result=results[0], batch_invariant=batch_invariant, **options)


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
    """Attend from `q` `[tokens, heads, width]` to the cache rows that each token's `slots` name. Overwrites only `out`.

    Returns `[tokens, heads, value_size]`, then any float32 log-sum-exp and largest scores, `[heads, tokens]`.
    """
    results = contracts.sparse_latent_attention(**locals())
    caches, tables = ([cache], [slots]) if extra_cache is None else ([cache, extra_cache], [slots, extra_slots])
    arrays = (q, q_rope, caches, tables, [counts, extra_counts], None, [q_scale, cache_scale], sinks, out)
    options = {"scale": float(scale), "record": record, "return_lse": return_lse, "empty_lse": float(empty_lse)}
    return dispatch(_latent_attention, results, *arrays, result=results[0], return_max=return_max_scores, **options)


def _latent_attention(
    target: Target,
    q: Array,
    q_rope: Array | None,
    caches: list[Array],
    tables: list[Array],
    counts: list[Array | None],
    query_starts: Array | None,
    scales: list[Array | None],
    sinks: Array | None,
    out: Array | None,
    *,
    result: Result,
    scale: float,
    record: str | None,
    return_lse: bool,
    causal: bool = False,
    batch_invariant: bool = False,
    return_max: bool = False,
    empty_lse: float = -math.inf,
) -> list[Array | None]:
    """With `query_starts`, the one table has each sequence's pages. Without, the tables have each token's slots."""
    (tokens, heads, value_size), (_, page_size, row_size), sequences = result.shape, caches[0].shape, len(tables[0])
    layout, operands, stored = RECORDS[record] if record else None, contracts.operand_dtype(q), caches[0].dtype.name
    width, sparse = q.shape[-1] + (0 if q_rope is None else q_rope.shape[-1]), query_starts is None
    capacities = tuple(table.shape[1] * (1 if sparse else page_size) for table in tables)
    strips = [Strip(0, row_size)]
    if layout and layout.has_scales_apart:
        strips = [Strip(field.after, field.stride) for field in (layout.codes, layout.scales)]

    pieces = latent_plan.hopper_pieces(layout, operands, stored, width, value_size)
    # Hopper's producer reads 16 aligned bytes at a time.
    if isinstance(target, MosaicGpu) and pieces and all(math.prod(cache.shape[1:]) % 16 == 0 for cache in caches):
        tiling = latent_plan.HOPPER_TILING
        if not batch_invariant:
            batch = (tokens, None if sparse else sequences, sum(capacities))
            call = latent_plan.tuning_problem((q.dtype.name, record or stored), heads, width, *batch)
            tiling = tuned(target.card, "pallas.latent_attention", tiling, call, **latent_plan.hopper_choices(sparse))
        launcher: Target = dataclasses.replace(target, warpgroups=hopper.WARPGROUPS, reduction_bytes=0)
        body = hopper.body
    else:
        tokens_per_sequence = rows_to_tile_for(tokens, sequences, heads, batch_invariant) // heads
        rows, keys, widest = portable.choose_tile(target, tokens_per_sequence, heads)
        tiling = latent_plan.Tiling(rows, keys, programs_per_processor=2)
        pieces = latent_plan.cut_row(layout, stored, width, value_size, widest)
        launcher, body = target, portable.body
    plan = latent_plan.plan_tiles(
        tokens=tokens,
        sequences=None if sparse else sequences,
        heads=heads,
        max_keys=0 if return_max or batch_invariant else sum(capacities),
        tiling=tiling,
        processors=target.processors,
    )
    split, keeps_padding = plan.splits > 1, out is not None
    problem = Problem(
        target=target,
        plan=plan,
        options=Options(causal, None, None, None, 0, False, None, False, False, "NHD"),
        table_shapes=Tables(),
        keys=tiling.keys,
        tokens=tokens,
        sequences=sequences,
        kv_heads=1,
        head_size=width,
        value_size=value_size,
        value_width=value_size,
        max_pages=tables[0].shape[1],
        max_keys=capacities[0],
        page_size=page_size,
        stored=stored,
        operands=operands,
        scale=scale,
        negated=False,
        zero_padding=out is None or (split and not plan.leading) or sparse,
        pieces=pieces,
        record=layout,
        strips=tuple(strips),
        page_sizes=tuple(cache.shape[1] for cache in caches),
        capacities=capacities,
        empty_lse=-math.inf if split else empty_lse,
    )

    schedule = None
    if plan.leading and query_starts is not None and counts[0] is not None:
        schedule = balance(problem, query_starts, counts[0], capacities[0])
    sinks = None if sinks is None else sinks.astype(jnp.float32)
    q, q_rope, caches = loadable(target, (q, q_rope if width > value_size else None, caches))
    sources: list[Array | None] = [None] * 4
    for i, (cache, table) in enumerate(zip(caches, tables, strict=True)):
        sources[2 * i] = cache.reshape(len(cache), -1) if target.is_gpu or len(strips) > 1 else cache
        # A kernel cannot take an empty array, so one entry stands in.
        sources[2 * i + 1] = table if table.size else jnp.zeros((max(sequences, 1), 1), jnp.int32)
    inputs = [None if split or sinks is None else sinks.reshape(1, heads, 1), q, q_rope, *sources]
    # Results get a split axis. Unsplit, the only part is the result.
    shape = (tokens, heads, plan.splits)
    parts = output_buffer(None if split else out, (*shape, value_size), jnp.float32 if split else result.dtype)
    by_row = Block(jax.ShapeDtypeStruct((*shape, 1), jnp.float32))
    # A schedule sends the tiles that it does not split straight to the results, which the merge then completes.
    whole = Block(output_buffer(out, (tokens, heads, 1, value_size), result.dtype))
    whole_lse = Block(jax.ShapeDtypeStruct((tokens, heads, 1, 1), jnp.float32)) if return_lse else None
    attended, lse, max_scores, *begun = launcher.launch(
        body(problem),
        grid=(*plan.grid(kv_heads=1), 1),
        tile=None,
        scalars=[query_starts, schedule, *counts, *jax.tree.map(jnp.ravel, scales)],
        inputs=[None if array is None else Block(array) for array in inputs],
        outputs=[
            Block(parts),
            by_row if split or return_lse else None,
            by_row if return_max else None,
            *((None, None) if schedule is None else (whole, whole_lse)),
        ],
    )
    if split:
        out, out_lse = (out, None) if schedule is None else begun
        merged = output_buffer(out, result.shape, result.dtype)
        merged_lse = output_buffer(out_lse, (tokens, heads, 1), jnp.float32) if return_lse else None
        starts = query_starts if keeps_padding else None
        attended, lse = merge_parts(target, attended, lse, schedule, starts, sinks, empty_lse, merged, merged_lse)
    return [
        attended.reshape(result.shape),
        *(None if x is None else x.reshape(tokens, heads).T for x in (lse, max_scores)),
    ]
