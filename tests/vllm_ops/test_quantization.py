"""vLLM's quantizers, at what the recordings leave out."""

import numpy as np
import pytest
import torch
from ops.harness import TORCH_DEVICE, numpy_array, torch_tensor

from cases.compare import same_bits
from cases.data import poison
from cases.quantization import near_codes, near_scales
from gemel.interop import reference
from gemel.interop.formats import FP8
from gemel.interop.vllm import VllmOps

from .harness import expect_refusal, integers, normal, recordings

SCHEMAS = [
    "static_scaled_fp8_quant(Tensor! result, Tensor input, Tensor scale, int[]? group_shape=None) -> ()",
    "dynamic_scaled_fp8_quant(Tensor! result, Tensor input, Tensor! scale) -> ()",
    "dynamic_per_token_scaled_fp8_quant(Tensor! result, Tensor input, Tensor! scale, Tensor? scale_ub) -> ()",
    "static_scaled_int8_quant(Tensor! result, Tensor input, Tensor scale,Tensor? azp) -> ()",
    "dynamic_scaled_int8_quant(Tensor! result, Tensor input, Tensor! scale, Tensor!? azp) -> ()",
    "per_token_group_fp8_quant(Tensor input, Tensor! output_q, Tensor! output_s, int group_size, float eps, float "
    "fp8_min, float fp8_max, bool scale_ue8m0, bool dummy_is_scale_transposed, bool dummy_is_tma_aligned ) -> ()",
    "per_token_group_fp8_quant_packed(Tensor input, Tensor! output_q, Tensor! output_s_packed, int group_size, "
    "float eps, float fp8_min, float fp8_max) -> ()",
    "per_token_group_quant_int8(Tensor input, Tensor! output_q, Tensor! output_s, int group_size, float eps, float "
    "int8_min, float int8_max) -> ()",
    "scaled_fp4_quant(Tensor input, Tensor input_scale, bool is_sf_swizzled_layout) -> (Tensor, Tensor)",
    "scaled_fp4_experts_quant(Tensor! output, Tensor! output_scale,Tensor input, Tensor input_global_scale, Tensor "
    "input_offset_by_experts,Tensor output_scale_offset_by_experts) -> ()",
    "mxfp4_experts_quant(Tensor! output, Tensor! output_scale,Tensor input, Tensor input_offset_by_experts,Tensor "
    "output_scale_offset_by_experts, int n_experts, Tensor? sorted_expert_ids=None) -> ()",
    "mxfp4_experts_quant_supported(int cuda_device_capability) -> bool",
    "rms_norm_static_fp8_quant(Tensor! result, Tensor input, Tensor weight, Tensor scale, float epsilon) -> ()",
    "fused_add_rms_norm_static_fp8_quant(Tensor! result, Tensor input, Tensor! residual, Tensor weight, Tensor "
    "scale, float epsilon) -> ()",
    "rms_norm_dynamic_per_token_quant(Tensor! result, Tensor input, Tensor weight, Tensor! scale, float epsilon, "
    "Tensor? scale_ub, Tensor!? residual) -> ()",
    "rms_norm_per_block_quant(Tensor! result, Tensor input, Tensor weight, Tensor! scale, float epsilon, Tensor? "
    "scale_ub, Tensor!? residual, int group_size, bool is_scale_transposed) -> ()",
    "silu_and_mul_quant(Tensor! result, Tensor input, Tensor scale) -> ()",
    "silu_and_mul_per_block_quant(Tensor! out, Tensor input, Tensor! scales, int group_size, Tensor? scale_ub=None, "
    "bool is_scale_transposed=False) -> ()",
    "situ_and_mul_quant(Tensor! out, Tensor! scale, Tensor input, float beta=1.0, float linear_beta=-1.0, int "
    "group_size=0, Tensor? num_valid_tokens=None, int topk=1) -> ()",
    "persistent_masked_m_silu_mul_quant(Tensor input, Tensor counts, Tensor! y_q, Tensor! y_s, bool use_ue8m0, "
    "float? clamp_limit=None) -> ()",
    "silu_and_mul_nvfp4_quant(Tensor! result, Tensor! result_block_scale, Tensor input, Tensor input_global_scale) "
    "-> ()",
    "silu_and_mul_scaled_fp4_experts_quant(Tensor! output, Tensor! output_scale,Tensor input, Tensor "
    "input_global_scale, Tensor input_offset_by_experts,Tensor output_scale_offset_by_experts) -> ()",
    "silu_and_mul_mxfp4_experts_quant(Tensor! output, Tensor! output_scale,Tensor input, Tensor "
    "input_offset_by_experts,Tensor output_scale_offset_by_experts, int n_experts, Tensor? sorted_expert_ids=None) "
    "-> ()",
]
RECORDINGS = recordings("quantization", ".*_quant")


def buffer(*shape, dtype=FP8):
    return torch_tensor(poison(shape, dtype))


def floats(values):
    return torch.tensor(values, dtype=torch.float32, device=TORCH_DEVICE)


def expect_bytes(got, want):
    assert numpy_array(got).tobytes() == want.tobytes()


@pytest.mark.parametrize(
    ("shape", "group_shape", "repeats"),
    [
        ((), (2, 2), (6, 8)),
        ((8,), (-1, 1), (6, 1)),
        ((6,), (1, -1), (1, 8)),
        ((3,), (2, -1), (2, 8)),
        ((2, 2), None, (3, 4)),
    ],
)
def test_static_fp8_takes_scales_of_any_block(ops, shape, group_shape, repeats):
    x, result = normal(2, 3, 8), buffer(2, 3, 8)
    scale = (normal(*shape, 2).abs() / 100 + 0.001)[..., 0]
    ops.static_scaled_fp8_quant(result, x, scale, group_shape)
    each = np.kron(numpy_array(scale).reshape(6 // repeats[0], -1), np.ones(repeats, np.float32))
    expect_bytes(result, (numpy_array(x).reshape(6, 8) * (1 / each)).clip(-448, 448).astype(FP8))


def test_rows_that_the_wrapper_pads_are_left_alone(ops):
    x, result, scale = normal(3, 40), buffer(17, 40), buffer(17, 1, dtype="float32")
    ops.dynamic_per_token_scaled_fp8_quant(result, x, scale, None)
    for got, want in zip((result, scale), reference.quantize(numpy_array(x), format="fp8:row"), strict=False):
        expect_bytes(got, np.concatenate([want, poison((14, want.shape[1]), want.dtype)]))


def test_packed_scales_and_padded_codes_end_in_zeros(ops):
    x, codes, words = floats([[448.0] * 160, [0.0] * 160]), buffer(6, 160), buffer(7, dtype="int32")
    ops.per_token_group_fp8_quant_packed(x, codes, words.as_strided((2, 2), (1, 4)), 32, 1e-10, -448.0, 448.0)
    assert words.tolist() == [0x7F7F7F7F, 0x5E5E5E5E, 0, 0, 127, 94, -1]
    assert codes.view(torch.uint8).unique(dim=1).flatten().tolist() == [0x7E, 0, 0, 0, 0xFF, 0xFF]


@pytest.mark.parametrize("swizzled", [False, True])
def test_nvfp4_is_returned_or_written(ops, swizzled):
    x, global_scale = normal(3, 5, 80).half(), floats(500.0)
    codes, scales = ops.scaled_fp4_quant(x, global_scale, swizzled)
    assert (scales.dtype, scales.shape) == ((torch.int32, (128, 2)) if swizzled else (torch.uint8, (15, 5)))
    written = torch.full_like(codes, 0x7F), torch.full_like(scales, 0x7F)
    ops.scaled_fp4_quant.out(x, global_scale, swizzled, output=written[0], output_scale=written[1])
    older = torch.full_like(codes, 0x7F), torch.full_like(scales, 0x7F)
    ops.scaled_fp4_quant(older[0], x, older[1], global_scale, swizzled)
    format = "nvfp4:swizzled" if swizzled else "nvfp4"
    wanted = reference.quantize(numpy_array(x).reshape(15, 80), format=format, global_scale=np.float32([500]))
    for got, want in zip((codes, scales, *written, *older), wanted[:2] * 3, strict=True):
        expect_bytes(got, want)


def test_silu_and_mul_nvfp4_quant(ops):
    x, codes, scales = normal(5, 160).bfloat16(), buffer(5, 40, dtype="uint8"), buffer(128, 2, dtype="int32")
    ops.silu_and_mul_nvfp4_quant(codes, scales, x, floats([300.0]))
    want = reference.activate_and_quantize(numpy_array(x), format="nvfp4:swizzled", global_scale=np.float32([300]))
    near_codes("nvfp4")(numpy_array(codes), want[0])
    near_scales(numpy_array(scales).view(FP8), want[1])


@pytest.mark.parametrize("prefix", ["", "silu_and_mul_"])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_each_expert_starts_a_swizzled_matrix(ops, format, prefix):
    x, global_scales = normal(7, 256 if prefix else 128).bfloat16(), np.float32([100, 1, 300])
    codes, scales = buffer(7, 64, dtype="uint8"), buffer(300, 2 if format == "nvfp4" else 1, dtype="int32")
    offsets = integers([0, 2, 2, 6], torch.int32), integers([0, 128, 128, 256], torch.int32)
    if format == "nvfp4":
        getattr(ops, f"{prefix}scaled_fp4_experts_quant")(codes, scales, x, floats(global_scales), *offsets)
    else:
        getattr(ops, f"{prefix}mxfp4_experts_quant")(codes, scales, x, *offsets, 3)
    codes, scales = numpy_array(codes), numpy_array(scales).view(np.uint8)
    for expert, rows, first in ((0, slice(0, 2), 0), (2, slice(2, 6), 128)):
        want = (reference.activate_and_quantize if prefix else reference.quantize)(
            numpy_array(x[rows]), format=format, global_scale=global_scales[[expert]] if format == "nvfp4" else None
        )
        near_codes(format)(codes[rows], want[0])
        plain = scales[first : first + 128].reshape(-1, 32, 4, 4).transpose(2, 1, 0, 3).reshape(128, -1)
        near_scales(plain[: len(want[1])].view(want[1].dtype), want[1])
        assert (plain[len(want[1]) :] == 0xFF).all()
    assert (codes[6:] == 0xFF).all() and (scales[256:] == 0xFF).all()


def test_masked_scales_are_packed_or_powers_of_two(ops):
    x, counts = normal(2, 3, 1280).bfloat16(), integers([3, 1], torch.int32)
    x[0, 0] = 0
    codes = buffer(2, 2, 3, 640)
    scales, words = (
        torch.zeros(2, n, 3, dtype=t, device=TORCH_DEVICE).mT for n, t in ((5, torch.float), (2, torch.int))
    )
    for y_q, y_s in zip(codes, (scales, words), strict=True):
        ops.persistent_masked_m_silu_mul_quant(x, counts, y_q, y_s, True, 0.5)
    same_bits(*numpy_array(codes))
    exponents = numpy_array(words.contiguous()).view(np.uint8).astype(np.int32)
    same_bits(exponents[..., :5] << 23, numpy_array(scales.contiguous()))
    # 1e-10 / 448 and silu(0.5) * 0.5 / 448, rounded up.
    assert exponents[:, :, 0].tolist() == [[127 - 42, 127 - 11, 127 - 11], [127 - 11, 0, 0]]


def test_the_static_fused_forms_equal_their_two_launches(ops):
    x, weight, scale = normal(2, 3, 96).bfloat16(), normal(96).bfloat16(), floats([0.01])
    normed, activated, fused, apart = torch.empty_like(x), x.new_empty(2, 3, 48), buffer(2, 3, 96), buffer(2, 3, 96)
    ops.rms_norm(normed, x, weight, 1e-6)
    ops.static_scaled_fp8_quant(apart, normed, scale)
    ops.rms_norm_static_fp8_quant(fused, x, weight, scale, 1e-6)
    same_bits(numpy_array(fused), numpy_array(apart))
    ops.silu_and_mul(activated, x)
    ops.static_scaled_fp8_quant(apart[..., :48], activated, scale)
    ops.silu_and_mul_quant(fused[..., :48], x, scale)
    same_bits(numpy_array(fused), numpy_array(apart))


def test_mxfp4_is_supported_from_ampere_on():
    assert [*map(VllmOps(None).mxfp4_experts_quant_supported, (75, 80, 90))] == [False, True, True]


@pytest.mark.parametrize(
    ("recording", "changes", "message"),
    [
        ("static_scaled_fp8_quant.grouped", {"scale": torch.ones(96), "group_shape": None}, "one and a group_shape"),
        ("static_scaled_fp8_quant.grouped", {"scale": torch.ones(9)}, "must tile [6, 96]"),
        ("static_scaled_fp8_quant.grouped", {"group_shape": (3, 32)}, "must tile [6, 96]"),
        ("static_scaled_fp8_quant.grouped", {"scale": torch.ones(4, 3), "group_shape": None}, "sizes that divide"),
        ("static_scaled_int8_quant.symmetric", {"scale": torch.ones(4)}, "scale must have one element"),
        ("dynamic_scaled_int8_quant.symmetric", {"result": torch.empty(2, 3, 131)[:, :2]}, "evenly spaced rows"),
        ("per_token_group_fp8_quant.row_major", {"group_size": 100}, "group_size must be positive and divide"),
        ("per_token_group_fp8_quant_packed.padded", {"output_s_packed": torch.ones(3, 2).int()}, "strides [1, 4]"),
        ("rms_norm_per_block_quant.int8", {"scale_ub": torch.ones(1)}, "scale_ub is only for fp8"),
        ("rms_norm_per_block_quant.fp8", {"is_scale_transposed": False}, "is_scale_transposed must be set"),
        ("situ_and_mul_quant.valid_rows", {"group_size": 0}, "group_size must be positive"),
    ],
)
def test_refusals(ops, recording, changes, message):
    expect_refusal(ops, recording, changes, message)
