"""Joins the results of attention over disjoint parts of the keys."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from ..quantization.codes import result_in_fp8
from ..targets.base import Block, Buffer, Listed, Program, Ref, Target, iota, output_buffer, spread
from ..targets.exact import Exact
from ..targets.triton import Triton
from .softmax import NO_SCORE


def merge_parts(
    target: Target,
    parts: Array,
    part_lse: Array,
    query_starts: Array,
    schedule: Array | None,
    out_scale: Block | None,
    out: Array | None,
    dtype: jnp.dtype,
    lse: bool,
) -> list[Array]:
    """Average `parts` `[tokens, heads, splits, head_size]`, each weighted by its share of the softmax."""
    tokens, heads, splits, head_size = parts.shape
    keep_padding = out is not None

    def merge_kernel(
        p: Program,
        query_starts: Ref,
        schedule: Ref | None,
        parts: Ref,
        part_lse: Ref,
        out_scale: Ref | None,
        out: Ref,
        lse: Ref | None,
    ) -> None:
        used = Listed(None, 0, splits, limit=splits if schedule is None else jnp.maximum(schedule[p.ids[0]], 1))
        values = p.load_listed(parts.at[*p.ids], used)
        logs = p.load_listed(part_lse.at[*p.ids], used, head_size)
        logs = jnp.where(iota(values.shape, 0) < used.limit, logs, -math.inf)
        peak = jnp.maximum(jnp.max(logs, 0), NO_SCORE)
        weights = jnp.exp(logs - spread(peak, logs, 0))
        total = jnp.sum(weights, 0)
        merged = spread(jnp.sum(values * weights, 0) * jnp.where(total == 0, 0, 1 / total), values, 0)
        if out_scale is not None:
            merged = result_in_fp8(Exact(target, p), merged, p.load(out_scale, (splits, head_size)))
        written = p.ids[0] < query_starts[query_starts.shape[0] - 1] if keep_padding else True
        pl.when(written)(lambda: p.store(out, merged))
        if lse is not None:
            p.store(lse, spread(peak + jnp.log(total), values, 0))

    def head_block(array: Buffer) -> Block:
        return Block(array, (None, None, *array.shape[2:]), lambda token, head, *_: (token, head, 0, 0))

    # Mosaic GPU gives a warp to each of four splits, and cannot sum across warps in a wider tile. Pallas-Triton counts
    # its warps from the tile, and one alone has too few registers for many splits.
    tile = (splits, head_size) if isinstance(target, Triton) else (4, min(head_size, 128))
    return target.launch(
        merge_kernel,
        grid=(tokens, heads),
        tile=tile,
        scalars=[query_starts, schedule],
        inputs=[Block(parts), Block(part_lse), out_scale],
        outputs=[
            head_block(output_buffer(out, (tokens, heads, 1, head_size), dtype)),
            head_block(jax.ShapeDtypeStruct((tokens, heads, 1, 1), jnp.float32)) if lse else None,
        ],
    )
