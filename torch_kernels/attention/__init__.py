"""Ragged attention. `interop/plans/attention.py` explains the tiles, and `docs/kernels.md` the schedule."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from ...interop.contracts import attention as contracts
from ...interop.contracts.attention import Options, Tables, operand_dtype
from ...interop.contracts.cache import Layout, head_size_of
from ...interop.contracts.checks import Results, dtype_name
from ...interop.plans.attention import most_keys_seen, plan_attention, rows_to_tile_for, signed_scale, tuning_problem
from ...interop.plans.prefill import CONSUMER_ROWS, choose_prefill, tuned_prefill
from ...interop.replay import replayed
from ...interop.tuning import tuned
from ..cache.slots import token_major
from ..matmul.decoding import DTYPES, has_fp8, loadable
from ..runtime import allocate, device_of, fixed_strides, launch, strided, torch_op
from ..tiles import with_leading_axis
from . import portable, prefill
from .balance import balance
from .kernel import attention_kernel
from .merge import merge_parts
from .problem import Problem

__all__ = ["paged_attention", "ragged_attention"]

# The prefill kernel needs this many rows in a sequence, or in all. It saves a smaller call little, and an eager call of
# it is not replayed. The portable kernel pads keys of 192 to 256, so there it loses sooner.
_MIN_ROWS_TO_PREFILL, _MANY_ROWS = {128: 2048, 192: 128}, 2**16


@replayed
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    query_starts: Tensor,
    kv_lengths: Tensor,
    *,
    scale: float | None = None,
    causal: bool = True,
    causal_sequences: Tensor | None = None,
    window: int | None = None,
    lookahead: int | None = None,
    chunk_size: int | None = None,
    chunk_lookback: int = 0,
    kept_keys: Tensor | None = None,
    prefix_ranges: Tensor | None = None,
    window_limits_ranges: bool = False,
    soft_cap: float | None = None,
    alibi_slopes: Tensor | None = None,
    alibi_sqrt: bool = False,
    tree_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    k_scale_cache: Tensor | None = None,
    v_scale_cache: Tensor | None = None,
    swizzled_v_scales: bool = False,
    layout: Layout = "NHD",
    return_lse: bool = False,
    out_scale: Tensor | None = None,
    out_dtype: str | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attend from ragged `q` `[tokens, heads, head_size]` to paged caches, float or quantized. Overwrites only `out`.

    Returns `[tokens, heads, value_size]`, and with `return_lse` also the float32 log-sum-exp `[heads, tokens]`.
    """
    # torch.compile cannot trace `locals()`.
    arguments = dict(  # noqa: C408
        q=q, k_cache=k_cache, v_cache=v_cache, block_table=block_table, query_starts=query_starts,
        kv_lengths=kv_lengths, scale=scale, causal=causal, causal_sequences=causal_sequences, window=window,
        lookahead=lookahead, chunk_size=chunk_size, chunk_lookback=chunk_lookback, kept_keys=kept_keys,
        prefix_ranges=prefix_ranges, window_limits_ranges=window_limits_ranges, soft_cap=soft_cap,
        alibi_slopes=alibi_slopes, alibi_sqrt=alibi_sqrt, tree_bias=tree_bias, sinks=sinks, q_scale=q_scale,
        k_scale=k_scale, v_scale=v_scale, k_scale_cache=k_scale_cache, v_scale_cache=v_scale_cache,
        swizzled_v_scales=swizzled_v_scales, layout=layout, return_lse=return_lse, out_scale=out_scale,
        out_dtype=out_dtype, batch_invariant=batch_invariant, out=out,
    )  # fmt: skip
    return _attend(contracts.paged_attention, arguments, k_cache, v_cache, block_table, kv_lengths)


@replayed
def ragged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_starts: Tensor,
    key_starts: Tensor,
    *,
    scale: float | None = None,
    causal: bool = True,
    causal_sequences: Tensor | None = None,
    window: int | None = None,
    lookahead: int | None = None,
    chunk_size: int | None = None,
    chunk_lookback: int = 0,
    kept_keys: Tensor | None = None,
    prefix_ranges: Tensor | None = None,
    window_limits_ranges: bool = False,
    soft_cap: float | None = None,
    alibi_slopes: Tensor | None = None,
    alibi_sqrt: bool = False,
    tree_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    return_lse: bool = False,
    out_scale: Tensor | None = None,
    out_dtype: str | None = None,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`paged_attention` over `k` and `v` `[keys, kv_heads, size]` that lie end to end. Overwrites only `out`."""
    arguments = dict(  # noqa: C408
        q=q, k=k, v=v, query_starts=query_starts, key_starts=key_starts, scale=scale, causal=causal,
        causal_sequences=causal_sequences, window=window, lookahead=lookahead, chunk_size=chunk_size,
        chunk_lookback=chunk_lookback, kept_keys=kept_keys, prefix_ranges=prefix_ranges,
        window_limits_ranges=window_limits_ranges, soft_cap=soft_cap, alibi_slopes=alibi_slopes, alibi_sqrt=alibi_sqrt,
        tree_bias=tree_bias, sinks=sinks, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale, return_lse=return_lse,
        out_scale=out_scale, out_dtype=out_dtype, out=out,
    )  # fmt: skip
    return _attend(contracts.ragged_attention, arguments, k, v, None, key_starts)


def _attend(
    contract: Callable[..., Results],
    arguments: dict[str, Any],
    k: Tensor,
    v: Tensor,
    table: Tensor | None,
    kv_bounds: Tensor,
) -> Tensor | tuple[Tensor, Tensor]:
    results, q, out = contract(**arguments), arguments["q"], arguments["out"]
    attended = allocate(results[0], out, q)
    lse = allocate(results[1], None, q) if arguments["return_lse"] else None
    batch = (q, k, v, table, arguments["query_starts"], kv_bounds, list(Tables.of(arguments)))
    settings = (out is None, arguments["scale"], bool(arguments.get("batch_invariant")))
    _attention(*batch, attended, lse, *settings, *Options.values_in(arguments))
    return attended if lse is None else (attended, lse)


@torch_op("out", "lse")
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_table: Tensor | None,
    query_starts: Tensor,
    kv_bounds: Tensor,
    given_tables: Sequence[Tensor | None],
    out: Tensor,
    lse: Tensor | None,
    zero_padding: bool,
    scale: float | None,
    batch_invariant: bool,
    causal: bool,
    window: int | None,
    lookahead: int | None,
    chunk_size: int | None,
    chunk_lookback: int,
    window_limits_ranges: bool,
    soft_cap: float | None,
    alibi_sqrt: bool,
    swizzled_v_scales: bool,
    layout: str,
) -> None:
    """With a `block_table`, `kv_bounds` are lengths. Without, they are starts, and the keys are one long page."""
    sight = (causal, window, lookahead, chunk_size, chunk_lookback, window_limits_ranges)
    options = Options(*sight, soft_cap, alibi_sqrt, swizzled_v_scales, cast(Layout, layout))
    tables, (tokens, q_heads, head_size) = Tables(*given_tables), q.shape
    k, v = (with_leading_axis(cache) if block_table is None else token_major(cache, layout) for cache in (k, v))
    (pages, page_size, kv_heads, _), sequences, value_size = k.shape, len(query_starts) - 1, head_size_of(v)
    max_keys = page_size * (1 if block_table is None else block_table.shape[1])
    group, device, operands = q_heads // kv_heads, device_of(q), DTYPES[operand_dtype(q, k, tables)]
    rows_per_sequence, paged = rows_to_tile_for(tokens, sequences, group, batch_invariant), block_table is not None
    most_keys, heads_in_batch = most_keys_seen(max_keys, options, tables), sequences * kv_heads
    dtypes, sizes = (dtype_name(q), dtype_name(k)), (q_heads, kv_heads, head_size, value_size, page_size * paged)
    call = tuning_problem(dtypes, sizes, rows_per_sequence, sequences, most_keys, options, tables)
    is_prefill = prefill.supports(q, k, v, options, tables, device) and (
        rows_per_sequence >= _MIN_ROWS_TO_PREFILL[head_size]
        or (rows_per_sequence > CONSUMER_ROWS and tokens * q_heads >= _MANY_ROWS)
    )
    if is_prefill:
        plain = not options.forgets
        roles = choose_prefill(rows_per_sequence, heads_in_batch, head_size, value_size, plain, device.processors)
        roles = tuned_prefill(device.card, "triton", roles, call)
        tiling = portable.Tiling(roles.rows, roles.keys, warps=4, stages=roles.stages, programs_per_processor=1)
    else:
        cache = (max(head_size, value_size), operands.itemsize, k.itemsize == 1, tables.k_scale_cache is not None)
        tiling = portable.choose_tiling(rows_per_sequence, heads_in_batch, *cache, device)
        if not batch_invariant:
            tiling = tuned(device.card, "triton.attention", tiling, call, **portable.CHOICES)
    planned = functools.partial(
        plan_attention,
        tokens=tokens,
        sequences=sequences,
        group=group,
        kv_heads=kv_heads,
        max_keys=0 if batch_invariant else most_keys,
        rows=tiling.rows,
    )
    plan = planned(resident_programs=device.processors * tiling.programs_per_processor)
    if plan.leading:
        plan = planned(resident_programs=device.processors * (tiling.programs_per_processor + tiling.spare_programs))
    schedule = balance(plan, tokens, query_starts, kv_bounds, most_keys, paged) if plan.leading else None
    # Both get a split axis, [tokens, heads, splits, ...]. Unsplit, the only part is the result.
    out = out if tables.out_scale is None else out.view(torch.uint8)
    parts, part_lse, split = out[:, :, None], None if lse is None else lse.T[:, :, None], plan.splits > 1
    if split:
        parts = q.new_empty((tokens, q_heads, plan.splits, value_size), dtype=torch.float32)
        part_lse = parts.new_empty(parts.shape[:-1])
    negated, scale = signed_scale(head_size, scale)
    arguments = dict(  # noqa: C408
        q=strided(loadable(q)),
        block_table=strided(block_table),
        query_starts=strided(query_starts),
        kv_bounds=strided(kv_bounds),
        schedule=schedule,
        tables=_as_arguments(tables._replace(out_scale=None) if split else tables, sequences, kv_heads, layout),
        out=strided(parts),
        lse=strided(part_lse),
        tokens=tokens,
        sequences=sequences,
        pages=pages,
        max_keys=max_keys,
        scale=scale / math.log(2),
        OPTIONS=options,
        PROBLEM=Problem(
            kv_heads=kv_heads,
            group=group,
            head_size=head_size,
            value_size=value_size,
            page_size=page_size if paged else 0,
            rows=plan.rows,
            slack=plan.slack,
            leading=plan.leading,
            keys=tiling.keys,
            integer_codes=k.dtype == torch.int8,
            negated=negated,
            zero_padding=zero_padding or split,
            has_fp8=has_fp8(q),
        ),
    )
    if is_prefill:
        prefill.attend(plan, roles, k, v, arguments)
    else:
        launch(
            attention_kernel,
            plan.grid(kv_heads),
            warps=tiling.warps,
            stages=tiling.stages,
            registers=tiling.registers,
            **arguments,
            k_cache=fixed_strides(loadable(k)),
            v_cache=fixed_strides(loadable(v)),
            ranges=None if tables.prefix_ranges is None else tables.prefix_ranges.shape[1],
            nodes=None if tables.tree_bias is None else len(tables.tree_bias),
            OPERANDS=operands,
        )
    if split:
        assert part_lse is not None
        merge_parts(parts, part_lse, query_starts, schedule, tables.out_scale, out, lse, zero_padding)


def _as_arguments(tables: Tables, sequences: int, kv_heads: int, layout: str) -> Tables:
    """As the kernel takes them: scales and slopes for each sequence, and scale caches in the order of the caches."""

    def argument(name: str, table: Tensor) -> Any:
        if name in ("k_scale_cache", "v_scale_cache"):
            return fixed_strides(loadable(token_major(table, layout)))
        if name in ("q_scale", "k_scale", "v_scale", "alibi_slopes"):
            return strided(table.expand(sequences, table.shape[-1] if name == "alibi_slopes" else kv_heads))
        return strided(table)

    return Tables(*(None if table is None else argument(name, table) for name, table in tables._asdict().items()))
