"""Sampling, in NumPy: sort the row, cut it, add the noise."""

import numpy as np

from ..contracts import sampling as contract
from ..contracts.sampling import GOLDEN, MIN_TEMPERATURE, MIX_MULTIPLIERS
from .precision import Array, rounded, widened

__all__ = ["sample"]


def sample(
    logits: Array, temperature: Array, top_k: Array, top_p: Array, seeds: Array, steps: Array
) -> tuple[Array, Array]:
    """See `contracts.sampling.sample`."""
    contract.sample(**locals())
    logits = np.nan_to_num(widened(logits), nan=-np.inf, neginf=-np.inf, posinf=float(np.finfo(np.float32).max))
    tokens = np.zeros(len(logits), np.int32)
    logprobs = np.full(len(logits), -np.inf)
    for row, scores in enumerate(logits):
        if scores.max() == -np.inf:
            continue
        scores = scores - scores.max()
        if temperature[row] < MIN_TEMPERATURE:
            tokens[row] = scores.argmax()
        else:
            tempered = scores / temperature[row]
            kept = _kept(tempered, top_k[row], top_p[row])
            tokens[row] = kept[np.argmax(tempered[kept] - np.log(_noise(kept, seeds[row], steps[row])))]
        logprobs[row] = scores[tokens[row]] - np.log(np.exp(scores).sum())
    return tokens, rounded(logprobs, np.float32)


def _kept(scores: Array, top_k: int, top_p: float) -> Array:
    """The tokens that pass both filters, best first."""
    ranked = np.argsort(-scores, kind="stable")
    if top_k > 0:
        ranked = ranked[:top_k]
    if top_p < 1:
        weights = np.exp(scores[ranked])
        ahead = np.cumsum(weights) - weights
        ranked = ranked[: max(1, np.count_nonzero(ahead < top_p * weights.sum()))]
    return ranked


def _noise(tokens: Array, seed: int, step: int) -> Array:
    """The contract's exponential noise for these tokens."""
    inner = mix(words(seed) + GOLDEN)
    outer = mix(inner ^ mix(words(step) + GOLDEN))
    bits = mix(mix(words(tokens) ^ inner) + outer)
    uniform = np.minimum(((bits >> 1) + 0.5) / 2**31, 1 - 2**-24)
    noise: Array = -np.log1p(-uniform)
    return noise


def words(values: Array | int) -> Array:
    """As uint32, and never a scalar: NumPy wraps arrays silently, but warns about scalars."""
    return np.atleast_1d(values).astype(np.uint32)


def mix(h: Array) -> Array:
    """MurmurHash3's finalizer."""
    first, second = MIX_MULTIPLIERS
    h = (h ^ (h >> 16)) * first
    h = (h ^ (h >> 13)) * second
    return h ^ (h >> 16)
