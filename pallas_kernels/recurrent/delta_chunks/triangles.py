"""A chunk's two triangles of decayed products, and the inverse of one. `docs/recurrent.md` derives the levels."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ....interop.contracts.delta_chunks import CHUNK
from ...targets.base import Program, iota, spread
from ...targets.products import Times, holding, narrowed


def token_pairs() -> tuple[Array, Array]:
    """A triangle's rows and its columns."""
    return iota((CHUNK, CHUNK), 0), iota((CHUNK, CHUNK), 1)


def without_later(scores: Array) -> Array:
    """With 0 for the tokens that come after a row's."""
    row, column = token_pairs()
    return jnp.where(column <= row, scores, 0)


def summing[T](p: Program, gates: Array, dtype: Any, length: Array, use: Callable[[Times], T]) -> T:
    """Call `use(summed)`. For each row, `summed(tokens)` adds the `gates` of the tokens that it marks.

    Gates have one sign, so nothing cancels. They travel as bfloat16 terms, well within the precision of `dtype`.
    """
    terms: list[Array] = []
    for _ in range(2 if dtype == jnp.float32 else 1):
        # A mask is cheaper than a conversion there and back.
        term = (gates.view(jnp.int32) & -65536).view(jnp.float32)
        terms, gates = [term.astype(jnp.bfloat16), *terms], gates - term
    # Not a literal: ptxas can leave a constant register unset in an operand that two wgmmas share.
    one = jnp.minimum(length, 1).astype(jnp.float32)

    def held(times: Times) -> T:
        return use(lambda tokens: times(jnp.where(tokens, one, 0).astype(jnp.bfloat16)))

    return holding(p, [gates.astype(jnp.bfloat16), *terms], held)


def decayed_by_head(p: Program, q: Array, k: Array, gates: Array, scale: float, length: Array) -> tuple[Array, Array]:
    """The scores of queries, and the overlaps of keys with earlier ones. Each row of `gates` holds its token's."""
    row, column = token_pairs()
    between = summing(p, jnp.where(row > column, gates, 0.0), q.dtype, length, lambda summed: summed(column <= row))
    decay = without_later(jnp.exp2(between))

    def multiply(times: Times) -> tuple[Array, Array]:
        return (times(q) * decay * scale).astype(q.dtype), (times(k) * decay).astype(q.dtype)

    return holding(p, [k], multiply, transposed=True)


def decayed_by_channel(p: Program, q: Array, k: Array, summed: Times, scale: float, length: Array) -> tuple[Array, ...]:
    """The same with gates by channel. A pair's decay is split at a token between them, so neither part passes 1."""

    def add_level(level: Array, triangles: tuple[Array, Array]) -> tuple[Array, Array]:
        (row, column), half = token_pairs(), 1 << level
        middle = (row & -2 * half) + (half - 1)
        tokens = (column > jnp.minimum(row, middle)) & (column <= jnp.maximum(row, middle))
        decay = jnp.exp2(summed(tokens)).astype(q.dtype)
        queries, keys = q * decay, k * decay

        def multiply(times: Times) -> tuple[Array, Array]:
            joined, (scores, overlaps) = _across_halves(half), triangles
            scores = jnp.where(joined, (times(queries) * scale).astype(q.dtype), scores)
            return scores, jnp.where(joined, times(keys).astype(q.dtype), overlaps)

        return holding(p, [keys], multiply, transposed=True)

    own = _diagonal(jnp.sum(q.astype(jnp.float32) * k.astype(jnp.float32), 1) * scale, q.dtype)
    return lax.fori_loop(0, _levels(length), add_level, (own, own))


def invert(p: Program, overlaps: Array, beta: Array, length: Array) -> Array:
    """The inverse of `diag(1 / beta)` plus the overlaps below the diagonal, by substitution in blocks that double."""

    def substitute(times_negated: Times) -> Array:
        def add_level(level: Array, inverse: Array) -> Array:
            corners = p.dot(times_negated(inverse).astype(inverse.dtype), inverse)
            return jnp.where(_across_halves(1 << level), narrowed(p, corners, inverse.dtype), inverse)

        return lax.fori_loop(0, _levels(length), add_level, _diagonal(beta, overlaps.dtype))

    return holding(p, [-overlaps], substitute)


def _levels(length: Array) -> Array:
    """How often a block must double to hold `length` tokens.

    At least once: on a path that skips the loop, ptxas can leave a later wgmma's descriptor unset.
    """
    return sum((jnp.int32(length > 1 << level) for level in range(1, CHUNK.bit_length() - 1)), jnp.int32(1))


def _diagonal(vector: Array, dtype: Any) -> Array:
    row, column = token_pairs()
    return jnp.where(row == column, spread(vector, row), 0.0).astype(dtype)


def _across_halves(half: Array) -> Array:
    """The pairs whose row is in the second half of a block of `2 * half` tokens, and whose column is in its first."""
    row, column = token_pairs()
    return jnp.where((row & half) != 0, (row & -half) - half, -1) == (column & -half)
