"""A stable counting sort.

The routes are cut into chunks. A program needs each key's count over all the routes, which says where the key starts,
and over the chunks before its own, which says where its routes go from there. With few routes every program counts them
all for itself, and one launch is enough. With many, a first launch counts each chunk.
"""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ..targets.base import LIST, Program, Ref, Scalar, Target, divide, list_length
from .lists import indices, or_new

# The most routes that a program counts at once. More are counted by a launch of their own.
SPAN = 1024
# The routes that a program ranks against each other at once.
STEP = LIST[1]
# The counts that a program adds up at once.
TABLE_TILE = 4096


@dataclasses.dataclass(frozen=True)
class Sort:
    """How the routes get their keys, and how they are cut into chunks of `steps` steps."""

    routes: int
    top_k: int
    experts: int
    # More than `experts` if dropped routes are sorted too.
    keys: int
    steps: int

    @staticmethod
    def of(target: Target, ids: Array, experts: int, keys: int) -> "Sort":
        # Every program reads the whole table of counts, so the number of chunks must not grow with the routes.
        steps = 1 if ids.size <= SPAN else pl.cdiv(ids.size, STEP * max(target.processors // 2, 1))
        return Sort(ids.size, max(ids.shape[1], 1), experts, keys, steps)

    @property
    def chunks(self) -> int:
        return max(pl.cdiv(self.routes, self.steps * STEP), 1)

    @property
    def bins(self) -> int:
        return list_length(self.keys)

    def count(
        self,
        target: Target,
        ids: Array,
        expert_map: Array | None,
        token_adapters: Array | None = None,
        adapters: int = 1,
    ) -> list[Array | None]:
        """Count the chunks if the routes are many. Returns the scalars that a `Sorter` reads."""
        sources = [ids.reshape(-1), expert_map, token_adapters]
        if self.routes <= SPAN:
            return [*sources, None]
        size = self.steps * STEP
        span = min(list_length(size), SPAN)

        def count_routes_kernel(p: Program, *refs: Ref) -> None:
            sorter, (chunk, adapter), key = Sorter(self, p, *refs), p.ids, indices(self.bins)
            end = jnp.minimum((chunk + 1) * size, self.routes)

            def add(i: Array, counts: Array) -> Array:
                return counts + p.histogram(sorter.keys(chunk * size + i * span + indices(span), end), self.bins)

            counts = lax.fori_loop(0, pl.cdiv(size, span), add, jnp.zeros_like(key))
            p.store_at(sorter.table, (adapter * self.chunks + chunk) * self.keys + key, counts, key < self.keys)

        return sources + target.launch(
            count_routes_kernel,
            grid=(self.chunks, adapters),
            tile=LIST,
            scalars=sources,
            scalar_outputs=[or_new(None, adapters * self.chunks * self.keys)],
        )


@dataclasses.dataclass(frozen=True)
class Sorter:
    """One program's part in a sort. Its ids are its chunk and its adapter."""

    sort: Sort
    p: Program
    ids: Ref
    expert_map: Ref | None
    token_adapters: Ref | None
    table: Ref | None

    def keys(self, route: Array, end: Scalar) -> Array:
        """What each route is sorted by. Those that take no position, and those from `end` on, have -1."""
        p, sort, exists = self.p, self.sort, route < end
        keys = ids = p.load_at(self.ids, route, exists)
        known, stray = exists, jnp.int32(sort.keys - 1)
        if self.expert_map is not None:
            known &= (ids >= 0) & (ids < self.expert_map.shape[0])
            keys, stray = p.load_at(self.expert_map, ids, known), jnp.where(known, sort.experts + ids, stray)
        if self.token_adapters is not None:
            known &= p.load_at(self.token_adapters, divide(route, sort.top_k), exists) == p.ids[1]
        dropped = jnp.where(exists, stray, -1) if sort.keys > sort.experts else -1
        return jnp.where(known & (keys >= 0) & (keys < sort.experts), keys, dropped)

    def first_step(self) -> tuple[Array, Array]:
        """The routes that this program places first, and their keys."""
        route = self.p.ids[0] * (self.sort.steps * STEP) + indices(STEP)
        return route, self.keys(route, self.sort.routes)

    def tally(self) -> tuple[Array, Array]:
        """Each key's count over all the routes, and over the chunks before this program's."""
        p, sort, (own, adapter) = self.p, self.sort, self.p.ids
        if self.table is None:
            route = indices(sort.routes)
            keys = self.keys(route, sort.routes)
            return p.histogram(keys, sort.bins), p.histogram(jnp.where(route < own * STEP, keys, -1), sort.bins)
        key, together = indices(sort.bins), min(max(TABLE_TILE // sort.bins, 1), sort.chunks)

        def add(i: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            total, before = sums
            for chunk in (i * together + j for j in range(together)):
                exists = key < sort.keys * (chunk < sort.chunks).astype(jnp.int32)
                counts = p.load_at(self.table, (adapter * sort.chunks + chunk) * sort.keys + key, exists)
                total, before = total + counts, before + counts * (chunk < own).astype(jnp.int32)
            return total, before

        return lax.fori_loop(0, pl.cdiv(sort.chunks, together), add, (jnp.zeros_like(key), jnp.zeros_like(key)))

    def deal(self, route: Array, keys: Array, cursors: Array, write: Callable[[Array, Array, Array], None]) -> None:
        """From the first step on, give each route the next position of its key: `write(routes, keys, positions)`."""
        p, sort = self.p, self.sort

        def place(route: Array, keys: Array, cursors: Array) -> None:
            write(route, keys, p.take(cursors, keys) + p.rank(keys, sort.bins))

        def step(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            route, keys, cursors = state
            following = self.keys(route + STEP, sort.routes)
            place(route, keys, cursors)
            return route + STEP, following, cursors + p.histogram(keys, sort.bins)

        state = (route, keys, cursors)
        place(*(lax.fori_loop(1, sort.steps, step, state) if sort.steps > 1 else state))
