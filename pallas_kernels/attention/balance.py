"""Splits each sequence's keys by its share of the batch. `interop/plans/attention.py` describes the schedule."""

import jax.numpy as jnp
from jax import Array, lax

from ...interop.plans.attention import MAX_SPLITS, MIN_KEYS_PER_SPLIT
from ..sorting.lists import indices, launch_on_lists, or_new
from ..targets.base import Program, Ref, divide
from .problem import Problem


def balance(problem: Problem, query_starts: Array, kv_bounds: Array, most_keys: int) -> Array:
    """The schedule of a plan that has `leading` programs, for queries that see up to `most_keys`."""
    plan, tokens, sequences = problem.plan, problem.tokens, problem.sequences

    def balance_kernel(p: Program, query_starts: Ref, kv_bounds: Ref, schedule: Ref) -> None:
        sequence = indices(sequences + 1)
        real = sequence < sequences
        start, stop = (jnp.clip(p.load_at(query_starts, sequence + side, real), 0, tokens) for side in range(2))
        length = p.load_at(kv_bounds, sequence, real)
        if problem.max_pages is None:
            length = p.load_at(kv_bounds, sequence + 1, real) - length
        tiles = divide(jnp.maximum(stop - start, 0) * plan.group + (plan.rows - 1), plan.rows)
        units = divide(jnp.clip(length, 0, most_keys), MIN_KEYS_PER_SPLIT)
        work = p.reduce("sum", tiles * units)
        share = divide(work + (plan.leading - 1), plan.leading)
        splits = jnp.minimum(divide(units, jnp.full_like(units, jnp.maximum(share, 1))), plan.splits)
        if plan.evens_waves:
            busy = jnp.where(units > 0, tiles, 0)
            all_busy = p.reduce("sum", busy)
            straggling = jnp.where(p.prefix_sum(busy) - busy < lax.rem(all_busy, plan.leading), busy, 0)
            ways = jnp.minimum(divide(plan.leading, jnp.maximum(p.reduce("sum", straggling), 1)), plan.splits)
            is_even = 4 * divide(work, jnp.maximum(all_busy, 1)) >= 3 * p.reduce("max", units)
            evened = jnp.where(straggling > 0, jnp.minimum(units, ways), 0)
            splits += (evened - splits) * ((all_busy > plan.leading) & is_even).astype(jnp.int32)

        def owners(ends: Array, place: Array) -> Array:
            """How many of the sequences end at or before each place. Past them all, there are no splits."""
            return p.prefix_sum(p.histogram(jnp.where(real, ends, -1), place.shape[1]))

        token = indices(tokens)
        p.store_at(schedule, token, p.take(splits, owners(stop, token)), token < tokens)

        ends, program = p.prefix_sum(tiles * splits), indices(plan.leading)
        owner = owners(ends, program)
        place, count = program - p.take(ends - tiles * splits, owner), jnp.maximum(p.take(splits, owner), 1)
        first_tile = p.take(divide(start * plan.group + sequence * plan.slack, plan.rows), owner)
        entry = (first_tile + divide(place, count)) * MAX_SPLITS + lax.rem(place, count)
        entry = jnp.where(owner < sequences, entry, plan.tiles * MAX_SPLITS)
        p.store_at(schedule, tokens + program, entry, program < plan.leading)

    schedule = or_new(None, tokens + plan.leading)
    return launch_on_lists(problem.target, balance_kernel, (1,), [query_starts, kv_bounds], [schedule])[0]
