"""Finding a program's queries, and the keys that they see."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ...interop.contracts.attention import MAX_SPAN
from ...interop.plans.attention import MAX_SPLITS
from ..targets.base import Program, Scalar, divide
from ..targets.pages import Paged, Pages, Span
from .problem import Problem, Refs, entry_of


class Sequence(NamedTuple):
    """The sequence that owns a tile. The padding rows have one that is not `real`, and has no keys.

    Keys are counted from the start of their first page. Where they lie end to end, the first is therefore `skew`.
    """

    index: Array  # type: ignore[assignment]
    real: Array
    start: Array
    stop: Array
    first_entry: Scalar
    skew: Scalar
    length: Array  # with the skew

    def position(self, row: Array, group: int) -> Array:
        """The key that a packed row of queries has as its own."""
        return divide(row, group) + (self.length - self.stop)

    def visible(self, position: Array, problem: Problem, refs: Refs) -> tuple[Array, Array]:
        """The first and the last key that a position sees, apart from kept keys, if the sequence had no end.

        Every rule gives a stretch that holds the position itself, so their union is one stretch. Neither end ever falls
        as the position rises.
        """
        options, tables, position = problem.options, refs.tables, position - self.skew
        lookahead = MAX_SPAN if options.lookahead is None else options.lookahead
        ahead: Scalar = 0 if options.causal else lookahead
        if tables.causal_sequences is not None:
            ahead = jnp.where(tables.causal_sequences[self.index] != 0, jnp.int32(0), lookahead)
        first = reach = jnp.maximum(position - ((options.window or MAX_SPAN) - 1), 0)
        if options.chunk_size:
            chunk = divide(jnp.maximum(position, 0), options.chunk_size)
            first = jnp.maximum(first, (chunk - options.chunk_lookback) * options.chunk_size)

        def widen(entry: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            start, end = (entry_of(tables.prefix_ranges, shape, self.index, entry, side) for side in range(2))
            end = jnp.where(start < end, jnp.minimum(end, MAX_SPAN), -MAX_SPAN)
            inside = (start <= position) & (position <= end)
            low = jnp.maximum(start, reach if options.window_limits_ranges else 0)
            first, last = bounds
            return jnp.where(inside, jnp.minimum(first, low), first), jnp.where(inside, jnp.maximum(last, end), last)

        last = position + ahead
        if (shape := problem.table_shapes.prefix_ranges) and 0 not in shape:
            first, last = lax.fori_loop(0, shape[1], widen, (first, last))
        return first + self.skew, last + self.skew

    def tree_nodes(self, problem: Problem) -> Array:
        """How many of the last keys get a bias from the tree."""
        queries = self.stop - self.start
        return jnp.where(queries <= problem.table_shapes.tree_bias[0], queries, 0)


class Work(NamedTuple):
    """One program's packed rows `[first_row, end_row)`, its columns of values, and its blocks of keys `[begin, end)`.

    Every row sees the whole of the blocks `[unmasked_begin, unmasked_end)`.
    """

    sequence: Sequence
    kv_head: Array
    split: Scalar
    splits: Scalar
    first_row: Array
    end_row: Array
    first_column: Scalar
    span: Span
    begin: Array
    unmasked_begin: Array
    unmasked_end: Array
    end: Array

    @staticmethod
    def of(p: Program, problem: Problem, refs: Refs) -> "Work":
        """Find what program `p` has to do. It has nothing if `first_row >= end_row`."""
        plan, keys, (flat, split, part) = problem.plan, problem.keys, p.ids
        sequence, first_row, split, splits = _find_share(problem, refs, divide(flat, problem.kv_heads), split)

        # The first and last rows bound what any row sees, and what all rows do.
        lowest, last_of_all = sequence.visible(sequence.position(first_row, plan.group), problem, refs)
        all_from, last_of_any = sequence.visible(
            sequence.position(first_row + plan.rows - 1, plan.group), problem, refs
        )
        seen_by_all, seen_by_any = last_of_all + 1, jnp.maximum(jnp.minimum(last_of_any + 1, sequence.length), 0)
        if sees_ahead(problem, refs):
            seen_by_all = jnp.minimum(seen_by_all, sequence.length)
        if refs.tables.tree_bias is not None:
            seen_by_all = jnp.minimum(seen_by_all, sequence.length - sequence.tree_nodes(problem))

        span = Span(sequence.length)
        if problem.options.forgets or refs.block_table is None:
            span = _span_from(jnp.minimum(lowest, seen_by_any), seen_by_any, sequence, problem, refs)
        blocks = divide(seen_by_any + keys - 1, keys)
        share = divide(blocks - span.origin + splits - 1, splits)
        begin = unmasked_begin = jnp.minimum(span.origin + split * share, blocks)
        end = jnp.minimum(begin + share, blocks)
        if span.lowest is not None:
            unmasked_begin = jnp.clip(divide(all_from + keys - 1, keys), begin, end)
        unmasked_end = jnp.minimum(jnp.maximum(divide(seen_by_all, keys), unmasked_begin), end)
        kv_head = lax.rem(jnp.int32(flat), problem.kv_heads)
        tile = (first_row, sequence.stop * plan.group, part * problem.value_width)
        return Work(sequence, kv_head, split, splits, *tile, span, begin, unmasked_begin, unmasked_end, end)

    def is_masked(self, block: Array) -> Array:
        """Whether a block may have keys that some row does not see."""
        late = block >= self.unmasked_end
        return late if self.span.lowest is None else late | (block < self.unmasked_begin)

    def pages(self, problem: Problem, refs: Refs) -> Pages:
        """The keys and the values, then their scale caches if they have any."""
        keys = Paged(refs.k_cache, problem.head_size, problem.head_size)
        values = Paged(refs.v_cache, problem.value_size, problem.value_width, self.first_column)
        arrays, tables, options = [keys, values], refs.tables, problem.options
        if tables.k_scale_cache is not None:
            arrays.append(keys._replace(ref=tables.k_scale_cache))
            arrays.append(values._replace(ref=tables.v_scale_cache, swizzled=options.swizzled_v_scales))
        return Pages(arrays, options.layout, refs.block_table, self.sequence.first_entry, self.kv_head, self.span)


def sees_ahead(problem: Problem, refs: Refs) -> bool:
    """Whether a query may see past its own key, and so must be kept from passing the sequence's end."""
    tables = refs.tables
    return not problem.options.causal or tables.causal_sequences is not None or tables.prefix_ranges is not None


def last_reached(reached: Callable[[Array], Array], last: int) -> Array:
    """The highest index up to `last` that is `reached`, by bisection, or else 0."""

    def bisect(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low + high + 1) >> 1
        started = reached(middle)
        return jnp.where(started, middle, low), jnp.where(started, high, jnp.maximum(middle - 1, low))

    return lax.fori_loop(0, last.bit_length(), bisect, (jnp.int32(0), jnp.int32(last)))[0]


def _find_share(problem: Problem, refs: Refs, program: Array, split: Scalar) -> tuple[Sequence, Array, Scalar, Scalar]:
    """A program's sequence, its first packed row, and which of how many splits it takes."""
    plan = problem.plan
    # The last tiles of a prefill see the most keys, so they start first.
    tile = plan.leading + plan.tiles - 1 - program
    if refs.schedule is None:
        return *_find_rows(problem, refs, tile), split, plan.splits
    leads = program < plan.leading
    entry = jnp.where(leads, refs.schedule[problem.tokens + jnp.minimum(program, plan.leading - 1)], tile * MAX_SPLITS)
    sequence, first_row = _find_rows(problem, refs, divide(entry, MAX_SPLITS))
    splits = refs.schedule[jnp.clip(sequence.start, 0, problem.tokens - 1)]
    first_row = jnp.where(leads | (splits == 0), first_row, sequence.stop * plan.group)
    splits = jnp.maximum(splits, 1)
    # If the starts do not rise, the entry may have been meant for a sequence with more splits.
    return sequence, first_row, jnp.minimum(lax.rem(entry, MAX_SPLITS), splits - 1), splits


def _find_rows(problem: Problem, refs: Refs, tile: Array) -> tuple[Sequence, Array]:
    """A tile's sequence, and its first packed row."""
    plan, start_of = problem.plan, functools.partial(problem.start_of, refs.query_starts)

    def first_tile(sequence: Array) -> Array:
        return divide(start_of(sequence) * plan.group + sequence * plan.slack, plan.rows)

    found = last_reached(lambda sequence: first_tile(sequence) <= tile, problem.sequences)
    real, index = found < problem.sequences, jnp.minimum(found, max(problem.sequences - 1, 0))
    following = jnp.minimum(found + 1, problem.sequences)
    stop = jnp.where(real, start_of(following), problem.tokens)
    if problem.max_pages is None:
        first_key = jnp.clip(refs.kv_bounds[index], 0, problem.max_keys)
        first_entry, skew = divide(first_key, problem.page_size), lax.rem(first_key, problem.page_size)
        length = skew + jnp.where(real, jnp.clip(refs.kv_bounds[following], first_key, problem.max_keys) - first_key, 0)
        sequence = Sequence(index, real, start_of(found), stop, first_entry, skew, length)
    else:
        length = jnp.where(real, jnp.clip(refs.kv_bounds[index], 0, problem.max_keys), 0)
        sequence = Sequence(index, real, start_of(found), stop, index * problem.max_pages, 0, length)
    return sequence, jnp.maximum(sequence.start * plan.group + (tile - first_tile(found)) * plan.rows, 0)


def _span_from(lowest: Array, end: Array, sequence: Sequence, problem: Problem, refs: Refs) -> Span:
    origin = divide(lowest, problem.keys)
    if refs.tables.kept_keys is None or not problem.options.forgets:
        return Span(sequence.length, lowest, origin=origin)
    kept = jnp.minimum(jnp.clip(refs.tables.kept_keys[sequence.index], 0, MAX_SPAN) + sequence.skew, end)
    origin = jnp.maximum(origin - divide(kept + problem.keys - 1, problem.keys), 0)
    return Span(sequence.length, lowest, sequence.skew, kept, origin)
