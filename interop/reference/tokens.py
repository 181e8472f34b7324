"""The ops that look at token ids, in NumPy."""

import numpy as np

from ..contracts import tokens as contract
from .precision import Array, rounded, widened

__all__ = ["embed", "hash_ngrams", "penalize_repeats"]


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
    """See `contracts.tokens.embed`."""
    contract.embed(**locals())
    end = start + len(weight) if end is None else end
    embedded = np.zeros((len(ids), weight.shape[1]), weight.dtype)
    for token, id_ in enumerate(ids.tolist()):
        if start <= id_ < end:
            embedded[token] = weight[id_ - start]
        elif added_start <= id_ < added_end:
            embedded[token] = weight[end - start + padding + id_ - added_start]
    return embedded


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
    """See `contracts.tokens.hash_ngrams`."""
    contract.hash_ngrams(**locals())
    hashed = np.zeros((len(out), *moduli.shape), np.int64)
    for row, position, first, end in zip(history_rows, positions, query_starts, query_starts[1:], strict=False):
        for token in range(first, min(end, len(out))):
            # Python's integers, which cannot overflow.
            sums = np.zeros(moduli.shape, object)
            for back in range(weights.shape[2]):
                column = int(position) + token - int(first) - back
                if not (0 <= row < len(history) and 0 <= column < history.shape[1]) or history[row, column] < 0:
                    break
                longer = slice(max(back - 1, 0), None)
                sums[longer] += int(history[row, column]) * weights[longer, :, back].astype(object)
            hashed[token] = offsets + sums % np.maximum(moduli, 1)
    return hashed.reshape(out.shape).astype(np.int32)


def penalize_repeats(logits: Array, penalties: Array, seen: Array, also_seen: Array | None = None) -> Array:
    """See `contracts.tokens.penalize_repeats`."""
    contract.penalize_repeats(**locals())
    chosen = seen != 0 if also_seen is None else (seen != 0) | (also_seen != 0)
    values, factors = widened(logits[chosen]), widened(penalties)[chosen.nonzero()[0]]
    penalized = logits.copy()
    penalized[chosen] = rounded(np.where(values > 0, values / factors, values * factors), logits.dtype)
    return penalized
