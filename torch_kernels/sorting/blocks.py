"""Runs of rows padded to whole blocks, and the windows of them that a program writes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...interop.contracts import sorting as contracts
from ...interop.contracts.checks import Results
from ..runtime import allocate, device_of
from ..tiles import padded_range

# The blocks that a program pads at once.
WINDOW = 16


def allocate_each(results: Results, given: tuple[Tensor | None, ...], like: Tensor) -> tuple[Tensor, ...]:
    """The buffer of each of an op's results."""
    return tuple([allocate(result, buffer, like) for result, buffer in zip(results, given, strict=False)])


def new_blocks(like: Tensor, routes: int, experts: int, block_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Buffers for the list, its labels and its length, with room for any routing."""
    blocks = contracts.most_blocks(routes, experts, block_size)
    out, block_experts, used = (like.new_empty(size, dtype=torch.int32) for size in (blocks * block_size, blocks, 1))
    return out, block_experts, used


def share_windows(out: Tensor, block_experts: Tensor, block_size: int) -> tuple[int, dict[str, int]]:
    """How many programs write the padding, and the kernel's arguments for them."""
    length, blocks = out.shape[-1], block_experts.shape[-1]
    device = device_of(out)
    window = WINDOW if device.capability else 8 * WINDOW
    windows = triton.cdiv(max(triton.cdiv(length, block_size), blocks, 1), window)
    sizes = {"length": length, "blocks": blocks, "windows": windows, "BLOCK_SIZE": block_size, "WINDOW": window}
    return min(windows, device.processors // 2), sizes


@triton.jit
def padded_runs(counts: tl.tensor, BLOCK_SIZE: tl.constexpr) -> tl.tuple:
    """Where each run starts and ends, once all are padded to whole blocks."""
    padded = (counts + (BLOCK_SIZE - 1)) // BLOCK_SIZE * BLOCK_SIZE
    ends = tl.cumsum(padded, 0)
    return ends - padded, ends


@triton.jit
def locate_window(window: tl.tensor, ends: tl.tensor, BLOCK_SIZE: tl.constexpr, WINDOW: tl.constexpr) -> tl.tuple:
    """A window's blocks, the expert of each or -1, their slots, and which columns of those exist."""
    block, column = window * WINDOW + tl.arange(0, WINDOW), padded_range(BLOCK_SIZE)[None, :]
    expert = tl.sum((ends[None, :] <= block[:, None] * BLOCK_SIZE).to(tl.int32), 1)
    return (
        block,
        tl.where(expert < ends.shape[0], expert, -1),
        block[:, None] * BLOCK_SIZE + column,
        column < BLOCK_SIZE,
    )


@triton.jit
def of_expert(values: tl.tensor, expert: tl.tensor) -> tl.tensor:
    """A column of each block's entry of `values`, or 0 for an unused block."""
    return tl.where(expert >= 0, tl.gather(values, tl.maximum(expert, 0), 0), 0)[:, None]


@triton.jit
def store_used(used: tl.tensor, ends: tl.tensor, wanted: tl.tensor) -> None:
    """The thread that holds the last end stores it, which saves a reduction."""
    after_last = tl.arange(0, ends.shape[0]) - (ends.shape[0] - 1)
    tl.store(used + after_last, ends, wanted & (after_last == 0))
