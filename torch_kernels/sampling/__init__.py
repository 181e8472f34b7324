"""Sampling without a sort. A first launch sifts each row into a short list, which most filters need not look beyond.

The noise is fixed by the seed, so the answer is the best-scoring kept token. A draw takes the best-scoring candidate
and checks it against the filters. If it fails, so does all that ranks behind it, and the next draw looks only ahead of
it. That halves the candidates' probability on average, and ends at exactly the token that sorting would give.
"""

import triton
import triton.language as tl
from torch import Tensor

from ...interop.contracts import sampling as contracts
from ...interop.plans.sampling import Sift
from ...interop.replay import replayed
from ..runtime import Strided, allocate, device_of, launch, strided, torch_op, warps_for
from ..tiles import at, await_inputs
from .noise import noise_keys
from .passes import Candidates, draw, kth_largest, load_chunk, tally_ahead
from .sifting import INFINITY, as_ranked, coldness_of, merged, sift, weight

__all__ = ["sample"]

_MIN_TEMPERATURE = tl.constexpr(contracts.MIN_TEMPERATURE)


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
    plan = Sift.of(vocabulary, on_gpu=device_of(logits).capability > 0)
    listed, listed_ids, summaries = sift(logits, temperature, plan)
    launch(
        _sample_kernel,
        (rows,),
        warps=warps_for(plan.listed, per_thread=8),
        logits=strided(logits),
        listed=strided(listed),
        listed_ids=strided(listed_ids),
        summaries=strided(summaries),
        temperature=strided(temperature),
        top_k=strided(top_k),
        top_p=strided(top_p),
        seeds=strided(seeds),
        steps=strided(steps),
        tokens=strided(tokens),
        logprobs=strided(logprobs),
        VOCABULARY=vocabulary,
        CHUNK=plan.listed,
        PARTS=plan.parts,
        DIGITS=contracts.significant_bits(logits) // 2,
    )


@triton.jit
def _sample_kernel(
    logits: Strided,
    listed: Strided,
    listed_ids: Strided,
    summaries: Strided,
    temperature: Strided,
    top_k: Strided,
    top_p: Strided,
    seeds: Strided,
    steps: Strided,
    tokens: Strided,
    logprobs: Strided,
    VOCABULARY: tl.constexpr,
    CHUNK: tl.constexpr,
    PARTS: tl.constexpr,
    DIGITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, place = tl.program_id(0), tl.arange(0, CHUNK)
    await_inputs(PDL)
    heat = tl.load(at(temperature, (row,)))
    short = Candidates(logits, row, tl.load(at(listed, (row, place))), tl.load(at(listed_ids, (row, place))), 1)
    peak, bound, total, tempered = merged(summaries, row, coldness_of(heat), PARTS)
    is_peak = as_ranked(short.first, short.ids, VOCABULARY) == peak
    logit, token = peak, tl.min(tl.where(is_peak, short.ids, VOCABULARY), 0)

    if (heat >= _MIN_TEMPERATURE) & (peak > -INFINITY):
        softmax = (peak, coldness_of(heat))
        k, p = tl.load(at(top_k, (row,))), tl.load(at(top_p, (row,)))
        k = tl.where((k > 0) & (k < VOCABULARY), k, VOCABULARY)
        keys = noise_keys(tl.load(at(seeds, (row,))), tl.load(at(steps, (row,))))
        budget = tl.where(p < 1, p * tempered, INFINITY)

        # The list has every logit above the bound. It serves if the filters keep no other.
        count, mass = tally_ahead(short, (bound, 0), softmax, VOCABULARY)
        serves = (bound == -INFINITY) | tl.where(k < VOCABULARY, count >= k, mass >= budget)
        first, ids = load_chunk(logits, row, 0, VOCABULARY, CHUNK)
        chunks = tl.where(serves, 1, (VOCABULARY + CHUNK - 1) // CHUNK)
        of = Candidates(logits, row, tl.where(serves, short.first, first), tl.where(serves, short.ids, ids), chunks)

        logit, token = tl.full((), -INFINITY, tl.float32), tl.full((), VOCABULARY, tl.int32)
        if (p < 1) & (k < VOCABULARY):
            logit = kth_largest(of, k, VOCABULARY, DIGITS)
            count, mass = tally_ahead(of, (logit, 0), softmax, VOCABULARY)
            budget = p * (mass + (k - count) * weight(logit, peak, softmax[1]))

        rejected = tl.full((), True, tl.int1)
        while rejected:
            logit, token = draw(of, (logit, token), softmax, keys, VOCABULARY)
            rejected = (k < VOCABULARY) | (p < 1)
            if rejected:
                count, mass = tally_ahead(of, (logit, token), softmax, VOCABULARY)
                rejected = (count > 0) & ((count >= k) | (mass >= budget))

    tl.store(at(tokens, (row,)), tl.where(peak > -INFINITY, token, 0))
    tl.store(at(logprobs, (row,)), tl.where(peak > -INFINITY, logit - peak - tl.log(total), -INFINITY))
