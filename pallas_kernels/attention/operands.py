"""Queries, keys and values on their way to the tensor cores, from any format."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ...interop.formats import FP8
from ...interop.plans.attention import LEAST_SCALE
from ...interop.polynomials import LOG2_E
from ..cache.codes import from_fp8, held_dtype
from ..matmul.decoding import small_floats
from ..targets.base import Program, Target, iota, spread
from .problem import Problem, Refs, entry_of
from .work import Work


def loadable(target: Target, arrays: Any) -> Any:
    """A tree of arrays, with fp8 as the cache's writes hold it, so that XLA converts no cache in between."""
    return jax.tree.map(lambda array: array.view(held_dtype(target, array.dtype)), arrays)


def load_queries(p: Program, problem: Problem, refs: Refs, work: Work, rows: int) -> tuple[Array, Array | float]:
    """A tile of queries, and the positive factor from its products to scores in base 2, perhaps one for each row."""
    query = _numbers(p.load_rows(refs.q.at[:, work.kv_head], work.first_row, work.end_row, rows), FP8)
    scale: Array | float = problem.scale * LOG2_E
    for name in ("q_scale", "k_scale"):
        if (table := getattr(refs.tables, name)) is not None:
            scale *= entry_of(table, getattr(problem.table_shapes, name), work.sequence.index, work.kv_head)
    if query.dtype == jnp.bfloat16 and problem.operands == "float16":
        query, powers = _near_one(query.astype(jnp.float32))
        scale *= powers
    elif query.dtype == FP8 and problem.target.is_gpu:
        query = query.astype(jnp.float16)  # The only type to which Hopper widens it directly.
    query = query.astype(problem.operands)
    return -query if problem.negated else query, scale if isinstance(scale, float) else jnp.maximum(scale, LEAST_SCALE)


def decoded(problem: Problem, tile: Array, scales: Array | None = None) -> Array:
    """The values of a tile of a cache, less their head's scale. Each element of `scales` is in its code's place."""
    tile = _numbers(tile, problem.stored)
    if scales is not None:
        tile = tile.astype(jnp.float32) * _numbers(scales, FP8).astype(jnp.float32)
    return tile.astype(problem.operands)


def _numbers(tile: Array, stored: str) -> Array:
    """Floats, from a tile that may hold the bytes of `stored` as integers."""
    if jnp.issubdtype(tile.dtype, jnp.floating):
        return tile
    if stored == "uint8":
        return small_floats(tile.astype(jnp.int32) >> (iota(tile.shape, 1) & 1) * 4 & 15, 4)
    return tile.astype(jnp.float32) if stored == "int8" else from_fp8(tile, stored)


def _near_one(query: Array) -> tuple[Array, Array]:
    """Each row divided by the power of two that brings it into float16's range, and those powers."""
    largest = jnp.clip(jnp.max(jnp.abs(query), 1), 2.0**-60, 2.0**126)
    exponent = lax.bitcast_convert_type(largest, jnp.int32) & 0x7F800000
    inverse = lax.bitcast_convert_type(0x7F000000 - exponent, jnp.float32)
    return query * spread(inverse, query), lax.bitcast_convert_type(exponent, jnp.float32)
