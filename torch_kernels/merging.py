"""Joining two results of attention. Bound by memory: a program takes several adjacent heads."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interop.contracts import merging as contracts
from ..interop.replay import replayed
from .quantization import codes
from .runtime import Strided, allocate, device_of, launch, strided, torch_op
from .tiles import at, await_inputs, padded_range

__all__ = ["merge_attention"]

# The elements of a tile, and the warps that share it: one 16-byte load of each side for each thread.
_TILE, _WARPS = 1024, 4
_INF = tl.constexpr(math.inf)


@replayed
def merge_attention(
    prefix: Tensor,
    prefix_lse: Tensor,
    suffix: Tensor,
    suffix_lse: Tensor,
    *,
    prefix_tokens: int | None = None,
    out_scale: Tensor | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    out_lse: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Join float `[tokens, heads, head_size]` by their float32 `[heads, tokens]` lses, into `out` and `out_lse`."""
    sides = (prefix, prefix_lse, suffix, suffix_lse)
    merged, *lse = contracts.merge_attention(
        *sides, prefix_tokens=prefix_tokens, out_scale=out_scale, return_lse=return_lse, out=out, out_lse=out_lse
    )
    out, out_lse = allocate(merged, out, prefix), allocate(lse[0], out_lse, prefix) if lse else None
    _merge_attention(*sides, out_scale, out, out_lse, prefix_tokens)
    return out if out_lse is None else (out, out_lse)


@torch_op("out", "out_lse")
def _merge_attention(
    prefix: Tensor,
    prefix_lse: Tensor,
    suffix: Tensor,
    suffix_lse: Tensor,
    out_scale: Tensor | None,
    out: Tensor,
    out_lse: Tensor | None,
    prefix_tokens: int | None,
) -> None:
    tokens, heads, head_size = prefix.shape
    rows = max(_TILE // triton.next_power_of_2(head_size), 1)
    launch(
        _merge_attention_kernel,
        (triton.cdiv(tokens * heads, rows),),
        warps=_WARPS,
        prefix=strided(prefix),
        prefix_lse=strided(prefix_lse),
        suffix=strided(suffix),
        suffix_lse=strided(suffix_lse),
        out_scale=out_scale,
        out=strided(out if out_scale is None else out.view(torch.uint8)),
        out_lse=strided(out_lse),
        tokens=tokens,
        prefix_tokens=tokens if prefix_tokens is None else prefix_tokens,
        HEADS=heads,
        HEAD_SIZE=head_size,
        ROWS=rows,
        HAS_FP8=device_of(prefix).rounds_to_fp8,
    )


@triton.jit
def _merged(
    prefix: tl.tensor, prefix_lse: tl.tensor, suffix: tl.tensor, suffix_lse: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """An empty side is dropped by a select: its weight of 0 would not clear a NaN."""
    no_prefix, no_suffix = tl.abs(prefix_lse) == _INF, tl.abs(suffix_lse) == _INF
    prefix_lse, suffix_lse = tl.where(no_prefix, -_INF, prefix_lse), tl.where(no_suffix, -_INF, suffix_lse)
    peak = tl.maximum(tl.maximum(prefix_lse, suffix_lse), -codes.LARGEST)
    prefix_weight, suffix_weight = tl.exp(prefix_lse - peak), tl.exp(suffix_lse - peak)
    total = prefix_weight + suffix_weight
    inverse = 1 / tl.maximum(total, 1.0)
    prefix, suffix = tl.where(no_prefix, 0.0, prefix), tl.where(no_suffix, 0.0, suffix)
    return prefix * (prefix_weight * inverse) + suffix * (suffix_weight * inverse), peak + tl.log(total)


@triton.jit(do_not_specialize=["tokens", "prefix_tokens"])
def _merge_attention_kernel(
    prefix: Strided,
    prefix_lse: Strided,
    suffix: Strided,
    suffix_lse: Strided,
    out_scale: tl.tensor | None,
    out: Strided,
    out_lse: Strided | None,
    tokens: int,
    prefix_tokens: int,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    HAS_FP8: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], padded_range(HEAD_SIZE)[None, :]
    token, head = row // HEADS, row % HEADS
    exists, has_prefix, in_head = token < tokens, token < prefix_tokens, column < HEAD_SIZE
    await_inputs(PDL)

    prefix_rows = tl.load(at(prefix, (token, head, column)), has_prefix & in_head, 0).to(tl.float32)
    suffix_rows = tl.load(at(suffix, (token, head, column)), exists & in_head, 0).to(tl.float32)
    prefix_logs = tl.load(at(prefix_lse, (head, token)), has_prefix, 0)
    suffix_logs = tl.load(at(suffix_lse, (head, token)), exists, 0)
    merged, lse = _merged(prefix_rows, prefix_logs, suffix_rows, suffix_logs)
    merged, lse = tl.where(has_prefix, merged, suffix_rows), tl.where(has_prefix, lse, suffix_logs)
    if out_scale is not None:
        merged = codes.result_in_fp8(merged, tl.load(out_scale), HAS_FP8)
    tl.store(at(out, (token, head, column)), merged, exists & in_head)
    if out_lse is not None:
        tl.store(at(out_lse, (head, token)), lse, exists)
