"""Attention over a token's residuals. Bound by memory: a running softmax reads each source once."""

import triton
import triton.language as tl
from torch import Tensor

from ..interop.contracts import residuals as contracts
from ..interop.replay import replayed
from .runtime import Strided, allocate, launch, strided, torch_op, warps_for
from .threads import call_row_into_l2
from .tiles import at, await_inputs, padded_range

__all__ = ["attend_residuals"]

# The sources whose loads are in flight while another is weighed, and a thread's elements of each.
_AHEAD, _PER_THREAD = 7, 16
REG, NEXT, PROGRAMS, STG = None, 0, 10**9, 1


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
        (min(tokens, PROGRAMS),),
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
        AHEAD=_AHEAD,
        registers=REG, NEXT=NEXT, STG=STG, tokens=tokens,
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
    AHEAD: tl.constexpr,
    NEXT: tl.constexpr,
    STG: tl.constexpr,
    tokens: int,
    PDL: tl.constexpr,
) -> None:
    column = padded_range(WIDTH)
    inside = column < WIDTH
    await_inputs(PDL)
    direction = tl.load(at(norm_weight, (column,)), inside, 0.0).to(tl.float32)
    direction *= tl.load(at(query, (column,)), inside, 0.0).to(tl.float32)
    for token in tl.range(tl.program_id(0), tokens, tl.num_programs(0), num_stages=STG):
        latest = tl.load(at(residual, (token, column)), inside, 0.0)
        sources = ()
        for i in tl.static_range(COUNT):
            sources += (tl.load(at(saved, (token, i, column)), inside, 0.0),)
        if delta is not None:
            latest = (latest.to(tl.float32) + tl.load(at(delta, (token, column)), inside, 0.0).to(tl.float32)).to(
                latest.dtype
            )
            tl.store(at(residual, (token, column)), latest, inside)
        if SAVE_AT is not None:
            tl.store(at(saved, (token, SAVE_AT, column)), latest, inside)

        mix = latest.to(tl.float32)
        best, total = _score(mix, direction, eps, WIDTH), 1.0
        if NEXT > 0:
            later = tl.minimum(token + 132, tokens - 1)
            call_row_into_l2(at(residual, (later, 0)), 2 * WIDTH)
            call_row_into_l2(at(delta, (later, 0)), 2 * WIDTH)
            for j in tl.static_range(NEXT):
                call_row_into_l2(at(saved, (later, j, 0)), 2 * WIDTH)
        for i in tl.static_range(COUNT):
            source = (latest if i == SAVE_AT else sources[i]).to(tl.float32)
            score = _score(source, direction, eps, WIDTH)
            peak = tl.maximum(best, score)
            kept, weight = tl.exp(best - peak), tl.exp(score - peak)
            mix, total, best = mix * kept + source * weight, total * kept + weight, peak
        mix *= 1 / total
        if out_weight is not None:
            gain = tl.load(at(out_weight, (column,)), inside).to(tl.float32)
            mix *= tl.rsqrt(tl.sum(mix * mix, 0) * (1 / WIDTH) + out_eps) * gain
        tl.store(at(out, (token, column)), mix, inside)


@triton.jit
def _score(source: tl.tensor, direction: tl.tensor, eps: float, WIDTH: tl.constexpr) -> tl.tensor:
    # Joined, the two sums share their barriers.
    square, product = tl.split(tl.sum(tl.join(source * source, source * direction), 0))
    return product * tl.rsqrt(square * (1 / WIDTH) + eps)
