"""Ragged attention. `interop/plans/attention.py` explains the tiles, and `docs/kernels.md` the schedule."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ...interop.contracts import attention as contracts
from ...interop.contracts.attention import PAGE_MULTIPLE, Options, Tables, operand_dtype
from ...interop.contracts.cache import CacheShape, Layout, head_size_of
from ...interop.contracts.checks import Result, Results
from ...interop.plans.attention import most_keys_seen, plan_attention, rows_to_tile_for, signed_scale, tuning_problem
from ...interop.plans.prefill import CONSUMER_ROWS, PrefillTiling, choose_prefill, tuned_prefill
from ...interop.tuning import tuned
from ..targets import dispatch
from ..targets.base import Block, Target, output_buffer
from ..targets.mosaic import MosaicGpu
from . import hopper, portable, prefill
from .balance import balance
from .merge import merge_parts
from .operands import loadable
from .problem import Problem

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
    """Attend from ragged `q` `[tokens, heads, head_size]` to paged caches, float or quantized. Overwrites only `out`.

    Returns `[tokens, heads, value_size]`, and with `return_lse` also the float32 log-sum-exp `[heads, tokens]`.
    """
    return _attend(contracts.paged_attention, dict(locals()), k_cache, v_cache, block_table, kv_lengths)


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
    """`paged_attention` over `k` and `v` `[keys, kv_heads, size]` that lie end to end. Overwrites only `out`."""
    return _attend(contracts.ragged_attention, dict(locals()), k, v, None, key_starts)


def _attend(
    contract: Callable[..., Results],
    arguments: dict[str, Any],
    k: Array,
    v: Array,
    table: Array | None,
    kv_bounds: Array,
) -> Array | tuple[Array, Array]:
    results, options = contract(**arguments), Options(*Options.values_in(arguments))
    batch = (arguments["q"], k, v, table, arguments["query_starts"], kv_bounds, Tables.of(arguments), arguments["out"])
    settings = {"scale": arguments["scale"], "batch_invariant": arguments.get("batch_invariant", False)}
    return dispatch(_attention, results, *batch, **settings, options=options, described=results)


def _attention(
    target: Target,
    q: Array,
    k: Array,
    v: Array,
    block_table: Array | None,
    query_starts: Array,
    kv_bounds: Array,
    tables: Tables,
    out: Array | None,
    *,
    scale: float | None,
    batch_invariant: bool,
    options: Options,
    described: tuple[Result, ...],
) -> tuple[Array, Array | None]:
    """With a `block_table`, `kv_bounds` are lengths. Without, they are starts."""
    max_keys = len(k) if block_table is None else block_table.shape[1] * CacheShape.of(k, options.layout).page_size
    k, v = (_as_pages(k), _as_pages(v)) if block_table is None else (k, v)
    (tokens, q_heads, head_size), sequences, value_size = q.shape, len(query_starts) - 1, head_size_of(v)
    _, page_size, kv_heads, _ = CacheShape.of(k, options.layout)
    group, stored, operands = q_heads // kv_heads, k.dtype.name, operand_dtype(q, k, tables)
    rows_per_sequence, value_width = rows_to_tile_for(tokens, sequences, group, batch_invariant), value_size
    if isinstance(target, MosaicGpu) and value_size > hopper.WGMMA_COLUMNS:
        value_width = 16 * pl.cdiv(value_size, 32)  # Two programs share the sums, which would not fit in registers.
    column_parts, most_keys = pl.cdiv(value_size, value_width), most_keys_seen(max_keys, options, tables)
    tiling: PrefillTiling | hopper.Tiling | None = None
    if isinstance(target, MosaicGpu) and hopper.supports(operands, stored, head_size, value_size, value_width):
        sizes = (q_heads, kv_heads, head_size, value_size, 0 if block_table is None else page_size)
        call = tuning_problem((q.dtype.name, stored), sizes, rows_per_sequence, sequences, most_keys, options, tables)
        quantized, scaled = stored != operands, tables.k_scale_cache is not None
        if rows_per_sequence > CONSUMER_ROWS and max(head_size, value_size) <= hopper.WGMMA_COLUMNS and not quantized:
            biased = options.soft_cap is not None or tables.alibi_slopes is not None or tables.tree_bias is not None
            batch, plain = (rows_per_sequence, sequences * kv_heads), not (biased or options.forgets)
            tiling = choose_prefill(*batch, head_size, value_width, plain, target.processors)
            tiling = tuned_prefill(target.card, "pallas", tiling, call) if plain and value_width <= 128 else tiling
            rows, keys, resident = tiling.rows, tiling.keys, 1
        else:
            tiling = hopper.choose_tiling(rows_per_sequence, head_size, value_width, quantized, scaled)
            if not batch_invariant:
                tiling = tuned(target.card, "pallas.attention", tiling, call, **hopper.choices(tiling))
            rows, keys, _, resident = tiling
    else:
        row_bytes = max(head_size, value_size) * jnp.dtype(operands).itemsize
        (rows, keys), resident = portable.choose_tile(target, rows_per_sequence, group, row_bytes), 2
    plan = plan_attention(
        tokens=tokens,
        sequences=sequences,
        group=group,
        kv_heads=kv_heads,
        max_keys=0 if batch_invariant else most_keys,
        rows=rows,
        resident_programs=target.processors * resident // column_parts,
    )
    negated, scale = signed_scale(head_size, scale)
    problem = Problem(
        target=target,
        plan=plan,
        options=options,
        table_shapes=jax.tree.map(jnp.shape, tables),
        keys=keys,
        tokens=tokens,
        sequences=sequences,
        kv_heads=kv_heads,
        head_size=head_size,
        value_size=value_size,
        value_width=value_width,
        max_pages=None if block_table is None else block_table.shape[1],
        max_keys=max_keys,
        page_size=page_size,
        stored=stored,
        operands=operands,
        scale=scale,
        negated=negated,
        zero_padding=out is None,
    )

    schedule = balance(problem, query_starts, kv_bounds, most_keys) if plan.leading else None
    q, k, v, tables = loadable(target, (q, k, v, tables))
    scalars, (tree_bias, out_scale, *scale_caches) = _as_operands(tables)
    result, return_lse = described[0], len(described) > 1
    dtype = jnp.dtype(result.dtype if out_scale is None else jnp.uint8)
    out = None if out is None else out.view(dtype)
    # Unsplit, the only part is the result.
    split, parts_shape = plan.splits > 1, (tokens, kv_heads, group, plan.splits)
    parts = output_buffer(None if split else out, (*parts_shape, value_size), jnp.float32 if split else dtype)
    part_lse = Block(jax.ShapeDtypeStruct((*parts_shape, 1), jnp.float32)) if split or return_lse else None
    operand_blocks = Block(q.reshape(tokens, kv_heads, group, head_size)), Block(k), Block(v)
    launch: Callable[..., list[Array]]
    if isinstance(tiling, PrefillTiling):
        launch = functools.partial(prefill.launch, problem, tiling)
    else:
        launch = functools.partial(target.launch, hopper.body(problem, tiling) if tiling else portable.body(problem))
    attended, lse = launch(
        grid=(*plan.grid(kv_heads), column_parts),
        tile=None,
        scalars=[None if block_table is None else block_table.ravel(), query_starts, kv_bounds, schedule, *scalars],
        inputs=[tree_bias, None if split else out_scale, *scale_caches, *operand_blocks],
        outputs=[Block(parts), part_lse],
    )
    if split:
        attended, lse = (part.reshape(tokens, q_heads, plan.splits, -1) for part in (attended, lse))
        attended, lse = merge_parts(target, attended, lse, query_starts, schedule, out_scale, out, dtype, return_lse)
    return attended.reshape(result.shape).view(result.dtype), lse.reshape(tokens, q_heads).T if return_lse else None


def _as_pages(rows: Array) -> Array:
    """Keys that lie end to end are pages in order. Copy engines move whole pages, so a partial one costs a copy."""
    missing = -len(rows) % PAGE_MULTIPLE if len(rows) else PAGE_MULTIPLE
    return jnp.pad(rows, ((0, missing), (0, 0), (0, 0))).reshape(-1, PAGE_MULTIPLE, *rows.shape[1:])


def _as_operands(tables: Tables) -> tuple[list[Array | None], list[Block | None]]:
    """The tables that are read by the element, flat and in 32 bits, and then the others."""

    def flat(table: Array) -> Array:
        return table.ravel().astype(jnp.float32 if jnp.issubdtype(table.dtype, jnp.floating) else jnp.int32)

    def whole(matrix: Array) -> Block:
        return Block(matrix, matrix.shape, lambda *_: (0, 0))

    *scalars, tree_bias, out_scale, k_scale_cache, v_scale_cache = tables
    return jax.tree.map(flat, scalars), [
        None if tree_bias is None else whole(lax.bitcast_convert_type(tree_bias, jnp.int32)),
        None if out_scale is None else whole(out_scale.reshape(1, 1)),
        *(None if cache is None else Block(cache) for cache in (k_scale_cache, v_scale_cache)),
    ]
