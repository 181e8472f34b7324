"""What is done to a tile's scores before the softmax. They are in base 2."""

import math

import jax.numpy as jnp
from jax import Array, lax

from ...interop.polynomials import LOG2_E
from ..activation import soft_capped
from ..targets.base import Program, Scalar, divide, iota, spread
from ..targets.mosaic_warps import WARP_ROWS, WarpProgram
from ..targets.picking import pick
from .problem import Problem, Refs, entry_of
from .work import Work, sees_ahead

# In a loop, each head's load would wait for the one before.
_UNROLLED_HEADS = 8
_FEW_ROWS = 64


class Scoring:
    """Works out once what each row needs, and applies it to every block."""

    def __init__(self, p: Program, problem: Problem, refs: Refs, work: Work, rows: int, scale: Array | float) -> None:
        self._p, self._problem, self._refs, self._work, self._scale = p, problem, refs, work, scale
        row = iota((rows,), 0)
        self._row = work.first_row + (row & (WARP_ROWS - 1) if isinstance(p, WarpProgram) else row)
        self._position = work.sequence.position(self._row, problem.plan.group)
        self._first, self._last = work.sequence.visible(self._position, problem, refs)
        # Otherwise only rows from `end_row` on see too much, and they are never stored.
        if sees_ahead(problem, refs):
            self._last = jnp.minimum(self._last, work.sequence.length - 1)
        self._slopes = self.by_head("alibi_slopes")

    def by_head(self, name: str) -> Array | None:
        """Each row's entry of a table whose last axis is the query heads, in base 2."""
        table, shape = getattr(self._refs.tables, name), getattr(self._problem.table_shapes, name)
        if table is None:
            return None
        group, work = self._problem.plan.group, self._work
        member = self._row - divide(self._row, group) * group

        def fill(which: Scalar, entries: Array) -> Array:
            entry = entry_of(table, shape, work.sequence.index, work.kv_head * group + which)
            return jnp.where(member == which, entry * LOG2_E, entries)

        entries = jnp.zeros(member.shape, jnp.float32)
        if group > _UNROLLED_HEADS:
            return lax.fori_loop(0, group, fill, entries)
        for which in range(group):
            entries = fill(which, entries)
        return entries

    def offsets(self, shape: tuple[int, ...]) -> Array:
        """Each score's key, counted from its block's first."""
        if isinstance(self._p, WarpProgram):
            return iota(shape, 1) + divide(iota(shape, 0), WARP_ROWS) * shape[1]
        return iota(shape, 1)

    def __call__(self, products: Array, first_key: Array, masked: Array | None = None) -> tuple[Array, Array | float]:
        """A block's scores, and the positive factor that they still lack. `masked` may say that no mask is needed."""
        options, scores, scale = self._problem.options, products, self._scale
        has_tree = self._refs.tables.tree_bias is not None
        if options.soft_cap or self._slopes is not None or has_tree:
            scores, scale = scores * by_row(scale, scores), 1.0
        if options.soft_cap:
            numerator, denominator = soft_capped(scores, options.soft_cap * LOG2_E)
            scores = numerator / denominator
        if self._slopes is not None:
            ahead = (self._position - first_key).astype(jnp.float32)
            distance = spread(ahead, scores) - self.offsets(scores.shape).astype(jnp.float32)
            distance = jnp.sqrt(jnp.maximum(distance, 0)) if options.alibi_sqrt else jnp.abs(distance)
            scores -= spread(self._slopes, scores) * distance
        if has_tree:
            scores = self._with_tree(scores, first_key)
        if masked is None:
            return self._masked(scores, first_key), scale
        return lax.cond(masked, lambda scores: self._masked(scores, first_key), lambda scores: scores, scores), scale

    def _masked(self, scores: Array, first_key: Array) -> Array:
        offset, span = self.offsets(scores.shape), self._work.span
        # Two bits of a key's offset come from its thread. The rest is a literal, which then needs no register.
        common, own = (offset & ~6, offset & 6) if self._problem.plan.rows > _FEW_ROWS else (offset, 0)
        seen = common <= spread(self._last - first_key, scores) - own
        if span.lowest is not None:
            seen &= span.or_kept(common >= spread(self._first - first_key, scores) - own, first_key + offset)
        return jnp.where(seen, scores, -math.inf)

    def _with_tree(self, scores: Array, first_key: Array) -> Array:
        sequence = self._work.sequence
        root = sequence.length - sequence.tree_nodes(self._problem)

        def biased(scores: Array) -> Array:
            # A key past the tree is past the sequence's end too, and will be masked.
            query, key = spread(self._position - root, scores), first_key - root + self.offsets(scores.shape)
            bias = lax.bitcast_convert_type(pick(self._p, self._refs.tables.tree_bias, query, key), jnp.float32)
            return scores + jnp.where(key >= 0, bias * LOG2_E, 0)

        return lax.cond(first_key + self._problem.keys > root, biased, lambda scores: scores, scores)


def by_row(factor: Array | float, like: Array) -> Array | float:
    """A scalar as it is, or each row's factor spread over a tile."""
    return factor if isinstance(factor, float) or not factor.ndim else spread(factor, like)
