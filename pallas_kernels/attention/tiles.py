"""What both attention bodies share: finding a program's work, and the running softmax."""

import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ...interop.attention_plan import AttentionPlan
from ...interop.contracts.cache import Layout
from ..targets.base import Program, Ref, Scalar, divide, iota, spread

# The running maximum starts finite, so that a row with every key masked never computes inf - inf.
NO_SCORE = -1e30


@dataclasses.dataclass(frozen=True)
class Problem:
    """All that is known of a call when it is compiled."""

    plan: AttentionPlan
    keys: int
    tokens: int
    sequences: int
    kv_heads: int
    max_pages: int
    page_size: int
    layout: Layout
    scale: float
    zero_padding: bool


class Work(NamedTuple):
    """One program's packed rows `[first_row, end_row)` and blocks of keys `[begin, end)`.

    Blocks before `unmasked_end` are visible to every row. Row `r` sits at position `r // group + shift`.
    """

    sequence: Array
    kv_head: Array
    split: Scalar
    first_row: Array
    end_row: Array
    shift: Array
    length: Array
    begin: Array
    unmasked_end: Array
    end: Array

    @staticmethod
    def of(p: Program, problem: Problem, query_starts: Ref, kv_lengths: Ref) -> "Work":
        """Find what program `p` has to do. It has nothing if `first_row >= end_row`."""
        plan, (flat, split) = problem.plan, p.ids
        # The last tiles of a prefill see the most keys, so they start first.
        tile = plan.tiles - 1 - divide(flat, problem.kv_heads)

        def first_tile(sequence: Array) -> Array:
            return divide(query_starts[sequence] * plan.group + sequence * plan.slack, plan.rows)

        def bisect(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = bounds
            middle = (low + high + 1) >> 1
            started = first_tile(middle) <= tile
            return jnp.where(started, middle, low), jnp.where(started, high, jnp.maximum(middle - 1, low))

        bounds = (jnp.int32(0), jnp.int32(problem.sequences))
        sequence, _ = lax.fori_loop(0, problem.sequences.bit_length(), bisect, bounds)
        real, entry = sequence < problem.sequences, jnp.minimum(sequence, max(problem.sequences - 1, 0))
        stop = jnp.where(real, query_starts[jnp.minimum(sequence + 1, problem.sequences)], problem.tokens)
        stop = jnp.minimum(stop, problem.tokens)
        length = jnp.where(real, jnp.minimum(kv_lengths[entry], problem.max_pages * problem.page_size), 0)
        first_row = jnp.maximum(query_starts[sequence] * plan.group + (tile - first_tile(sequence)) * plan.rows, 0)

        shift = length - stop
        seen_by_all = divide(first_row, plan.group) + shift + 1
        seen_by_any = jnp.maximum(jnp.minimum(divide(first_row + plan.rows - 1, plan.group) + shift + 1, length), 0)
        blocks = divide(seen_by_any + problem.keys - 1, problem.keys)
        share = divide(blocks + plan.splits - 1, plan.splits)
        begin = jnp.minimum(split * share, blocks)
        end = jnp.minimum(begin + share, blocks)
        unmasked_end = jnp.minimum(jnp.maximum(divide(seen_by_all, problem.keys), begin), end)
        kv_head = lax.rem(jnp.int32(flat), problem.kv_heads)
        return Work(entry, kv_head, split, first_row, stop * plan.group, shift, length, begin, unmasked_end, end)

    def masked(self, scores: Array, block: Array, group: int) -> Array:
        """Hide each row's later keys. Rows from `end_row` on see too many, but are never stored."""
        position = divide(self.first_row + iota(scores.shape, 0), group) + self.shift
        return jnp.where(iota(scores.shape, 1) <= position - block * scores.shape[1], scores, -math.inf)


class Softmax(NamedTuple):
    """A softmax-weighted sum in progress, in base 2."""

    peak: Array
    total: Array
    weighted: Array

    @staticmethod
    def empty(rows: int, width: int) -> "Softmax":
        """The state before any key."""
        return Softmax(
            jnp.full(rows, NO_SCORE, jnp.float32), jnp.zeros(rows, jnp.float32), jnp.zeros((rows, width), jnp.float32)
        )

    def weigh(self, scores: Array, scale: float) -> tuple[Array, "Softmax"]:
        """A block's weights, and the state to which their product with the values is still to be added.

        `scale` must be positive. It then commutes with the maximum, and joins the subtraction as one fused operation.
        """
        scale /= math.log(2)
        peak = jnp.maximum(self.peak, jnp.max(scores, 1) * scale)
        weights, decay = jnp.exp2(scores * scale - spread(peak, scores)), jnp.exp2(self.peak - peak)
        total = self.total * decay + jnp.sum(weights, 1)
        return weights, Softmax(peak, total, self.weighted * spread(decay, self.weighted))

    def store(self, p: Program, problem: Problem, work: Work, query_starts: Ref, out: Ref, lse: Ref | None) -> None:
        """Write the result into `out` and `lse`, both `[tokens, kv_heads, group, splits, ...]`."""
        end_row = work.end_row
        if not problem.zero_padding and problem.plan.splits == 1:
            end_row = jnp.minimum(end_row, query_starts[problem.sequences] * problem.plan.group)
        part = (slice(None), work.kv_head, slice(None), work.split)
        attended = self.weighted * spread(jnp.where(self.total == 0, 0, 1 / self.total), self.weighted)
        p.store_rows(out.at[part], work.first_row, end_row, attended)
        if lse is not None:
            logs = self.peak * math.log(2) + jnp.log(self.total)
            p.store_rows(lse.at[part], work.first_row, work.end_row, spread(logs, attended))
