"""Sampling without a sort. One program streams a row of logits a few times; after the first, it comes from L2.

The noise is fixed by the seed, so the answer is the best-scoring kept token. A draw takes the best-scoring candidate
and checks it against the filters. If it fails, so does all that ranks behind it, and the next draw looks only ahead of
it. That halves the candidates' probability on average, and ends at exactly the token that sorting would give.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interop.contracts import sampling as contracts
from ..interop.replay import replayed
from .runtime import Strided, allocate, launch, strided, torch_op, warps_for
from .tiles import at, await_inputs

__all__ = ["sample"]

_MAX_CHUNK = 16384
_INFINITY = tl.constexpr(math.inf)
_LARGEST = tl.constexpr(torch.finfo(torch.float32).max)
_MIN_TEMPERATURE = tl.constexpr(contracts.MIN_TEMPERATURE)
_GOLDEN = tl.constexpr(contracts.GOLDEN)
_MIX_FIRST, _MIX_SECOND = map(tl.constexpr, contracts.MIX_MULTIPLIERS)


@replayed
def sample(
    logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, seeds: Tensor, steps: Tensor
) -> tuple[Tensor, Tensor]:
    """Draw int32 tokens, with float32 logprobs, from float `logits` `[rows, vocabulary]`. Overwrites nothing.

    The other arguments are `[rows]`: float32 `temperature` and `top_p`, int32 `top_k`, `seeds` and `steps`.
    """
    results = contracts.sample(logits, temperature, top_k, top_p, seeds, steps)
    tokens, logprobs = allocate(results[0], None, logits), allocate(results[1], None, logits)
    _sample(logits, temperature, top_k, top_p, seeds, steps, tokens, logprobs)
    return tokens, logprobs


@torch_op("tokens", "logprobs")
def _sample(
    logits: Tensor,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    seeds: Tensor,
    steps: Tensor,
    tokens: Tensor,
    logprobs: Tensor,
) -> None:
    rows, vocabulary = logits.shape
    chunk = min(triton.next_power_of_2(vocabulary), _MAX_CHUNK)
    launch(
        _sample_kernel,
        (rows,),
        warps=warps_for(chunk, per_thread=16),
        logits=strided(logits),
        temperature=strided(temperature),
        top_k=strided(top_k),
        top_p=strided(top_p),
        seeds=strided(seeds),
        steps=strided(steps),
        tokens=strided(tokens),
        logprobs=strided(logprobs),
        VOCABULARY=vocabulary,
        CHUNK=chunk,
        DIGITS=contracts.significant_bits(logits) // 2,
    )


@triton.jit
def _sample_kernel(
    logits: Strided,
    temperature: Strided,
    top_k: Strided,
    top_p: Strided,
    seeds: Strided,
    steps: Strided,
    tokens: Strided,
    logprobs: Strided,
    VOCABULARY: tl.constexpr,
    CHUNK: tl.constexpr,
    DIGITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    await_inputs(PDL)
    heat = tl.load(at(temperature, (row,)))
    peak, token, total = _scan(logits, row, VOCABULARY, CHUNK)
    logit = peak

    if (heat >= _MIN_TEMPERATURE) & (peak > -_INFINITY):
        softmax = (peak, 1 / tl.minimum(heat, 1e30))
        k, p = tl.load(at(top_k, (row,))), tl.load(at(top_p, (row,)))
        k = tl.where((k > 0) & (k < VOCABULARY), k, VOCABULARY)
        inner = mix(tl.load(at(seeds, (row,))).to(tl.uint32) + _GOLDEN)
        outer = mix(inner ^ mix(tl.load(at(steps, (row,))).to(tl.uint32) + _GOLDEN))

        logit = tl.full((), -_INFINITY, tl.float32)
        token = tl.full((), VOCABULARY, tl.int32)
        budget = tl.full((), _INFINITY, tl.float32)
        if p < 1:
            if k < VOCABULARY:
                logit = _kth_largest(logits, row, k, VOCABULARY, CHUNK, DIGITS)
            count, mass = _tally_ahead(logits, row, (logit, 0), softmax, VOCABULARY, CHUNK)
            budget = p * (mass + (k - count) * tl.exp(_scaled(logit, softmax)))

        rejected = tl.full((), True, tl.int1)
        while rejected:
            logit, token = _draw(logits, row, (logit, token), softmax, (inner, outer), VOCABULARY, CHUNK)
            rejected = (k < VOCABULARY) | (p < 1)
            if rejected:
                count, mass = _tally_ahead(logits, row, (logit, token), softmax, VOCABULARY, CHUNK)
                rejected = (count > 0) & ((count >= k) | (mass >= budget))

    tl.store(at(tokens, (row,)), token)
    tl.store(at(logprobs, (row,)), tl.where(peak > -_INFINITY, logit - peak - tl.log(total), -_INFINITY))


@triton.jit
def _load_chunk(logits: Strided, row: tl.tensor, start: int, VOCABULARY: tl.constexpr, CHUNK: tl.constexpr) -> tl.tuple:
    ids = start + tl.arange(0, CHUNK)
    values = tl.load(at(logits, (row, ids)), ids < VOCABULARY, -_INFINITY).to(tl.float32)
    return tl.where(values == values, tl.minimum(values, _LARGEST), -_INFINITY), ids


@triton.jit
def _scan(logits: Strided, row: tl.tensor, VOCABULARY: tl.constexpr, CHUNK: tl.constexpr) -> tl.tuple:
    """The largest logit, its first token, and the sum of `exp(logit - largest)`."""
    peak, token, total = tl.full((), -_INFINITY, tl.float32), tl.full((), 0, tl.int32), tl.full((), 0, tl.float32)
    for start in range(0, VOCABULARY, CHUNK):
        values, ids = _load_chunk(logits, row, start, VOCABULARY, CHUNK)
        new_peak = tl.maximum(peak, tl.max(values, 0))
        if new_peak > peak:
            token = tl.min(tl.where(values == new_peak, ids, VOCABULARY), 0)
        shift = tl.maximum(new_peak, -_LARGEST)
        total = total * tl.exp(peak - shift) + tl.sum(tl.exp(values - shift), 0)
        peak = new_peak
    return peak, token, total


@triton.jit
def _scaled(values: tl.tensor, softmax: tl.tuple) -> tl.tensor:
    peak, coldness = softmax
    return (values - peak) * coldness


@triton.jit
def _ahead(values: tl.tensor, ids: tl.tensor, mark: tl.tuple) -> tl.tensor:
    logit, token = mark
    return (values > logit) | ((values == logit) & (ids < token))


@triton.jit
def _tally_ahead(
    logits: Strided, row: tl.tensor, mark: tl.tuple, softmax: tl.tuple, VOCABULARY: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tuple:
    """How many tokens rank ahead of `mark`, and their unnormalized probability."""
    count, mass = tl.full((), 0, tl.int32), tl.full((), 0, tl.float32)
    for start in range(0, VOCABULARY, CHUNK):
        values, ids = _load_chunk(logits, row, start, VOCABULARY, CHUNK)
        ahead = _ahead(values, ids, mark)
        count += tl.sum(ahead.to(tl.int32), 0)
        mass += tl.sum(tl.where(ahead, tl.exp(_scaled(values, softmax)), 0.0), 0)
    return count, mass


@triton.jit
def _draw(
    logits: Strided,
    row: tl.tensor,
    mark: tl.tuple,
    softmax: tl.tuple,
    keys: tl.tuple,
    VOCABULARY: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tuple:
    """The logit and token with the best noisy score among those ahead of `mark`."""
    best, token = tl.full((), -_INFINITY, tl.float32), tl.full((), 0, tl.int32)
    logit = best
    for start in range(0, VOCABULARY, CHUNK):
        values, ids = _load_chunk(logits, row, start, VOCABULARY, CHUNK)
        scores = tl.where(_ahead(values, ids, mark), _scaled(values, softmax) + _gumbel(ids, keys), -_INFINITY)
        top = tl.max(scores, 0)
        if top > best:
            best, token = top, tl.min(tl.where(scores == top, ids, VOCABULARY), 0)
            logit = tl.max(tl.where(ids == token, values, -_INFINITY), 0)
    return logit, token


@triton.jit
def _kth_largest(
    logits: Strided, row: tl.tensor, k: tl.tensor, VOCABULARY: tl.constexpr, CHUNK: tl.constexpr, DIGITS: tl.constexpr
) -> tl.tensor:
    """Search the floats in order, two bits a pass, for the largest that `k` logits reach."""
    rank, stride = tl.full((), -(2**31), tl.int32), tl.full((), 2**30, tl.int32)
    for _ in range(DIGITS):
        low, middle, high = tl.full((), 0, tl.int32), tl.full((), 0, tl.int32), tl.full((), 0, tl.int32)
        for start in range(0, VOCABULARY, CHUNK):
            values = _load_chunk(logits, row, start, VOCABULARY, CHUNK)[0]
            low += tl.sum((values >= _float_at(rank + stride)).to(tl.int32), 0)
            middle += tl.sum((values >= _float_at(rank + stride + stride)).to(tl.int32), 0)
            high += tl.sum((values >= _float_at(rank + stride + stride + stride)).to(tl.int32), 0)
        rank += tl.where(low >= k, stride, 0)
        rank += tl.where(middle >= k, stride, 0)
        rank += tl.where(high >= k, stride, 0)
        stride >>= 2
    return _float_at(rank)


@triton.jit
def _float_at(rank: tl.tensor) -> tl.tensor:
    """The float32 that is `rank` steps from zero, within -inf and the largest finite one."""
    rank = tl.minimum(tl.maximum(rank, -0x7F800000), 0x7F7FFFFF)
    magnitude = tl.abs(rank).to(tl.float32, bitcast=True)
    return tl.where(rank < 0, -magnitude, magnitude)


@triton.jit
def _gumbel(ids: tl.tensor, keys: tl.tuple) -> tl.tensor:
    inner, outer = keys
    bits = mix(mix(ids.to(tl.uint32) ^ inner) + outer)
    uniform = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # The winners have the smallest draws, where 1 - uniform would round their digits away.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform * (1 / 4))))
    return -tl.log(tl.where(uniform < 1 / 32, series, -tl.log(1 - uniform)))


@triton.jit
def mix(bits: tl.tensor) -> tl.tensor:
    """MurmurHash3's finalizer."""
    bits = (bits ^ (bits >> 16)) * _MIX_FIRST
    bits = (bits ^ (bits >> 13)) * _MIX_SECOND
    return bits ^ (bits >> 16)
