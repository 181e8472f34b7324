"""Embeddings, n-gram hashes and the repetition penalty."""

import functools
import operator

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ..interop.contracts import tokens as contracts
from ..interop.contracts.tokens import DIGIT_BITS
from .recurrent.sequences import Sequences
from .rows import gather_spans
from .targets import dispatch
from .targets.base import LIST, Block, Listed, Program, Ref, Scalar, Target, divide, iota

__all__ = ["embed", "hash_ngrams", "penalize_repeats"]

# The logits of a GPU's program. Up to `_FEW_LOGITS`, latency is the bound, and it takes half as many.
_PENALIZED_TOGETHER, _FEW_LOGITS = 1024, 2**20


def embed(
    ids: Array,
    weight: Array,
    *,
    start: int = 0,
    end: int | None = None,
    added_start: int = 0,
    added_end: int = 0,
    padding: int = 0,
    out: Array | None = None,
) -> Array:
    """Copy the rows of int `ids` `[tokens]` from a shard `[rows, width]`, or zeros for others. Overwrites `out`."""
    results = contracts.embed(**locals())
    spans = contracts.spans(len(weight), start, end, added_start, added_end, padding)
    return dispatch(gather_spans, results, weight, ids, out, spans=spans)


def hash_ngrams(
    history: Array,
    history_rows: Array,
    positions: Array,
    query_starts: Array,
    weights: Array,
    moduli: Array,
    offsets: Array,
    out: Array,
) -> Array:
    """Overwrite int32 `out` `[tokens, (longest - 1) * hashes]` with the hashes of the n-grams in int32 `history`."""
    arrays = (history, history_rows, positions, query_starts, weights, moduli, offsets, out)
    return dispatch(_hash_ngrams, contracts.hash_ngrams(*arrays), *arrays)


def penalize_repeats(logits: Array, penalties: Array, seen: Array, also_seen: Array | None = None) -> Array:
    """Overwrite float `logits` `[rows, vocabulary]` where a bool or uint8 mask is set, by `penalties` `[rows]`."""
    arrays = (logits, penalties, seen, also_seen)
    return dispatch(_penalize_repeats, contracts.penalize_repeats(*arrays), *arrays)


def _hash_ngrams(target: Target, history: Array, *arrays: Array) -> Array:
    *scalars, out = arrays
    (rows, columns), (tokens, width), (_, hashes, longest) = history.shape, out.shape, scalars[3].shape
    sequences = len(scalars[0])

    def hash_ngrams_kernel(p: Program, history_rows: Ref, positions: Ref, starts: Ref, *refs: Ref) -> None:
        weights, moduli, offsets, history, out = refs
        token = jnp.int32(p.ids[0])
        owner = Sequences(starts, None, None, None, sequences, tokens, 0).sequence_at(token)
        sequence = jnp.minimum(owner, max(sequences - 1, 0))
        row, column = history_rows[sequence], positions[sequence] + token - starts[sequence]
        exists = (row >= 0) & (row < rows) & (column < columns)
        own, limit = history.at[jnp.where(exists, row, 0)], columns * jnp.int32(exists)
        earlier = [p.load_listed(own, Listed(None, column - back, 1, limit), width) for back in range(longest)]

        index = iota(earlier[0].shape, 1)
        modulus = jnp.maximum(p.load_at(moduli, index, index < width), 1)
        total, unbroken = jnp.zeros_like(index), index < width
        for back, entry in enumerate(earlier):
            unbroken &= (entry >= 0) & (index >= (back - 1) * hashes)
            weight = lax.rem(p.load_at(weights, index * longest + back, index < width), modulus)
            total = _add_product(total, jnp.where(unbroken, entry, 0), weight, modulus)
        p.store(out, (total + p.load_at(offsets, index, index < width)) * jnp.int32(owner < sequences))

    [hashed] = target.launch(
        hash_ngrams_kernel,
        grid=(tokens,),
        tile=(1, max(width, LIST[1])),
        scalars=[array.reshape(-1) for array in scalars],
        inputs=[Block(history[..., None] if history.size else jnp.zeros((1, 1, 1), jnp.int32))],
        outputs=[Block(out.reshape(tokens, 1, width), (None, 1, width), lambda token, *_: (token, 0, 0))],
    )
    return hashed.reshape(tokens, width)


def _add_product(total: Array, token: Array, weight: Array, modulus: Array) -> Array:
    """`(total + token * weight) % modulus`, with no 64-bit integers. `total` and `weight` are below `modulus`."""

    def residue(digit: Scalar, factor: Array, term: Scalar) -> Array:
        # The quotient has 17 bits, so float32 is well within 1 of it. The products may wrap: their difference fits.
        estimate = (jnp.float32(digit) * factor.astype(jnp.float32) + jnp.float32(term)) / modulus.astype(jnp.float32)
        rest = digit * factor + term - (estimate + 0.5).astype(jnp.int32) * modulus
        return jnp.where(rest < 0, rest + modulus, rest)

    low = residue(token & (1 << DIGIT_BITS) - 1, weight, total)
    return residue(1 << DIGIT_BITS, residue(token >> DIGIT_BITS, weight, 0), low)


def _penalize_repeats(target: Target, logits: Array, penalties: Array, *masks: Array | None) -> Array:
    rows, vocabulary = logits.shape
    together = _PENALIZED_TOGETHER // (2 if logits.size <= _FEW_LOGITS else 1)
    width = max(min(vocabulary, together) if target.is_gpu else vocabulary, 1)
    across = pl.cdiv(vocabulary, width)
    tile_rows = max(together // width, 1) if target.is_gpu else target.rows_per_program(rows, width)

    def penalize_repeats_kernel(p: Program, penalties: Ref, seen: Ref, also_seen: Ref | None, logits: Ref) -> None:
        marks = (p.load(mask).astype(jnp.int32) for mask in (seen, also_seen) if mask is not None)
        chosen = functools.reduce(operator.or_, marks) != 0
        penalty = p.load(penalties, logits.shape).astype(jnp.float32)
        p.update_where(logits, chosen, lambda x: jnp.where(x > 0, x / penalty, x * penalty))

    def block(array: Array) -> Block:
        return Block(array, (tile_rows, width), lambda i: (divide(i, across), lax.rem(i, across)))

    [penalized] = target.launch(
        penalize_repeats_kernel,
        grid=(pl.cdiv(rows, tile_rows) * across,),
        tile=(tile_rows, width),
        inputs=[
            Block(penalties[:, None], (tile_rows, 1), lambda i: (divide(i, across), 0)),
            *(None if mask is None else block(mask.astype(jnp.uint8)) for mask in masks),
        ],
        outputs=[block(logits)],
    )
    return penalized
