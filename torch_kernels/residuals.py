"""Attention over a token's residuals. Bound by memory: a running softmax reads each source once."""

import triton
import triton.language as tl
from torch import Tensor

from ..interop.contracts import residuals as contracts
from ..interop.replay import replayed
from .runtime import Strided, allocate, launch, strided, torch_op, warps_for
from .tiles import at, await_inputs, padded_range, widened

__all__ = ["attend_residuals"]

# The sources that are scored together, and a thread's elements of each.
_TOGETHER, _PER_THREAD = 4, 16


@replayed
def attend_residuals(
    residual: Tensor,
    saved: Tensor,
    norm_weight: Tensor,
    query: Tensor,
    *,
    count: int,
    delta: Tensor | None = None,
    save_at: int | None = None,
    eps: float = 1e-6,
    out_weight: Tensor | None = None,
    out_eps: float = 1e-6,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Mix float `residual` `[tokens, width]` with `count` of `saved`. `delta` and `save_at` overwrite those two."""
    mix, _, _ = contracts.attend_residuals(
        residual, saved, norm_weight, query, count=count, delta=delta, save_at=save_at, eps=eps, out_weight=out_weight,
        out_eps=out_eps, out=out,
    )  # fmt: skip
    out = allocate(mix, out, residual)
    summed, extended = None if delta is None else residual, None if save_at is None else saved
    _attend_residuals(
        residual, saved, norm_weight, query, delta, out_weight, out, summed, extended, count, save_at, eps, out_eps
    )
    return out, summed, extended


@torch_op("out", "summed", "extended")
def _attend_residuals(
    residual: Tensor,
    saved: Tensor,
    norm_weight: Tensor,
    query: Tensor,
    delta: Tensor | None,
    out_weight: Tensor | None,
    out: Tensor,
    summed: Tensor | None,
    extended: Tensor | None,
    count: int,
    save_at: int | None,
    eps: float,
    out_eps: float,
) -> None:
    tokens, width = residual.shape
    launch(
        _attend_residuals_kernel,
        (tokens,),
        warps=warps_for(width, _PER_THREAD),
        residual=strided(residual if summed is None else summed),
        saved=strided(saved if extended is None else extended),
        norm_weight=strided(norm_weight),
        query=strided(query),
        delta=strided(delta),
        out_weight=strided(out_weight),
        out=strided(out),
        eps=eps,
        out_eps=out_eps,
        WIDTH=width,
        COUNT=count,
        SAVE_AT=save_at,
        TOGETHER=_TOGETHER,
    )


@triton.jit
def _attend_residuals_kernel(
    residual: Strided,
    saved: Strided,
    norm_weight: Strided,
    query: Strided,
    delta: Strided | None,
    out_weight: Strided | None,
    out: Strided,
    eps: float,
    out_eps: float,
    WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
    SAVE_AT: tl.constexpr,
    TOGETHER: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token, column = tl.program_id(0), padded_range(WIDTH)
    inside = column < WIDTH
    await_inputs(PDL)
    latest = tl.load(at(residual, (token, column)), inside, 0.0)
    direction = widened(tl.load(at(norm_weight, (column,)), inside, 0.0), PDL)
    direction *= widened(tl.load(at(query, (column,)), inside, 0.0), PDL)
    # Two batches of sources are in flight. The residual is the first source.
    entries: tl.tuple = ()
    for i in tl.static_range(min(2 * TOGETHER - 1, COUNT)):
        entries += (tl.load(at(saved, (token, i, column)), inside, 0.0),)
    if delta is not None:
        latest = (widened(latest, PDL) + widened(tl.load(at(delta, (token, column)), inside, 0.0), PDL)).to(
            latest.dtype
        )
        tl.store(at(residual, (token, column)), latest, inside)
    if SAVE_AT is not None:
        tl.store(at(saved, (token, SAVE_AT, column)), latest, inside)

    mix, total, best = 0.0, 0.0, float("-inf")
    for first in tl.static_range(-1, COUNT, TOGETHER):
        for i in tl.static_range(len(entries), min(first + 2 * TOGETHER, COUNT)):
            entries += (tl.load(at(saved, (token, i, column)), inside, 0.0),)
        sources: tl.tuple = ()
        for i in tl.static_range(first, min(first + TOGETHER, COUNT)):
            sources += (widened(latest if i < 0 or i == SAVE_AT else entries[i], PDL),)
        scores, peak = _scores(sources, direction, eps, WIDTH), best
        for i in tl.static_range(len(sources)):
            peak = tl.maximum(peak, scores[i])
        if first >= 0:
            kept = tl.exp(best - peak)
            mix, total = mix * kept, total * kept
        for i in tl.static_range(len(sources)):
            weight = tl.exp(scores[i] - peak)
            mix, total = mix + sources[i] * weight, total + weight
        best = peak
    mix *= 1 / total
    if out_weight is not None:
        gain = widened(tl.load(at(out_weight, (column,)), inside), PDL)
        mix *= tl.rsqrt(tl.sum(mix * mix, 0) * (1 / WIDTH) + out_eps) * gain
    tl.store(at(out, (token, column)), mix, inside)


@triton.jit
def _scores(sources: tl.tuple, direction: tl.tensor, eps: float, WIDTH: tl.constexpr) -> tl.tuple:
    terms: tl.tuple = ()
    for i in tl.static_range(len(sources)):
        terms += (sources[i] * sources[i], sources[i] * direction)
    sums = _sums(terms)
    scores: tl.tuple = ()
    for i in tl.static_range(len(sources)):
        scores += (sums[2 * i + 1] * tl.rsqrt(sums[2 * i] * (1 / WIDTH) + eps),)
    return scores


@triton.jit
def _sums(terms: tl.tuple) -> tl.tuple:
    """Joined, the sums share their barriers. The last may be repeated."""
    sums: tl.tuple = ()
    if len(terms) == 1:
        sums += (tl.sum(terms[0], 0),)
    else:
        joined: tl.tuple = ()
        for i in tl.static_range(0, len(terms), 2):
            joined += (tl.join(terms[i], terms[min(i + 1, len(terms) - 1)]),)
        both = _sums(joined)
        for i in tl.static_range(len(both)):
            sums += tl.split(both[i])
    return sums
