"""Joins the results of attention over disjoint parts of the keys."""

import triton
import triton.language as tl
from torch import Tensor

from ..matmul.decoding import has_fp8
from ..quantization.codes import result_in_fp8
from ..runtime import Strided, launch, strided, warps_for
from ..tiles import at, await_inputs, padded_range
from .scores import HIDDEN, NO_SCORE


def merge_parts(
    parts: Tensor,
    part_lse: Tensor,
    query_starts: Tensor,
    schedule: Tensor | None,
    out_scale: Tensor | None,
    out: Tensor,
    lse: Tensor | None,
    zero_padding: bool,
) -> None:
    """Average `parts` `[tokens, heads, splits, head_size]` into `out`, each weighted by its share of the softmax."""
    tokens, heads, splits, head_size = parts.shape
    tile_splits = max(triton.next_power_of_2(splits), 8)
    launch(
        _merge_kernel,
        (tokens, heads),
        warps=warps_for(tile_splits * head_size, per_thread=32),
        parts=strided(parts),
        part_lse=strided(part_lse),
        query_starts=strided(query_starts),
        schedule=schedule,
        out_scale=out_scale,
        out=strided(out),
        lse=strided(lse),
        splits=splits,
        sequences=len(query_starts) - 1,
        HEAD_SIZE=head_size,
        TILE_SPLITS=tile_splits,
        ZERO_PADDING=zero_padding,
        HAS_FP8=has_fp8(parts),
    )


@triton.jit(do_not_specialize=["splits", "sequences"])
def _merge_kernel(
    parts: Strided,
    part_lse: Strided,
    query_starts: Strided,
    schedule: tl.tensor | None,
    out_scale: tl.tensor | None,
    out: Strided,
    lse: Strided | None,
    splits: int,
    sequences: int,
    HEAD_SIZE: tl.constexpr,
    TILE_SPLITS: tl.constexpr,
    ZERO_PADDING: tl.constexpr,
    HAS_FP8: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token, head = tl.program_id(0), tl.program_id(1)
    split, column = tl.arange(0, TILE_SPLITS), padded_range(HEAD_SIZE)
    await_inputs(PDL)

    if schedule is not None:
        splits = tl.maximum(tl.load(schedule + token), 1)
    written = column < HEAD_SIZE
    inside = (split < splits)[:, None] & written[None, :]
    values = tl.load(at(parts, (token, head, split[:, None], column[None, :])), inside, 0.0)
    logs = tl.load(at(part_lse, (token, head, split)), split < splits, HIDDEN)
    if not ZERO_PADDING:
        written &= token < tl.load(at(query_starts, (sequences,)))
    peak = tl.maximum(tl.max(logs, 0), NO_SCORE)
    weights = tl.exp(logs - peak)
    total = tl.sum(weights, 0)
    merged = tl.sum(values * weights[:, None], 0) * tl.where(total == 0, 0.0, 1 / total)
    if out_scale is not None:
        merged = result_in_fp8(merged, tl.load(out_scale), HAS_FP8)
    tl.store(at(out, (token, head, column)), merged, written)
    if lse is not None:
        tl.store(at(lse, (head, token)), peak + tl.log(total))
