"""Ragged paged attention. `interop/attention_plan.py` explains the tiles, and `docs/kernels.md` the schedule."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from ...interop.attention_plan import plan_attention, positive_scale
from ...interop.contracts import attention as contracts
from ...interop.contracts.cache import CacheShape, Layout
from ..targets import dispatch
from ..targets.base import Block, Target, output_buffer
from ..targets.mosaic import MosaicGpu
from . import hopper, portable
from .merge import merge_parts
from .tiles import Problem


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
    """Attend causally from ragged float `q` `[tokens, heads, head_size]` to paged caches. Overwrites only `out`.

    Returns an array like `q`, and with `return_lse` also the float32 log-sum-exp `[heads, tokens]`.
    """
    batch = (k_cache, v_cache, block_table, query_starts, kv_lengths)
    results = contracts.paged_attention(q, *batch, scale=scale, layout=layout, return_lse=return_lse, out=out)
    q, scale = positive_scale(q, scale)
    return dispatch(_paged_attention, results, q, *batch, out, scale=scale, layout=layout, return_lse=return_lse)


def _paged_attention(
    target: Target,
    q: Array,
    k_cache: Array,
    v_cache: Array,
    block_table: Array,
    query_starts: Array,
    kv_lengths: Array,
    out: Array | None,
    *,
    scale: float,
    layout: Layout,
    return_lse: bool,
) -> tuple[Array, Array | None]:
    (tokens, q_heads, head_size), (sequences, max_pages) = q.shape, block_table.shape
    _, page_size, kv_heads, _ = CacheShape.of(k_cache, layout)
    group = q_heads // kv_heads
    rows_per_sequence = tokens * group // max(sequences, 1)
    if isinstance(target, MosaicGpu) and hopper.supports(q):
        tiling = hopper.choose_tiling(rows_per_sequence, head_size)
        rows, keys, resident = tiling.consumers * hopper.WGMMA_ROWS, tiling.keys, tiling.programs_per_processor
        launcher: Target = dataclasses.replace(target, warpgroups=tiling.warpgroups)
        body: Callable[[Problem], Callable[..., None]] = functools.partial(hopper.body, tiling=tiling)
    else:
        (rows, keys), resident = portable.choose_tile(target, rows_per_sequence, group, head_size * q.itemsize), 2
        launcher, body = target, portable.body
    plan = plan_attention(
        tokens=tokens,
        sequences=sequences,
        group=group,
        kv_heads=kv_heads,
        max_keys=max_pages * page_size,
        rows=rows,
        resident_programs=target.processors * resident,
    )
    problem = Problem(plan, keys, tokens, sequences, kv_heads, max_pages, page_size, layout, scale, out is None)

    # Unsplit, the only part is the result.
    split, parts_shape = plan.splits > 1, (tokens, kv_heads, group, plan.splits)
    parts = output_buffer(None if split else out, (*parts_shape, head_size), jnp.float32 if split else q.dtype)
    part_lse = Block(jax.ShapeDtypeStruct((*parts_shape, 1), jnp.float32)) if split or return_lse else None
    attended, lse = launcher.launch(
        body(problem),
        grid=(plan.tiles * kv_heads, plan.splits),
        tile=None,
        scalars=[block_table.ravel(), query_starts, kv_lengths],
        inputs=[Block(q.reshape(tokens, kv_heads, group, head_size)), Block(k_cache), Block(v_cache)],
        outputs=[Block(parts), part_lse],
    )
    if split:
        attended, lse = (part.reshape(tokens, q_heads, plan.splits, -1) for part in (attended, lse))
        attended, lse = merge_parts(target, attended, lse, query_starts, out, q.dtype, return_lse)
    return attended.reshape(q.shape), lse.reshape(tokens, q_heads).T if return_lse else None
