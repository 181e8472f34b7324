"""Sums and joins over a process group. NCCL and gloo only move the data: their own sums have no fixed order."""

import torch
import torch.distributed as dist
import triton
import triton.language as tl
from torch import Tensor

from ..interop.contracts import collectives as contracts
from .runtime import Strided, allocate, device_of, launch, strided, torch_op
from .tiles import at, await_inputs

__all__ = ["all_gather", "all_reduce", "reduce_scatter"]

_TILE = 1024
# The interpreter pays for each program, and hardly for its size.
_INTERPRETED_TILE = 16384


def all_reduce(x: Tensor, *, group: dist.ProcessGroup) -> Tensor:
    """Sum float `x` over `group`, in rank order and float32, rounded once. Overwrites nothing."""
    ranks = count_ranks(group)
    contracts.all_reduce(x, group=ranks)
    if contracts.sums_in_one_exchange(x, ranks):
        return _sum_in_order(all_gather(x[None], group=group))
    size = x.numel()
    flat = torch.nn.functional.pad(x.flatten(), (0, -size % ranks)) if size % ranks else x.flatten()
    return all_gather(reduce_scatter(flat, group=group), group=group)[:size].view(x.shape)


def all_gather(x: Tensor, *, group: dist.ProcessGroup) -> Tensor:
    """Join `x` `[rows, ...]`, of any dtype, over `group`: `[ranks * rows, ...]`. Overwrites nothing."""
    [result] = contracts.all_gather(x, group=count_ranks(group))
    joined = allocate(result, None, x)
    if x.numel():
        dist.all_gather_into_tensor(_as_bytes(joined), _as_bytes(x), group)
    return joined


def reduce_scatter(x: Tensor, *, group: dist.ProcessGroup) -> Tensor:
    """This rank's `[rows, ...]` of the `all_reduce` of float `x` `[ranks * rows, ...]`. Overwrites nothing."""
    ranks = count_ranks(group)
    contracts.reduce_scatter(x, group=ranks)
    terms = x.new_empty(ranks, len(x) // ranks, *x.shape[1:])
    if x.numel():
        dist.all_to_all_single(_as_bytes(terms), _as_bytes(x), group=group)
    return _sum_in_order(terms)


def count_ranks(group: dist.ProcessGroup) -> int:
    """The size of `group`."""
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a torch.distributed.ProcessGroup that this process is in, got {group!r}")
    return group.size()


def _as_bytes(tensor: Tensor) -> Tensor:
    """Neither engine knows every dtype."""
    flat = tensor.detach().reshape(-1)
    return (flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)


def _sum_in_order(terms: Tensor) -> Tensor:
    total = terms.new_empty(terms.shape[1:])
    _sum_ranks(terms.view(len(terms), total.numel()), total.view(-1))
    return total


@torch_op("out")
def _sum_ranks(terms: Tensor, out: Tensor) -> None:
    tile = _TILE if device_of(out).capability else _INTERPRETED_TILE
    launch(
        _sum_ranks_kernel,
        (triton.cdiv(len(out), tile),),
        warps=4,
        terms=strided(terms),
        out=strided(out),
        size=len(out),
        RANKS=len(terms),
        TILE=tile,
    )


@triton.jit
def _sum_ranks_kernel(
    terms: Strided, out: Strided, size: int, RANKS: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr
) -> None:
    place = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    await_inputs(PDL)

    total = tl.load(at(terms, (0, place)), place < size).to(tl.float32)
    for rank in tl.static_range(1, RANKS):
        total += tl.load(at(terms, (rank, place)), place < size).to(tl.float32)
    tl.store(at(out, (place,)), total, place < size)
