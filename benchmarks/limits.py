"""What this card can do at best, measured in the same run as the rows that are held against it."""

import functools

import torch

from .row import Row
from .timing import time_torch


def least_us(row: Row) -> float:
    """The time of a row's bytes at the measured bandwidth, or of its FLOPs at cuBLAS's dense rate."""
    return row.flops / dense_rate(row.flops * row.calls) if row.is_compute_bound else row.bytes / bandwidth()


@functools.cache
def bandwidth() -> float:
    """Bytes a microsecond: the better of summing 2 GiB and copying it."""
    source = torch.randn(2**29, device="cuda")
    copy = torch.empty_like(source)
    source.sum()
    reading, copying = time_torch([source.sum] * 4), time_torch([lambda: copy.copy_(source)] * 4)
    return source.nbytes * max(1 / reading, 2 / copying)


def dense_rate(flops: int) -> float:
    """FLOPs a microsecond of cuBLAS on random bfloat16 matrices of 8192 by 8192, in a replay of about `flops`.

    The card slows down as it draws more power, so a rate holds only for a burst of the same length.
    """
    a, b = torch.randn(2, 8192, 8192, dtype=torch.bfloat16, device="cuda")
    multiply, each = functools.partial(torch.mm, a, b.T), 2 * len(a) ** 3
    multiply()
    return each / time_torch([multiply] * max(round(flops / each), 1))
