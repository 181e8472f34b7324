"""What the expert layer's table cannot show, since its poison is NaN."""

import torch

from cases.data import BF16
from cases.moe import quantized, roughed
from gemel import torch_kernels

from .harness import check, torch_tensor


def test_triton_takes_no_scale_from_the_rows_of_dropped_routes(monkeypatch):
    """A maximum passes over NaN, but not over a large number that an earlier call left behind."""
    new_empty = torch.Tensor.new_empty

    def stale(like, *shape, **options):
        tensor = new_empty(like, *shape, **options)
        return tensor.fill_(1e4) if tensor.dtype == torch.bfloat16 else tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", stale)
    check(quantized(roughed(9, 3, 5, 64, 64, BF16), "int8:tensor", "int8:tensor"), torch_kernels, torch_tensor)
