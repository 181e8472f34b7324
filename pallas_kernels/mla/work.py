"""Finding a program's queries and keys, and storing what it makes of them."""

import math
from collections.abc import Callable
from typing import NamedTuple, cast

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ...interop.contracts.attention import Tables
from ...interop.formats import FP8
from ...interop.plans.attention import LEAST_SCALE
from ...interop.polynomials import LOG2_E
from ..attention import problem as attention
from ..attention import work as ragged
from ..attention.softmax import NO_SCORE, Softmax
from ..cache.codes import from_fp8
from ..targets.base import Program, Ref, Scalar, divide, iota, spread
from ..targets.sources import Source
from .problem import Problem, Refs

# Of the tile that carries one number for each row to its store.
_NARROWEST = 16


class Work(NamedTuple):
    """One program's packed rows `[first_row, end_row)`, and its keys. In sparse attention there is no `sequence`."""

    problem: Problem
    refs: Refs
    first_row: Array
    end_row: Array
    split: Scalar
    splits: Scalar
    sources: list[Source]
    sequence: ragged.Sequence | None

    @staticmethod
    def of(p: Program, problem: Problem, refs: Refs) -> "Work":
        """Find what program `p` has to do. It has nothing if `first_row >= end_row`."""
        return _of_token(p, problem, refs) if refs.query_starts is None else _of_sequence(p, problem, refs)

    @property
    def blocks(self) -> Scalar:
        """How many blocks of keys it takes, of all sources."""
        return sum(source.end - source.begin for source in self.sources)

    def queries(self, p: Program, first: int, width: int) -> Array:
        """Some columns of the queries, all on one side of the value's end."""
        problem, ref = self.problem, self.refs.q
        if first >= problem.value_size and self.refs.q_rope is not None:
            ref, first = self.refs.q_rope, first - problem.value_size
        tile = p.load_rows(ref.at[:, :, first : first + width], self.first_row, self.end_row, problem.plan.rows)
        if tile.dtype == FP8 and problem.target.is_gpu:
            tile = tile.astype(jnp.float16)  # The only type to which Hopper widens it directly.
        return (tile if tile.dtype == problem.operands else from_fp8(tile, FP8)).astype(problem.operands)

    def score_factor(self) -> Array | float:
        """The positive factor from products to scores in base 2."""
        scales = [ref[0] for ref in (self.refs.q_scale, self.refs.cache_scale) if ref is not None]
        factor = self.problem.scale * LOG2_E
        return jnp.maximum(math.prod(scales) * factor, LEAST_SCALE) if scales else factor

    def first_state(self) -> Softmax:
        """The softmax before any key. Its sums are kept apart from it."""
        rows = self.problem.plan.rows
        return Softmax(jnp.full(rows, NO_SCORE, jnp.float32), jnp.zeros(rows, jnp.float32), cast(Array, None))

    def seen_in_sequence(self, first_key: Array) -> Array:
        """Whether each row sees each key of a block, in dense attention."""
        assert self.sequence is not None
        shape, last = (self.problem.plan.rows, self.problem.keys), self.sequence.length - 1 - first_key
        if self.problem.options.causal:  # Rows from `end_row` on see too much, but are never stored.
            last = self.sequence.position(self.first_row + iota(shape[:1], 0), self.problem.plan.group) - first_key
            last = lax.broadcast_in_dim(last, shape, (0,))
        return iota(shape, 1) <= last

    def finish(self, p: Program, state: Softmax) -> Array:
        """Store what is wanted of each row's scores, and return the factor from its sums to its result."""
        (peak, total, _), refs, plan = state, self.refs, self.problem.plan
        empty = total == 0

        def store(ref: Ref | None, values: Array, otherwise: float) -> None:
            if ref is not None:
                tile = lax.broadcast_in_dim(jnp.where(empty, otherwise, values), (plan.rows, _NARROWEST), (0,))
                p.store_rows(ref.at[:, :, self.split], self.first_row, self.end_row, tile)

        logs = peak * math.log(2) + jnp.log(total)
        self._deliver(lambda ref: store(ref, logs, self.problem.empty_lse), refs.lse, refs.whole_lse)
        store(refs.max_scores, peak * math.log(2), -math.inf)
        if refs.sinks is not None:
            sinks = p.load_rows(refs.sinks, self.first_row - (self.end_row - plan.group), plan.group, plan.rows)
            total += jnp.exp2(jnp.sum(sinks, 1) * LOG2_E - peak)
        return jnp.where(empty, 0, (1 if refs.cache_scale is None else refs.cache_scale[0]) / total)

    def store(self, p: Program, first: int, width: int, sums: Array, factors: Array) -> None:
        """Write some columns of the result."""
        problem, end_row = self.problem, self.end_row
        if not problem.zero_padding:
            used = problem.start_of(self.refs.query_starts, problem.sequences)
            end_row = jnp.minimum(end_row, used * problem.plan.group)
        attended = sums * spread(factors, sums)

        def store(ref: Ref) -> None:
            p.store_rows(ref.at[:, :, self.split, first : first + width], self.first_row, end_row, attended)

        self._deliver(store, self.refs.out, self.refs.whole_out)

    def _deliver(self, store: Callable[[Ref], None], usual: Ref, whole: Ref) -> None:
        if self.refs.schedule is None:
            store(usual)
        else:
            lax.cond(self.splits == 1, lambda: store(whole), lambda: store(usual))


def _of_sequence(p: Program, problem: Problem, refs: Refs) -> Work:
    bounds = (refs.table, refs.query_starts, refs.counts, refs.schedule)
    work = ragged.Work.of(p, problem, attention.Refs(*bounds, Tables(), refs.q, refs.cache, refs.cache, refs.out, None))
    keys = (work.sequence.index, work.sequence.length, work.begin, work.end)
    source = Source(refs.cache, refs.table, problem.strips, problem.page_size, False, *keys)
    return Work(problem, refs, work.first_row, work.end_row, work.split, work.splits, [source], work.sequence)


def _of_token(p: Program, problem: Problem, refs: Refs) -> Work:
    """The blocks of both caches, one after the other, are split evenly."""
    plan, (tile, split, _) = problem.plan, p.ids
    tiles = pl.cdiv(plan.group, plan.rows)
    token = divide(tile, tiles)
    counts = [
        jnp.int32(capacity) if ref is None else jnp.clip(ref[token], 0, capacity)
        for ref, capacity in zip((refs.counts, refs.extra_counts), problem.capacities, strict=False)
    ]
    blocks = [divide(count + problem.keys - 1, problem.keys) for count in counts]
    each = divide(sum(blocks) + plan.splits - 1, plan.splits)
    sources = []
    for i, (cache, table) in enumerate([(refs.cache, refs.table), (refs.extra_cache, refs.extra_table)][: len(counts)]):
        begin, end = (jnp.clip((split + side) * each - sum(blocks[:i]), 0, blocks[i]) for side in range(2))
        sources.append(Source(cache, table, problem.strips, problem.page_sizes[i], True, token, counts[i], begin, end))
    first_row = token * plan.group + (tile - token * tiles) * plan.rows
    return Work(problem, refs, first_row, (token + 1) * plan.group, split, plan.splits, sources, None)
