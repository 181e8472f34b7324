"""The faults of Triton's interpreter that `torch_kernels.interpreter` mends."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from gemel.torch_kernels.interpreter import interpret


@triton.jit
def convert_kernel(source, target, SIZE: tl.constexpr):
    index = tl.arange(0, SIZE)
    tl.store(target + index, tl.load(source + index).to(target.dtype.element_ty))


def converted(source, dtype):
    target = torch.empty(len(source), dtype=dtype)
    interpret(convert_kernel, (1,), {"source": source, "target": target, "SIZE": len(source)})
    return target.float()


@pytest.mark.parametrize("wide", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("fp8", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_fp8_converts_as_on_a_gpu(fp8, wide):
    codes = torch.arange(256, dtype=torch.uint8).view(fp8)
    np.testing.assert_array_equal(converted(codes, wide), codes.float())
    values = torch.arange(2**16).to(torch.int16).view(torch.bfloat16).to(wide)
    largest = torch.finfo(fp8).max
    np.testing.assert_array_equal(converted(values, fp8), values.clamp(-largest, largest).to(fp8).float())


@triton.jit
def bound_kernel(source, target, PROPAGATE: tl.constexpr):
    x = tl.load(source)
    tl.store(target, tl.maximum(x, 1.0, PROPAGATE))
    tl.store(target + 1, tl.minimum(x, 2.0, PROPAGATE))
    tl.store(target + 2, tl.clamp(x, 3.0, 4.0, PROPAGATE))


@pytest.mark.parametrize(
    ("propagate", "want"), [(tl.PropagateNan.NONE, [1, 2, 3]), (tl.PropagateNan.ALL, [np.nan] * 3)]
)
def test_a_bound_drops_a_nan_unless_told_to_keep_it(propagate, want):
    target = torch.empty(3)
    interpret(bound_kernel, (1,), {"source": torch.tensor([np.nan]), "target": target, "PROPAGATE": propagate})
    np.testing.assert_array_equal(target, want)
