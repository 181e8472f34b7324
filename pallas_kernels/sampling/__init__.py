"""Sampling without a sort. A first launch sifts each row into a short list, which most filters need not look beyond.

The noise is fixed by the seed, so the answer is the best-scoring kept token. A draw takes the best-scoring candidate
and checks it against the filters. If it fails, so does all that ranks behind it, and the next draw looks only ahead of
it. That halves the candidates' probability on average, and ends at exactly the token that sorting would give.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ...interop.contracts import sampling as contracts
from ...interop.plans.sampling import Sift
from ..targets import dispatch
from ..targets.base import Block, Program, Ref, Target, iota
from .noise import gumbel
from .passes import Candidates, Mark
from .sifting import Summary, as_ranked, coldness_of, merged, sift, weight

__all__ = ["sample"]


def sample(
    logits: Array, temperature: Array, top_k: Array, top_p: Array, seeds: Array, steps: Array
) -> tuple[Array, Array]:
    """Draw int32 tokens, with float32 logprobs, from float `logits` `[rows, vocabulary]`. Overwrites nothing.

    The other arguments are `[rows]`: float32 `temperature` and `top_p`, int32 `top_k`, `seeds` and `steps`.
    """
    arrays = (logits, temperature, top_k, top_p, seeds, steps)
    return dispatch(_sample, contracts.sample(*arrays), *arrays)


def _sample(target: Target, logits: Array, *settings: Array) -> list[Array]:
    rows, vocabulary = logits.shape
    plan, logits = Sift.of(vocabulary, on_gpu=target.is_gpu), logits.reshape(rows, 1, vocabulary)
    listed, listed_ids, summaries = sift(target, logits, settings[0], plan)

    def sample_kernel(p: Program, *refs: Ref) -> None:
        *settings, summaries, logits, listed, listed_ids, tokens, logprobs = refs
        temperature, top_k, top_p, seed, step = (setting[p.ids[0]] for setting in settings)
        short, coldness = (
            Candidates(p, logits, vocabulary, p.load(listed), p.load(listed_ids), 1),
            coldness_of(temperature),
        )
        row = merged(summaries, p.ids[0], coldness, plan.parts)
        first = Mark(row.peak, short.first_of(as_ranked(short.first, short.ids, vocabulary) == row.peak, short.ids))
        alive = row.peak > -math.inf
        chosen = lax.cond(
            alive & (temperature >= contracts.MIN_TEMPERATURE),
            lambda: _draw_kept(short, row, coldness, top_k, top_p, gumbel(seed, step)),
            lambda: first,
        )
        tokens[p.ids[0]] = jnp.where(alive, chosen.token, 0)
        logprobs[p.ids[0]] = jnp.where(alive, chosen.logit - row.peak - jnp.log(row.total), -math.inf)

    def own_row(array: Array) -> Block:
        return Block(array, (None, 1, pl.cdiv(array.shape[2], plan.listed) * plan.listed), lambda row, *_: (row, 0, 0))

    return target.launch(
        sample_kernel,
        grid=(rows,),
        tile=(1, plan.listed),
        scalars=[*settings, summaries],
        inputs=list(map(own_row, (logits, listed, listed_ids))),
        scalar_outputs=[jax.ShapeDtypeStruct((rows,), dtype) for dtype in (jnp.int32, jnp.float32)],
    )


def _draw_kept(
    short: Candidates, row: Summary, coldness: Array, top_k: Array, top_p: Array, noise: Callable[[Array], Array]
) -> Mark:
    limits_count, limits_mass = (top_k > 0) & (top_k < short.vocabulary), top_p < 1
    k = jnp.where(limits_count, top_k, short.vocabulary).astype(jnp.float32)
    weigh = functools.partial(weight, peak=row.peak, coldness=coldness)
    budget, of = jnp.where(limits_mass, top_p * row.tempered, math.inf), short

    if short.vocabulary > short.ids.shape[1]:
        # The list has every logit above the bound. It serves if the filters keep no other.
        count, mass = short.tally_ahead(Mark(row.bound, jnp.int32(0)), weigh)
        reach = jnp.where(limits_count, count - k, mass - budget)
        serves = jnp.where((row.bound == -math.inf) | (reach >= 0), jnp.int32(1), jnp.int32(0))
        everywhere = jnp.full(short.ids.shape, serves) > 0
        of = dataclasses.replace(
            short,
            first=jnp.where(everywhere, short.first, short.load_chunk(0)),
            ids=jnp.where(everywhere, short.ids, iota(short.ids.shape, 1)),
            chunks=1 + (1 - serves) * ((short.vocabulary - 1) // short.ids.shape[1]),
        )

    def nucleus(*_: Array) -> tuple[Array, Array]:
        floor = of.kth_largest(k, contracts.significant_bits(of.logits))
        count, mass = of.tally_ahead(Mark(floor, jnp.int32(0)), weigh)
        return floor, top_p * (mass + (k - count) * weigh(floor))

    floor, budget = _only_if(limits_count & limits_mass, nucleus, jnp.float32(-math.inf), budget)

    def attempt(carry: tuple[Mark, Array]) -> tuple[Mark, Array]:
        drawn = of.draw(carry[0], lambda values, ids: (values - row.peak) * coldness + noise(ids))
        zeros = jnp.float32(0), jnp.float32(0)
        count, mass = _only_if(limits_count | limits_mass, lambda *_: of.tally_ahead(drawn, weigh), *zeros)
        return drawn, jnp.where((count >= k) | (mass >= budget), count, 0)

    # An attempt carries how many tokens rank ahead of a rejected one: 0 ends the search.
    everything = Mark(floor, jnp.int32(of.vocabulary))
    return lax.while_loop(lambda carry: carry[1] > 0, attempt, (everything, jnp.float32(1)))[0]


def _only_if(needed: Array, update: Callable[..., tuple[Array, ...]], *values: Array) -> tuple[Array, ...]:
    # A loop of no or one turn: Pallas-Triton cannot return a constant from a conditional.
    return lax.fori_loop(0, needed.astype(jnp.int32), lambda _, values: update(*values), values)
