"""vLLM's preparations of quantized weights. Those with a layout of our own are tested with their products."""

import pytest
import torch

from .harness import expect_refusal, normal, recordings
from .quantized import codes, packed, shuffled

SCHEMAS = [
    "awq_marlin_repack(Tensor b_q_weight, SymInt size_k, SymInt size_n, int num_bits) -> Tensor",
    "gptq_marlin_repack(Tensor b_q_weight, SymInt size_k, SymInt size_n, int num_bits) -> Tensor",
    "gptq_shuffle(Tensor! q_weight, int bit) -> ()",
    "machete_prepack_B(Tensor B, ScalarType a_type, int b_type, ScalarType? group_scales_type) -> Tensor",
    "cutlass_encode_and_reorder_int4b(Tensor B) -> Tensor",
    "cutlass_encode_and_reorder_int4b_grouped(Tensor b_tensors) -> (Tensor, Tensor)",
    "cutlass_pack_scale_fp8(Tensor scales) -> Tensor",
    # Not in vLLM 0.35's CUDA build.
    "permute_cols(Tensor A, Tensor perm) -> Tensor",
    "marlin_int4_fp8_preprocess(Tensor qweight, Tensor? qzeros_or_none, bool inplace) -> Tensor",
]
RECORDINGS = recordings("quantization", "gptq_shuffle")


@pytest.mark.parametrize("shape", [(24,), (2, 3, 24), (0, 24)], ids=str)
def test_permute_cols(ops, shape):
    x, order = normal(*shape).half(), shuffled(24)
    assert torch.equal(ops.permute_cols(x, order), x[..., order])


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_the_older_shuffle_reorders_the_inputs_first(ops, bits):
    values, order = codes(bits, 32, 5), shuffled(32)
    words = packed(values, bits, 0)
    ops.gptq_shuffle(words, order, bits)
    assert torch.equal(words, packed(values[order], bits, 0, interleaved=bits < 8))


def test_an_error_names_vllms_argument(ops):
    expect_refusal(ops, "gptq_shuffle.bits4", {"bit": 5}, "bit must be 2, 3, 4 or 8")
    expect_refusal(ops, "gptq_shuffle.bits4", {"q_perm": shuffled(3)}, "q_perm must have shape")
    with pytest.raises(ValueError, match=r"b_q_weight must have shape \[4, 8\]"):
        ops.gptq_marlin_repack(codes(4, 32, 1), 32, 8, 4)
