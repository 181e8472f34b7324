"""Sampling without a sort. One program streams a row of logits a few times; after the first, it comes from L2.

The noise is fixed by the seed, so the answer is the best-scoring kept token. A draw takes the best-scoring candidate
and checks it against the filters. If it fails, so does all that ranks behind it, and the next draw looks only ahead of
it. That halves the candidates' probability on average, and ends at exactly the token that sorting would give.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from ..interop.contracts import sampling as contracts
from .targets import dispatch
from .targets.base import Block, Program, Ref, Target, iota, next_power_of_2

__all__ = ["sample"]

_MAX_CHUNK = 8192
_LARGEST = float(np.finfo(np.float32).max)


def sample(
    logits: Array, temperature: Array, top_k: Array, top_p: Array, seeds: Array, steps: Array
) -> tuple[Array, Array]:
    """Draw int32 tokens, with float32 logprobs, from float `logits` `[rows, vocabulary]`. Overwrites nothing.

    The other arguments are `[rows]`: float32 `temperature` and `top_p`, int32 `top_k`, `seeds` and `steps`.
    """
    arrays = (logits, temperature, top_k, top_p, seeds, steps)
    return dispatch(_sample, contracts.sample(*arrays), *arrays)


class Mark(NamedTuple):
    """A place in the ranking."""

    logit: Array
    token: Array

    def behind(self, values: Array, ids: Array) -> Array:
        """Where the mark ranks behind a chunk's tokens."""
        return (values > self.logit) | ((values == self.logit) & (ids < self.token))


@dataclasses.dataclass(frozen=True)
class Row:
    """One row of logits, and the passes over it."""

    p: Program
    ref: Ref
    vocabulary: int
    chunk: int

    def fold[C](self, step: Callable[[Array, Array, C], C], carry: C) -> C:
        """Run `step(values, ids, carry)` over the chunks."""
        chunks = pl.cdiv(self.vocabulary, self.chunk)

        def load(index: Array) -> Array:
            return self.p.load(self.ref.at[:, pl.ds(pl.multiple_of(index * self.chunk, self.chunk), self.chunk)])

        def visit(index: Array, state: tuple[Array, C]) -> tuple[Array, C]:
            # One program has too few threads to hide a load's latency, so the next chunk is always on its way.
            values, upcoming = state[0].astype(jnp.float32), load(jnp.minimum(index + 1, chunks - 1))
            ids = index * self.chunk + iota(values.shape, 1)
            is_number = (ids < self.vocabulary) & (values >= -math.inf)
            return upcoming, step(jnp.where(is_number, jnp.minimum(values, _LARGEST), -math.inf), ids, state[1])

        return lax.fori_loop(0, chunks, visit, (load(jnp.int32(0)), carry))[1]

    def scan(self) -> tuple[Mark, Array]:
        """The first-ranked token, and the sum of `exp(logit - its logit)`."""

        def step(values: Array, ids: Array, carry: tuple[Mark, Array]) -> tuple[Mark, Array]:
            best, total = carry
            peak = jnp.maximum(best.logit, self.p.reduce("max", values))
            token = lax.cond(peak > best.logit, lambda: self._first(values == peak, ids), lambda: best.token)
            shift = jnp.maximum(peak, -_LARGEST)
            total = total * jnp.exp(best.logit - shift) + self.p.reduce("sum", jnp.exp(values - shift))
            return Mark(peak, token), total

        return self.fold(step, (Mark(jnp.float32(-math.inf), jnp.int32(0)), jnp.float32(0)))

    def tally_ahead(self, mark: Mark, scaled: Callable[[Array], Array]) -> tuple[Array, Array]:
        """How many tokens rank ahead of `mark`, and their unnormalized probability."""

        def step(values: Array, ids: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            ahead = mark.behind(values, ids)
            mass = self.p.reduce("sum", jnp.where(ahead, jnp.exp(scaled(values)), 0))
            return carry[0] + self._count(ahead), carry[1] + mass

        return self.fold(step, (jnp.float32(0), jnp.float32(0)))

    def draw(self, mark: Mark, score: Callable[[Array, Array], Array]) -> Mark:
        """The token with the best score among those ahead of `mark`."""

        def step(values: Array, ids: Array, carry: tuple[Array, Mark]) -> tuple[Array, Mark]:
            scores = jnp.where(mark.behind(values, ids), score(values, ids), -math.inf)
            top = self.p.reduce("max", scores)

            def winner() -> tuple[Array, Mark]:
                token = self._first(scores == top, ids)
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

    def _first(self, chosen: Array, ids: Array) -> Array:
        return self.p.reduce("min", jnp.where(chosen, ids, self.vocabulary))


def _sample(target: Target, logits: Array, *settings: Array) -> list[Array]:
    rows, vocabulary = logits.shape
    chunk = min(max(next_power_of_2(vocabulary), 128), _MAX_CHUNK)

    def sample_kernel(p: Program, *refs: Ref) -> None:
        *settings, logits, tokens, logprobs = refs
        temperature, top_k, top_p, seed, step = (setting[p.ids[0]] for setting in settings)
        row = Row(p, logits, vocabulary, chunk)
        first, total = row.scan()
        alive = first.logit > -math.inf
        chosen = lax.cond(
            alive & (temperature >= contracts.MIN_TEMPERATURE),
            lambda: _draw_kept(row, first.logit, temperature, top_k, top_p, _gumbel(seed, step)),
            lambda: first,
        )
        tokens[p.ids[0]] = chosen.token
        logprobs[p.ids[0]] = jnp.where(alive, chosen.logit - first.logit - jnp.log(total), -math.inf)

    padded = pl.cdiv(vocabulary, chunk) * chunk
    return target.launch(
        sample_kernel,
        grid=(rows,),
        tile=(1, chunk),
        scalars=settings,
        inputs=[Block(logits.reshape(rows, 1, vocabulary), (None, 1, padded), lambda row, *_: (row, 0, 0))],
        scalar_outputs=[jax.ShapeDtypeStruct((rows,), dtype) for dtype in (jnp.int32, jnp.float32)],
    )


def _draw_kept(
    row: Row, peak: Array, temperature: Array, top_k: Array, top_p: Array, noise: Callable[[Array], Array]
) -> Mark:
    coldness = 1 / jnp.minimum(temperature, 1e30)
    limits_count, limits_mass = (top_k > 0) & (top_k < row.vocabulary), top_p < 1
    k = jnp.where(limits_count, top_k, row.vocabulary).astype(jnp.float32)

    def scaled(values: Array) -> Array:
        return (values - peak) * coldness

    def nucleus(floor: Array, _: Array) -> tuple[Array, Array]:
        bits = contracts.significant_bits(row.ref)
        floor = _only_if(limits_count, lambda _: (row.kth_largest(k, bits),), floor)[0]
        count, mass = row.tally_ahead(Mark(floor, jnp.int32(0)), scaled)
        return floor, top_p * (mass + (k - count) * jnp.exp(scaled(floor)))

    floor, budget = _only_if(limits_mass, nucleus, jnp.float32(-math.inf), jnp.float32(math.inf))

    def attempt(carry: tuple[Mark, Array]) -> tuple[Mark, Array]:
        drawn = row.draw(carry[0], lambda values, ids: scaled(values) + noise(ids))
        zeros = jnp.float32(0), jnp.float32(0)
        count, mass = _only_if(limits_count | limits_mass, lambda *_: row.tally_ahead(drawn, scaled), *zeros)
        return drawn, jnp.where((count >= k) | (mass >= budget), count, 0)

    # An attempt carries how many tokens rank ahead of a rejected one: 0 ends the search.
    everything = Mark(floor, jnp.int32(row.vocabulary))
    return lax.while_loop(lambda carry: carry[1] > 0, attempt, (everything, jnp.float32(1)))[0]


def _only_if(needed: Array, update: Callable[..., tuple[Array, ...]], *values: Array) -> tuple[Array, ...]:
    # A loop of no or one turn: Pallas-Triton cannot return a constant from a conditional.
    return lax.fori_loop(0, needed.astype(jnp.int32), lambda _, values: update(*values), values)


def _float_at(rank: Array, shape: tuple[int, ...]) -> Array:
    """The float32 that is `rank` steps from zero, within -inf and the largest finite one. Only tiles can be bitcast."""
    rank = jnp.full(shape, jnp.clip(rank, -0x7F800000, 0x7F7FFFFF))
    magnitude = lax.bitcast_convert_type(jnp.abs(rank), jnp.float32)
    return jnp.where(rank < 0, -magnitude, magnitude)


def _gumbel(seed: Array, step: Array) -> Callable[[Array], Array]:
    inner = mix(seed + wrapped(contracts.GOLDEN))
    outer = mix(inner ^ mix(step + wrapped(contracts.GOLDEN)))

    def noise(ids: Array) -> Array:
        bits = mix(mix(ids ^ inner) + outer)
        uniform = jnp.minimum((lax.shift_right_logical(bits, 1).astype(jnp.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
        # The winners have the smallest draws, where 1 - uniform would round their digits away.
        series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform * (1 / 4))))
        return -jnp.log(jnp.where(uniform < 1 / 32, series, -jnp.log(1 - uniform)))

    return noise


def mix(bits: Array) -> Array:
    """MurmurHash3's finalizer."""
    for shift, multiplier in zip((16, 13), contracts.MIX_MULTIPLIERS, strict=True):
        bits = (bits ^ lax.shift_right_logical(bits, shift)) * wrapped(multiplier)
    return bits ^ lax.shift_right_logical(bits, 16)


def wrapped(word: int) -> int:
    """The int32 that has these bits."""
    return (word + 2**31) % 2**32 - 2**31
