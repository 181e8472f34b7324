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
