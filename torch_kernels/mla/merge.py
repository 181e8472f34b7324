"""Joins the parts of split keys. They are wide, and a schedule leaves most unused, so it loops over those in use."""

import triton
import triton.language as tl
from torch import Tensor

from ...interop.plans.latent import plan_merge
from ..attention.scores import HIDDEN, NO_SCORE
from ..runtime import Strided, launch, strided
from ..tiles import at, await_inputs, padded_range


def merge_parts(
    parts: Tensor,
    part_lse: Tensor,
    schedule: Tensor | None,
    used_tokens: Tensor | None,
    sinks: Tensor | None,
    empty_lse: float,
    out: Tensor,
    lse: Tensor | None,
) -> None:
    """Average `parts` `[tokens, heads, splits, value_size]` into `out`, up to the one element of any `used_tokens`.

    A token that a `schedule` does not split has its result already.
    """
    tokens, heads, splits, value_size = parts.shape
    tile_heads, at_once = plan_merge(tokens, heads, splits, most_at_once=16)
    launch(
        _latent_merge_kernel,
        (tokens, triton.cdiv(heads, tile_heads)),
        warps=4,
        parts=strided(parts),
        part_lse=strided(part_lse),
        schedule=schedule,
        used_tokens=used_tokens,
        sinks=strided(sinks),
        out=strided(out),
        lse=strided(lse),
        splits=splits,
        empty_lse=empty_lse,
        HEADS=heads,
        VALUE_SIZE=value_size,
        TILE_HEADS=tile_heads,
        AT_ONCE=at_once,
    )


@triton.jit(do_not_specialize=["splits"], do_not_specialize_on_alignment=["used_tokens"])
def _latent_merge_kernel(
    parts: Strided,
    part_lse: Strided,
    schedule: tl.tensor | None,
    used_tokens: tl.tensor | None,
    sinks: Strided | None,
    out: Strided,
    lse: Strided | None,
    splits: int,
    empty_lse: float,
    HEADS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    AT_ONCE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token, head = tl.program_id(0), tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None, None]
    column = padded_range(VALUE_SIZE)[None, None, :]
    await_inputs(PDL)

    if schedule is not None:
        splits = tl.load(schedule + token)
        if splits <= 1:
            return
    peak, total = tl.full(head.shape, NO_SCORE, tl.float32), tl.zeros(head.shape, tl.float32)
    merged = tl.zeros([TILE_HEADS, 1, column.shape[2]], tl.float32)
    for first in range(0, splits, AT_ONCE):
        split = first + tl.arange(0, AT_ONCE)[None, :, None]
        used = (head < HEADS) & (split < splits)
        values = tl.load(at(parts, (token, head, split, column)), used & (column < VALUE_SIZE), 0.0)
        logs = tl.load(at(part_lse, (token, head, split)), used, HIDDEN)
        new_peak = tl.maximum(peak, tl.max(logs, 1, keep_dims=True))
        weights, decay = tl.exp(logs - new_peak), tl.exp(peak - new_peak)
        peak, total = new_peak, total * decay + tl.sum(weights, 1, keep_dims=True)
        merged = merged * decay + tl.sum(values * weights, 1, keep_dims=True)

    empty, written = total == 0, (head < HEADS) & (column < VALUE_SIZE)
    if lse is not None:
        tl.store(at(lse, (head, token)), tl.where(empty, empty_lse, peak + tl.log(total)), head < HEADS)
    if sinks is not None:
        total += tl.exp(tl.load(at(sinks, (head,)), head < HEADS, 0.0).to(tl.float32) - peak)
    if used_tokens is not None:
        written &= token < tl.load(used_tokens)
    tl.store(at(out, (token, head, column)), merged * tl.where(empty, 0.0, 1 / total), written)
