"""The passes over a row's candidates, which are its short list or else all its logits."""

import dataclasses
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ..targets.base import Program, Ref
from .sifting import as_ranked


class Mark(NamedTuple):
    """A place in the ranking."""

    logit: Array
    token: Array

    def behind(self, values: Array, ids: Array) -> Array:
        """Where the mark ranks behind a chunk's tokens."""
        return (values > self.logit) | ((values == self.logit) & (ids < self.token))


@dataclasses.dataclass(frozen=True)
class Candidates:
    """`chunks` chunks of a row of `logits`. The first is already loaded, with its `ids`, and may be the short list."""

    p: Program
    logits: Ref
    vocabulary: int
    first: Array
    ids: Array
    chunks: Array | Literal[1]

    def load_chunk(self, index: Array | int) -> Array:
        """The logits as they are stored."""
        size = self.ids.shape[1]
        start = index * size if isinstance(index, int) else pl.multiple_of(index * size, size)
        return self.p.load(self.logits.at[:, pl.ds(start, size)])

    def fold[C](self, step: Callable[[Array, Array, C], C], carry: C) -> C:
        """Run `step(values, ids, carry)` over the chunks."""

        def visit(index: Array, state: tuple[Array, C]) -> tuple[Array, C]:
            last = self.chunks - 1
            # One program has too few threads to hide a load's latency, so the next chunk is always on its way.
            upcoming = state[0] if isinstance(self.chunks, int) else self.load_chunk(jnp.minimum(index + 1, last))
            ids = index * self.ids.shape[1] + self.ids
            return upcoming, step(as_ranked(state[0], ids, self.vocabulary), ids, state[1])

        return lax.fori_loop(0, self.chunks, visit, (self.first, carry))[1]

    def tally_ahead(self, mark: Mark, weigh: Callable[[Array], Array]) -> tuple[Array, Array]:
        """How many tokens rank ahead of `mark`, and their unnormalized probability."""

        def step(values: Array, ids: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            ahead = mark.behind(values, ids)
            mass = self.p.reduce("sum", jnp.where(ahead, weigh(values), 0))
            return carry[0] + self._count(ahead), carry[1] + mass

        return self.fold(step, (jnp.float32(0), jnp.float32(0)))

    def draw(self, mark: Mark, score: Callable[[Array, Array], Array]) -> Mark:
        """The token with the best score among those ahead of `mark`."""

        def step(values: Array, ids: Array, carry: tuple[Array, Mark]) -> tuple[Array, Mark]:
            scores = jnp.where(mark.behind(values, ids), score(values, ids), -math.inf)
            top = self.p.reduce("max", scores)

            def winner() -> tuple[Array, Mark]:
                token = self.first_of(scores == top, ids)
                return top, Mark(self.p.reduce("max", jnp.where(ids == token, values, -math.inf)), token)

            return lax.cond(top > carry[0], winner, lambda: carry)

        return self.fold(step, (jnp.float32(-math.inf), mark))[1]

    def kth_largest(self, k: Array, bits: int) -> Array:
        """Search the floats in order, two bits a pass, for the largest that `k` logits reach."""

        def narrow(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            rank, stride = carry

            def count(values: Array, _: Array, counts: list[Array]) -> list[Array]:
                pivots = (_float_at(rank + digit * stride, values.shape) for digit in (1, 2, 3))
                return [n + self._count(values >= pivot) for n, pivot in zip(counts, pivots, strict=True)]

            reached = self.fold(count, [jnp.float32(0)] * 3)
            return rank + sum(jnp.where(n >= k, stride, 0) for n in reached), stride >> 2

        rank, _ = lax.fori_loop(0, bits // 2, narrow, (jnp.int32(-(2**31)), jnp.int32(2**30)))

        def least_reaching(values: Array, _: Array, least: Array) -> Array:
            reaching = jnp.where(values >= _float_at(rank, values.shape), values, math.inf)
            return jnp.minimum(least, self.p.reduce("min", reaching))

        return self.fold(least_reaching, jnp.float32(math.inf))

    def _count(self, chosen: Array) -> Array:
        return self.p.reduce("sum", jnp.where(chosen, 1.0, 0.0))

    def first_of(self, chosen: Array, ids: Array) -> Array:
        """The lowest of the chosen tokens."""
        return self.p.reduce("min", jnp.where(chosen, ids, self.vocabulary))


def _float_at(rank: Array, shape: tuple[int, ...]) -> Array:
    """The float32 that is `rank` steps from zero, within -inf and the largest finite one. Only tiles can be bitcast."""
    rank = jnp.full(shape, jnp.clip(rank, -0x7F800000, 0x7F7FFFFF))
    magnitude = lax.bitcast_convert_type(jnp.abs(rank), jnp.float32)
    return jnp.where(rank < 0, -magnitude, magnitude)
