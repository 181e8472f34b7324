"""vLLM's products for a few tokens, which have no recordings."""

import pytest
import torch

from .harness import normal

SCHEMAS = [
    "dsv3_fused_a_gemm(Tensor! output, Tensor mat_a, Tensor mat_b, bool enable_pdl=False) -> ()",
    "fp32_router_gemm(Tensor! output, Tensor mat_a, Tensor mat_b) -> ()",
    # Only in vLLM's ROCm build.
    "wvSplitK(Tensor in_a, Tensor in_b, Tensor? in_bias, int CuCount) -> Tensor",
    "wvSplitKrc(Tensor in_a, Tensor in_b, Tensor? in_bias, int CuCount) -> Tensor",
    "LLMM1(Tensor in_a, Tensor in_b, int rows_per_block) -> Tensor",
]
RECORDINGS = []


def product(x, weight, bias=0):
    return (x.double() @ weight.double().T + bias).to(weight.dtype)


def test_the_router_product_keeps_every_bit_of_a_float32_weight(ops):
    x, weight, output = normal(3, 96).bfloat16(), 1 + 2**-15 * normal(10, 96), normal(3, 10)
    ops.fp32_router_gemm(output, x, weight)
    # Rounded to TF32, the weights would all be 1, and the result 3e-4 away.
    torch.testing.assert_close(output, product(x, weight), atol=1e-5, rtol=1e-6)


def test_dsv3_fused_a_gemm_takes_a_column_major_weight(ops):
    x, weight, output = normal(5, 128).bfloat16(), normal(24, 128).bfloat16(), normal(5, 24).bfloat16()
    ops.dsv3_fused_a_gemm(output, x, weight.T)
    torch.testing.assert_close(output, product(x, weight))


@pytest.mark.parametrize("bias_shape", [(12,), (1,), (1, 12), (3, 1), (3, 12)], ids=str)
def test_the_split_products_broadcast_their_bias(ops, bias_shape):
    x, weight, bias = normal(3, 40).half(), normal(12, 40).half(), normal(*bias_shape).half()
    torch.testing.assert_close(ops.wvSplitK(weight, x, bias, 304), product(x, weight, bias))
    torch.testing.assert_close(ops.wvSplitKrc(weight, x, bias, 304), product(x, weight, bias))


def test_llmm1_takes_the_weight_first(ops):
    x, weight = normal(1, 40).half(), normal(12, 40).half()
    torch.testing.assert_close(ops.LLMM1(weight, x, 4), product(x, weight))


def test_an_error_names_vllms_argument(ops):
    x, weight = normal(3, 40).half(), normal(12, 40).half()
    with pytest.raises(ValueError, match=r"in_bias must broadcast to \[3, 12\]"):
        ops.wvSplitK(weight, x, normal(2, 12), 304)
    with pytest.raises(ValueError, match=r"in_a must have shape \[outputs, 40\]"):
        ops.LLMM1(weight.T, x, 4)
    with pytest.raises(TypeError, match="mat_b must be float32"):
        ops.fp32_router_gemm(normal(3, 12), x, weight)
