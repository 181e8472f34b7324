"""Latent attention, dense and sparse. `docs/kernels.md` explains the schedule."""

import math

import torch
from torch import Tensor

from ...interop.contracts import mla as contracts
from ...interop.contracts.checks import dtype_name
from ...interop.plans import latent as latent_plan
from ...interop.plans.latent import Tiling
from ...interop.records import RECORDS, Record
from ...interop.replay import replayed
from ...interop.tuning import tuned
from ..attention.balance import balance
from ..matmul.decoding import DTYPES, has_fp8, loadable
from ..runtime import allocate, device_of, fixed_strides, launch, strided, torch_op
from .kernel import latent_attention_kernel, specialized_kernel
from .merge import merge_parts
from .problem import Problem, Results

__all__ = ["latent_attention", "sparse_latent_attention"]

_INT32_MAX = 2**31 - 1


@replayed
def latent_attention(
    q: Tensor,
    cache: Tensor,
    block_table: Tensor,
    query_starts: Tensor,
    kv_lengths: Tensor,
    *,
    scale: float,
    value_size: int = 512,
    causal: bool = True,
    record: str | None = None,
    q_rope: Tensor | None = None,
    q_scale: Tensor | None = None,
    cache_scale: Tensor | None = None,
    return_lse: bool = False,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    out_lse: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attend from ragged `q` `[tokens, heads, width]` to a paged cache of latent rows. Overwrites only the two `out`s.

    Returns `[tokens, heads, value_size]`, and with `return_lse` also the float32 log-sum-exp `[heads, tokens]`.
    """
    results = contracts.latent_attention(
        q, cache, block_table, query_starts, kv_lengths, scale=scale, value_size=value_size, causal=causal,
        record=record, q_rope=q_rope, q_scale=q_scale, cache_scale=cache_scale, return_lse=return_lse, out=out,
        out_lse=out_lse,
    )  # fmt: skip
    attended, lse = allocate(results[0], out, q), allocate(results[1], out_lse, q) if len(results) > 1 else None
    _latent_attention(
        q, q_rope, cache, block_table, kv_lengths, None, None, None, query_starts, q_scale, cache_scale, None,
        attended, lse, None, record, scale, causal, -math.inf, out is None, bool(batch_invariant),
    )  # fmt: skip
    return attended if lse is None else (attended, lse)


@replayed
def sparse_latent_attention(
    q: Tensor,
    cache: Tensor,
    slots: Tensor,
    *,
    scale: float,
    value_size: int = 512,
    record: str | None = None,
    counts: Tensor | None = None,
    extra_cache: Tensor | None = None,
    extra_slots: Tensor | None = None,
    extra_counts: Tensor | None = None,
    sinks: Tensor | None = None,
    q_rope: Tensor | None = None,
    q_scale: Tensor | None = None,
    cache_scale: Tensor | None = None,
    return_lse: bool = False,
    empty_lse: float = -math.inf,
    return_max_scores: bool = False,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """Attend from `q` `[tokens, heads, width]` to the cache rows that each token's `slots` name. Overwrites only `out`.

    Returns `[tokens, heads, value_size]`, then any float32 log-sum-exp and largest scores, `[heads, tokens]`.
    """
    results = contracts.sparse_latent_attention(
        q, cache, slots, scale=scale, value_size=value_size, record=record, counts=counts, extra_cache=extra_cache,
        extra_slots=extra_slots, extra_counts=extra_counts, sinks=sinks, q_rope=q_rope, q_scale=q_scale,
        cache_scale=cache_scale, return_lse=return_lse, empty_lse=empty_lse, return_max_scores=return_max_scores,
        out=out,
    )  # fmt: skip
    attended, others = allocate(results[0], out, q), [allocate(result, None, q) for result in results[1:]]
    lse, max_scores = others[0] if return_lse else None, others[-1] if return_max_scores else None
    _latent_attention(
        q, q_rope, cache, slots, counts, extra_cache, extra_slots, extra_counts, None, q_scale, cache_scale, sinks,
        attended, lse, max_scores, record, scale, False, empty_lse, True, False,
    )  # fmt: skip
    return (attended, *others) if others else attended


def choose_tiling(specialized: bool, operands: str) -> Tiling:
    """The portable body's sums and stages fit the registers, and the 99 KiB, of any card."""
    if specialized:
        return latent_plan.HOPPER_TILING
    keys, stages = (16, 1) if operands == "float32" else (32, 2)
    return Tiling(16, keys, programs_per_processor=2, stages=stages)


@torch_op("out", "lse", "max_scores")
def _latent_attention(
    q: Tensor,
    q_rope: Tensor | None,
    cache: Tensor,
    table: Tensor,
    counts: Tensor | None,
    extra_cache: Tensor | None,
    extra_table: Tensor | None,
    extra_counts: Tensor | None,
    query_starts: Tensor | None,
    q_scale: Tensor | None,
    cache_scale: Tensor | None,
    sinks: Tensor | None,
    out: Tensor,
    lse: Tensor | None,
    max_scores: Tensor | None,
    record: str | None,
    scale: float,
    causal: bool,
    empty_lse: float,
    zero_padding: bool,
    batch_invariant: bool,
) -> None:
    """With `query_starts`, `table` has each sequence's pages. Without, it has each token's slots."""
    (tokens, heads, value_size), (pages, page_size, row_size), device = out.shape, cache.shape, device_of(q)
    q_rope = q[..., value_size:] if q_rope is None else q_rope
    layout, operands, stored = RECORDS[record] if record else None, contracts.operand_dtype(q), dtype_name(cache)
    width, sparse = value_size + q_rope.shape[-1], query_starts is None
    aligned = all(_is_aligned(each, layout) for each in (cache, extra_cache) if each is not None)
    on_hopper = device.capability == 90 and aligned
    pieces = latent_plan.hopper_pieces(layout, operands, stored, width, value_size) if on_hopper else None
    specialized = pieces is not None

    capacity, extra_capacity = _entries(table) * (1 if sparse else page_size), _entries(extra_table)
    tiling, sequences = choose_tiling(specialized, operands), None if sparse else len(table)
    if specialized and not batch_invariant:
        dtypes = (dtype_name(q), record or stored)
        call = latent_plan.tuning_problem(dtypes, heads, width, tokens, sequences, capacity + extra_capacity)
        tiling = tuned(device.card, "triton.latent_attention", tiling, call, **latent_plan.hopper_choices(sparse))
    plan = latent_plan.plan_tiles(
        tokens=tokens,
        sequences=sequences,
        heads=heads,
        max_keys=0 if max_scores is not None or batch_invariant else capacity + extra_capacity,
        tiling=tiling,
        processors=device.processors,
    )
    schedule = None
    if plan.leading and query_starts is not None and counts is not None:
        schedule = balance(plan, tokens, query_starts, counts, capacity, paged=True)

    # Results get a split axis, [tokens, heads, splits, ...]. Unsplit, the only part is the result.
    by_row = (None if each is None else each.T[:, :, None] for each in (lse, max_scores))
    results = whole = Results(*map(strided, (out[:, :, None], *by_row)))
    if split := plan.splits > 1:
        parts = q.new_empty((tokens, heads, plan.splits, value_size), dtype=torch.float32)
        part_lse = parts.new_empty(parts.shape[:-1])
        results = Results(strided(parts), strided(part_lse), None)
    launch(
        specialized_kernel if specialized else latent_attention_kernel,
        plan.grid(kv_heads=1),
        warps=4,
        stages=tiling.stages,
        q=strided(loadable(q)),
        q_rope=strided(loadable(q_rope)) if width > value_size else None,
        cache=fixed_strides(loadable(cache)),
        table=strided(table),
        counts=strided(counts),
        extra_cache=None if extra_cache is None else fixed_strides(loadable(extra_cache)),
        extra_table=strided(extra_table),
        extra_counts=strided(extra_counts),
        query_starts=strided(query_starts),
        schedule=schedule,
        q_scale=q_scale,
        cache_scale=cache_scale,
        sinks=None if split else strided(sinks),
        results=results,
        whole=whole if plan.leading else None,
        tokens=tokens,
        sequences=len(table),
        limit=_slots(cache) if sparse else pages,
        capacity=capacity,
        extra_limit=_slots(extra_cache),
        extra_capacity=extra_capacity,
        scale=scale / math.log(2),
        empty_lse=-math.inf if split else empty_lse,
        PROBLEM=Problem(
            group=heads,
            rows=plan.rows,
            slack=plan.slack,
            leading=plan.leading,
            keys=tiling.keys,
            value_size=value_size,
            pieces=pieces or latent_plan.cut_row(layout, stored, width, value_size, widest=width),
            record=layout,
            row_size=row_size,
            page_size=page_size,
            extra_page_size=0 if extra_cache is None else extra_cache.shape[1],
            aligned=aligned,
            sparse=sparse,
            causal=causal,
            specialized=specialized,
            zero_padding=zero_padding or (split and not plan.leading),
            has_fp8=has_fp8(q),
        ),
        OPERANDS=DTYPES[operands],
    )
    if split:
        used_tokens = None if zero_padding or query_starts is None else query_starts[-1:]
        merge_parts(parts, part_lse, schedule, used_tokens, sinks, empty_lse, out, lse)


def _entries(table: Tensor | None) -> int:
    return 0 if table is None else table.shape[1]


def _slots(cache: Tensor | None) -> int:
    return 0 if cache is None else min(cache.shape[0] * cache.shape[1], _INT32_MAX)


def _is_aligned(cache: Tensor, record: Record | None) -> bool:
    """Whether every row starts at a multiple of 16 bytes. Rows with their scales apart also need dense pages."""
    page, row, element = cache.stride()
    fits = row == record.size if record and record.has_scales_apart else row * cache.itemsize % 16 == 0
    fits &= row * cache.shape[1] < 2**31  # Such kernels reach a page's rows by 32-bit offsets.
    return fits and element == 1 and cache.data_ptr() % 16 == page * cache.itemsize % 16 == 0
