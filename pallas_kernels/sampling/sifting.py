"""The first launch: the best two logits of each class of tokens, and the softmax's sums."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from ...interop.contracts.sampling import MIN_TEMPERATURE
from ...interop.plans.sampling import SUMMARY, Sift
from ..targets.base import Block, Program, Ref, Target, iota

_LARGEST = float(np.finfo(np.float32).max)


class Summary(NamedTuple):
    """Of a part or a row. `bound` is the largest logit that is not listed, and the masses are over that of `peak`."""

    peak: Array
    bound: Array
    total: Array
    tempered: Array


def sift(target: Target, logits: Array, temperature: Array, plan: Sift) -> list[Array]:
    """Each row's listed logits, their tokens, and its parts' summaries. `logits` is `[rows, 1, vocabulary]`."""
    (rows, _, vocabulary), columns = logits.shape, plan.columns

    def sift_kernel(p: Program, temperature: Ref, logits: Ref, listed: Ref, listed_ids: Ref, summaries: Ref) -> None:
        row, part = p.ids
        coldness, column = coldness_of(temperature[row]), iota((1, columns), 1)

        def load(start: Array) -> tuple[Array, Array]:
            ids = start + column
            return as_ranked(p.load(logits.at[:, pl.ds(pl.multiple_of(start, columns), columns)]), ids, vocabulary), ids

        def turn(index: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            best, second, third, best_id, second_id, total, tempered = carry
            first, earlier = index * plan.loads * plan.classes + part * columns, best
            loaded = [load(first + place * plan.classes) for place in range(plan.loads)]
            for values, ids in loaded:
                second_id = jnp.where(values > best, best_id, jnp.where(values > second, ids, second_id))
                best_id = jnp.where(values > best, ids, best_id)
                third = jnp.maximum(third, jnp.minimum(values, second))
                second = jnp.maximum(second, jnp.minimum(values, best))
                best = jnp.maximum(best, values)
            total, tempered = total * weight(earlier, best), tempered * weight(earlier, best, coldness)
            for values, _ in loaded:
                total, tempered = total + weight(values, best), tempered + weight(values, best, coldness)
            return best, second, third, best_id, second_id, total, tempered

        nothing = (jnp.full((1, columns), each) for each in (*[-math.inf] * 3, vocabulary, vocabulary, 0.0, 0.0))
        best, second, third, best_id, second_id, total, tempered = lax.fori_loop(0, plan.turns, turn, tuple(nothing))
        for ref, tiles in ((listed, (best, second)), (listed_ids, (best_id, second_id))):
            p.store(ref.at[:, :columns], tiles[0])
            p.store(ref.at[:, columns:], tiles[1])
        peak = p.reduce("max", best)
        # The maximum keeps a product from fusing with the sum's first addition, after which lanes would disagree.
        masses = [
            jnp.maximum(each, 0) for each in (total * weight(best, peak), tempered * weight(best, peak, coldness))
        ]
        for field, value in enumerate((peak, p.reduce("max", third), *(p.reduce("sum", each) for each in masses))):
            summaries[(row * plan.parts + part) * SUMMARY + field] = value

    def own_list(dtype: jnp.dtype) -> Block:
        whole = jax.ShapeDtypeStruct((rows, 1, plan.listed), dtype)
        return Block(whole, (None, 1, 2 * columns), lambda row, part, *_: (row, 0, part))

    return target.launch(
        sift_kernel,
        grid=(rows, plan.parts),
        tile=(1, columns),
        scalars=[temperature],
        inputs=[Block(logits, (None, 1, plan.turns * plan.loads * plan.classes), lambda row, *_: (row, 0, 0))],
        outputs=[own_list(logits.dtype), own_list(jnp.dtype(jnp.int32))],
        scalar_outputs=[jax.ShapeDtypeStruct((rows * plan.parts * SUMMARY,), jnp.float32)],
    )


def merged(summaries: Ref, row: Array | int, coldness: Array, parts: int) -> Summary:
    """The summary of a whole row."""
    starts = ((row * parts + part) * SUMMARY for part in range(parts))
    own = [Summary(*(summaries[start + field] for field in range(SUMMARY))) for start in starts]
    peak = functools.reduce(jnp.maximum, (each.peak for each in own))
    total = functools.reduce(jnp.add, (each.total * weight(each.peak, peak) for each in own))
    tempered = functools.reduce(jnp.add, (each.tempered * weight(each.peak, peak, coldness) for each in own))
    return Summary(peak, functools.reduce(jnp.maximum, (each.bound for each in own)), total, tempered)


def as_ranked(logits: Array, ids: Array, vocabulary: int) -> Array:
    """In float32, with -inf for NaN and past the vocabulary, and the largest number for +inf."""
    values = logits.astype(jnp.float32)
    return jnp.where((ids < vocabulary) & (values >= -math.inf), jnp.minimum(values, _LARGEST), -math.inf)


def coldness_of(temperature: Array) -> Array:
    """Its inverse, kept finite and above zero."""
    return 1 / jnp.minimum(jnp.maximum(temperature, MIN_TEMPERATURE), 1e30)


def weight(values: Array, peak: Array, coldness: Array | float = 1.0) -> Array:
    """Their probability over that of `peak`, which may be -inf too."""
    return jnp.exp((values - jnp.maximum(peak, -_LARGEST)) * coldness)
