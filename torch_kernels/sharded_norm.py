"""RMS norms of rows that are spread over devices: one launch sums squares, and one scales after the exchange."""

import torch
import torch.distributed as dist
import triton
import triton.language as tl
from torch import Tensor

from ..interop.contracts import collectives as contracts
from .collectives import all_reduce, count_ranks
from .runtime import Strided, allocate, launch, strided, torch_op, warps_for
from .tiles import at, await_inputs, columns

__all__ = ["sharded_qk_norm"]


def sharded_qk_norm(
    qkv: Tensor, q_weight: Tensor, k_weight: Tensor, *, group: dist.ProcessGroup, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """Normalize the queries and keys in float `qkv` `[tokens, columns]` over `group`, into new arrays."""
    ranks = count_ranks(group)
    results = contracts.sharded_qk_norm(qkv, q_weight, k_weight, group=ranks, eps=eps)
    q, k = (allocate(result, None, qkv) for result in results)
    sums = qkv.new_empty(len(qkv), 2, dtype=torch.float32)
    _sum_squares(qkv, sums, len(q_weight), len(k_weight))
    _scale_shards(qkv, all_reduce(sums, group=group), q_weight, k_weight, q, k, ranks, eps)
    return q, k


@torch_op("sums")
def _sum_squares(qkv: Tensor, sums: Tensor, q_width: int, k_width: int) -> None:
    launch(
        _sum_squares_kernel,
        (len(qkv),),
        warps=_warps(q_width, k_width),
        qkv=strided(qkv),
        sums=strided(sums),
        WIDTHS=(q_width, k_width),
    )


@torch_op("q", "k")
def _scale_shards(
    qkv: Tensor, sums: Tensor, q_weight: Tensor, k_weight: Tensor, q: Tensor, k: Tensor, ranks: int, eps: float
) -> None:
    launch(
        _scale_shards_kernel,
        (len(qkv),),
        warps=_warps(len(q_weight), len(k_weight)),
        qkv=strided(qkv),
        sums=strided(sums),
        weights=(strided(q_weight), strided(k_weight)),
        outs=(strided(q), strided(k)),
        eps=eps,
        RANKS=ranks,
        WIDTHS=(len(q_weight), len(k_weight)),
    )


def _warps(*widths: int) -> int:
    return warps_for(triton.next_power_of_2(max(widths)), per_thread=32)


@triton.jit
def _sum_squares_kernel(qkv: Strided, sums: Strided, WIDTHS: tl.constexpr, PDL: tl.constexpr) -> None:
    row = tl.program_id(0)
    await_inputs(PDL)

    for run in tl.static_range(2):
        values = _load_run(qkv, row, run * WIDTHS[0], WIDTHS[run])
        tl.store(at(sums, (row, run)), tl.sum(values * values))


@triton.jit
def _scale_shards_kernel(
    qkv: Strided,
    sums: Strided,
    weights: tl.tuple,
    outs: tl.tuple,
    eps: float,
    RANKS: tl.constexpr,
    WIDTHS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    await_inputs(PDL)

    for run in tl.static_range(2):
        column = columns(WIDTHS[run])
        gain = tl.load(at(weights[run], (column,)), column < WIDTHS[run]).to(tl.float32)
        scale = tl.rsqrt(tl.load(at(sums, (row, run))) * (1 / (RANKS * WIDTHS[run])) + eps)
        values = _load_run(qkv, row, run * WIDTHS[0], WIDTHS[run])
        tl.store(at(outs[run], (row, column)), values * scale * gain, column < WIDTHS[run])


@triton.jit
def _load_run(qkv: Strided, row: tl.tensor, START: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    column = columns(WIDTH)
    return tl.load(at(qkv, (row, START + column)), column < WIDTH, 0.0).to(tl.float32)
