"""The passes over a row's candidates, which are its short list or else all its logits."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..tiles import at
from .noise import gumbel
from .sifting import INFINITY, as_ranked, weight


class Candidates(NamedTuple):
    """`chunks` chunks of a row of `logits`. The first is already loaded, with its `ids`, and may be the short list."""

    logits: Any
    row: Any
    first: Any
    ids: Any
    chunks: Any


@triton.jit
def load_chunk(logits: tl.tuple, row: tl.tensor, index: int, VOCABULARY: tl.constexpr, CHUNK: tl.constexpr) -> tl.tuple:
    """The logits as they are stored, and their tokens."""
    ids = index * CHUNK + tl.arange(0, CHUNK)
    return tl.load(at(logits, (row, ids)), ids < VOCABULARY), ids


@triton.jit
def _advance(of: Candidates, index: tl.tensor, loaded: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tuple:
    """A chunk's values and tokens, and the next chunk: one program has too few threads to hide a load's latency."""
    ids = index * loaded.shape[0] + of.ids
    upcoming = load_chunk(of.logits, of.row, index + 1, VOCABULARY, loaded.shape[0])[0]
    return as_ranked(loaded, ids, VOCABULARY), ids, upcoming


@triton.jit
def _ahead(values: tl.tensor, ids: tl.tensor, mark: tl.tuple) -> tl.tensor:
    logit, token = mark
    return (values > logit) | ((values == logit) & (ids < token))


@triton.jit
def tally_ahead(of: Candidates, mark: tl.tuple, softmax: tl.tuple, VOCABULARY: tl.constexpr) -> tl.tuple:
    """How many tokens rank ahead of `mark`, and their unnormalized probability."""
    counts, masses, loaded = tl.zeros_like(of.ids), tl.zeros(of.ids.shape, tl.float32), of.first
    for index in range(of.chunks):
        values, ids, loaded = _advance(of, index, loaded, VOCABULARY)
        ahead = _ahead(values, ids, mark)
        counts += ahead.to(tl.int32)
        masses += tl.where(ahead, weight(values, softmax[0], softmax[1]), 0.0)
    return tl.sum(counts, 0), tl.sum(masses, 0)


@triton.jit
def draw(of: Candidates, mark: tl.tuple, softmax: tl.tuple, keys: tl.tuple, VOCABULARY: tl.constexpr) -> tl.tuple:
    """The logit and token with the best noisy score among those ahead of `mark`."""
    best, token, loaded = tl.full((), -INFINITY, tl.float32), tl.full((), 0, tl.int32), of.first
    logit = best
    for index in range(of.chunks):
        values, ids, loaded = _advance(of, index, loaded, VOCABULARY)
        scores = tl.where(_ahead(values, ids, mark), (values - softmax[0]) * softmax[1] + gumbel(ids, keys), -INFINITY)
        top = tl.max(scores, 0)
        if top > best:
            best, token = top, tl.min(tl.where(scores == top, ids, VOCABULARY), 0)
            logit = tl.max(tl.where(ids == token, values, -INFINITY), 0)
    return logit, token


@triton.jit
def kth_largest(of: Candidates, k: tl.tensor, VOCABULARY: tl.constexpr, DIGITS: tl.constexpr) -> tl.tensor:
    """Search the floats in order, two bits a pass, for the largest that `k` logits reach."""
    rank, stride = tl.full((), -(2**31), tl.int32), tl.full((), 2**30, tl.int32)
    for _ in range(DIGITS):
        low, middle, high, loaded = tl.zeros_like(of.ids), tl.zeros_like(of.ids), tl.zeros_like(of.ids), of.first
        for index in range(of.chunks):
            values, _ids, loaded = _advance(of, index, loaded, VOCABULARY)
            low += (values >= _float_at(rank + stride)).to(tl.int32)
            middle += (values >= _float_at(rank + stride + stride)).to(tl.int32)
            high += (values >= _float_at(rank + stride + stride + stride)).to(tl.int32)
        rank += tl.where(tl.sum(low, 0) >= k, stride, 0)
        rank += tl.where(tl.sum(middle, 0) >= k, stride, 0)
        rank += tl.where(tl.sum(high, 0) >= k, stride, 0)
        stride >>= 2
    return _float_at(rank)


@triton.jit
def _float_at(rank: tl.tensor) -> tl.tensor:
    """The float32 that is `rank` steps from zero, within -inf and the largest finite one."""
    rank = tl.minimum(tl.maximum(rank, -0x7F800000), 0x7F7FFFFF)
    magnitude = tl.abs(rank).to(tl.float32, bitcast=True)
    return tl.where(rank < 0, -magnitude, magnitude)
