"""vLLM's quantized products, against float64 products of weights that are decoded here."""

import pytest
import torch

from .harness import expect_refusal, integers, normal, recordings
from .quantized import (
    FP8,
    TYPE_IDS,
    codes,
    expect_close,
    fp4_matrix,
    nans,
    packed,
    positive,
    shuffled,
    spread,
    swizzled,
)

SCHEMAS = [
    "awq_dequantize(Tensor _kernel, Tensor _scaling_factors, Tensor _zeros, SymInt split_k_iters, int thx, int thy) "
    "-> Tensor",
    "awq_gemm(Tensor _in_feats, Tensor _kernel, Tensor _scaling_factors, Tensor _zeros, SymInt split_k_iters) -> "
    "Tensor",
    "gptq_gemm(Tensor a, Tensor b_q_weight, Tensor b_gptq_qzeros, Tensor b_gptq_scales, bool use_exllama, bool "
    "use_v2_format, int bit) -> Tensor",
    "marlin_gemm(Tensor a, Tensor? c_or_none, Tensor b_q_weight, Tensor? b_bias_or_none, Tensor b_scales, Tensor? "
    "global_scale, Tensor? b_zeros_or_none, Tensor workspace, int b_type_id, SymInt size_m, SymInt size_n, SymInt "
    "size_k, bool use_atomic_add, bool use_fp32_reduce, bool is_zp_float) -> Tensor",
    "machete_mm(Tensor A, Tensor B, int b_type, ScalarType? out_type, Tensor? group_scales, Tensor? group_zeros, int?"
    " group_size, Tensor? channel_scales, Tensor? token_scales, str? schedule) -> Tensor",
    "machete_supported_schedules(ScalarType a_type, int b_type, ScalarType? maybe_group_scales_type, ScalarType? "
    "maybe_group_zeros_type, ScalarType? maybe_channel_scales_type, ScalarType? maybe_token_scales_type, ScalarType? "
    "maybe_out_type) -> str[]",
    "cutlass_scaled_mm(Tensor! out, Tensor a, Tensor b, Tensor a_scales, Tensor b_scales, Tensor? bias) -> ()",
    "cutlass_scaled_mm_azp(Tensor! out, Tensor a, Tensor b, Tensor a_scales, Tensor b_scales, Tensor azp_adj, Tensor?"
    " azp, Tensor? bias) -> ()",
    "cutlass_scaled_fp4_mm(Tensor! out, Tensor a, Tensor b, Tensor block_scale_a, Tensor block_scale_b, Tensor alpha,"
    " Tensor? bias=None) -> ()",
    "cutlass_w4a8_mm(Tensor A, Tensor B, Tensor group_scales, int group_size, Tensor channel_scales, Tensor "
    "token_scales, ScalarType? out_type, str? maybe_schedule) -> Tensor",
    "cutlass_moe_mm(Tensor! out_tensors, Tensor a_tensors, Tensor b_tensors, Tensor a_scales, Tensor b_scales, Tensor"
    " expert_offsets, Tensor problem_sizes, Tensor a_strides, Tensor b_strides, Tensor c_strides, bool per_act_token,"
    " bool per_out_ch) -> ()",
    "cutlass_fp4_group_mm(Tensor! out, Tensor a, Tensor b, Tensor a_blockscale, Tensor b_blockscales, Tensor alphas, "
    "Tensor problem_sizes, Tensor expert_offsets, Tensor sf_offsets) -> ()",
    "cutlass_mxfp4_group_mm(Tensor! out, Tensor a, Tensor b, Tensor a_blockscale, Tensor b_blockscales, Tensor "
    "problem_sizes, Tensor expert_offsets, Tensor sf_offsets) -> ()",
    "cutlass_w4a8_moe_mm(Tensor! out_tensors, Tensor a_tensors, Tensor b_tensors, Tensor a_scales, Tensor b_scales, "
    "Tensor b_group_scales, int b_group_size, Tensor expert_offsets, Tensor problem_sizes, Tensor a_strides, Tensor "
    "b_strides, Tensor c_strides, Tensor group_scale_strides, str? maybe_schedule) -> ()",
    "moe_wna16_gemm(Tensor input, Tensor! output, Tensor b_qweight, Tensor b_scales, Tensor? b_qzeros, Tensor? "
    "topk_weights, Tensor sorted_token_ids, Tensor expert_ids, Tensor num_tokens_post_pad, int top_k, int "
    "BLOCK_SIZE_M, int BLOCK_SIZE_N, int BLOCK_SIZE_K, int bit) -> Tensor",
    "moe_wna16_marlin_gemm(Tensor! a, Tensor? c_or_none, Tensor! b_q_weight, Tensor? b_bias_or_none, Tensor! "
    "b_scales, Tensor? global_scale, Tensor? b_zeros_or_none, Tensor! workspace, Tensor sorted_token_ids, Tensor! "
    "expert_ids, Tensor! num_tokens_past_padded, Tensor! topk_weights, int moe_block_size, int top_k, bool "
    "mul_topk_weights, int b_type_id, int size_m, int size_n, int size_k, bool use_atomic_add, bool use_fp32_reduce, "
    "bool is_zp_float, int thread_k, int thread_n, int blocks_per_sm) -> Tensor",
    "cutlass_scaled_mm_supports_fp8(int cuda_device_capability) -> bool",
    "cutlass_scaled_mm_supports_block_fp8(int cuda_device_capability) -> bool",
    "cutlass_scaled_mm_supports_fp4(int cuda_device_capability) -> bool",
    "cutlass_group_gemm_supported(int cuda_device_capability) -> bool",
    # Not in vLLM 0.35's CUDA build.
    "wvSplitKQ(Tensor in_a, Tensor in_b, Tensor? in_bias, Tensor! out_c, Tensor scale_a, Tensor scale_b, int CuCount)"
    " -> ()",
    "fused_experts_cpu(Tensor hidden_states, Tensor w1, Tensor w2, Tensor topk_weights, Tensor topk_ids, bool "
    "inplace, int moe_comp_method, Tensor? w1_scale, Tensor? w2_scale, Tensor? w1_zero, Tensor? w2_zero, int[]? "
    "block_size, bool is_vnni) -> Tensor",
    "shared_expert_cpu(Tensor hidden_states, Tensor w1, Tensor w2, Tensor? fused_experts_out, float? "
    "routed_scaling_factor, bool inplace, bool use_int8_w8a8, bool use_fp8_w8a16, Tensor? w1_scale, Tensor? w2_scale,"
    " int[]? block_size, bool is_vnni) -> Tensor",
]
RECORDINGS = recordings("quantization", "awq_|gptq_gemm|cutlass_")

M, N, K = 3, 48, 128
# Three experts' rows, out of order. Rows 2 and 3 have no expert.
STARTS, COUNTS, ROWS = [4, 0, 0], [3, 0, 2], 7


def activations(dtype, rows=M):
    return (normal(rows, K) * (30 if dtype == torch.int8 else 1)).clamp(-127, 127).to(dtype)


@pytest.mark.parametrize(("dtype", "a_rows", "b_columns"), [(FP8, 1, 21), (torch.int8, M, 1)], ids=str)
def test_a_scaled_product_mixes_granularities_at_any_size(ops, dtype, a_rows, b_columns):
    a, b, bias = activations(dtype)[:, :50], activations(dtype, 21)[:, :50].T, normal(21).half()
    a_scales, b_scales, out = -positive(a_rows, 1), positive(1, b_columns), nans(M, 24, dtype=torch.half)
    ops.cutlass_scaled_mm(out[:, :21], a, b, a_scales, b_scales, bias)
    expect_close(out[:, :21], (a.double() * a_scales) @ (b.double() * b_scales) + bias)
    assert out[:, 21:].isnan().all()


@pytest.mark.parametrize("bias_shape", [(N,), (1,), (M, 1), (M, N)], ids=str)
def test_wvsplitkq_takes_the_weight_first_and_broadcasts_its_bias(ops, bias_shape):
    x, weight, bias, out = activations(FP8), activations(FP8, N), normal(*bias_shape).bfloat16(), nans(M, N)
    ops.wvSplitKQ(weight, x, bias, out, positive(1), positive(1, 1), 304)
    expect_close(out, x.double() @ weight.double().T * positive(1) * positive(1, 1) + bias)


def test_the_fp4_product_ignores_the_padding_of_its_scales(ops):
    (a, a_scales, x), (b, b_scales, weight) = fp4_matrix(16, M, 96), fp4_matrix(16, 130, 96)
    out, bias = nans(M, 130), normal(130).bfloat16()
    ops.cutlass_scaled_fp4_mm(out, a, b, swizzled(a_scales), swizzled(b_scales), positive(1), bias)
    expect_close(out, x @ weight.T * positive(1) + bias)


def w4a8_weights(*stack):
    """Codes `[..., K, N]`, their fp8 scales, and their product, rounded to fp8."""
    values, scales = codes(4, *stack, K, N) - 8, positive(*stack, 2, N).to(FP8)
    return values, scales, (values * spread(scales.float(), K, -2)).to(FP8).double()


@pytest.mark.parametrize("prepared", [False, True])
def test_w4a8(ops, prepared):
    (values, scales, weight), a = w4a8_weights(), activations(FP8)
    b = packed(values, 4, 0)
    if prepared:
        b, scales = ops.cutlass_encode_and_reorder_int4b(b), ops.cutlass_pack_scale_fp8(scales)
    got = ops.cutlass_w4a8_mm(a, b, scales, 64, positive(N), positive(M), None, None)
    assert got.dtype == torch.bfloat16
    expect_close(got, a.double() @ weight * positive(N) * positive(M)[:, None])


def gptq_matrix(bits, g_idx, increment):
    """Codes `[K, N]`, packed zero points, scales, and the weights."""
    values, zeros, scales = codes(bits, K, N), codes(bits, 4, N), positive(4, N).half() / 2**bits
    return values, packed(zeros, bits, 1), scales, (values - zeros[g_idx] - increment) * scales[g_idx].double()


def test_gptq_with_activation_order_after_a_shuffle(ops):
    g_idx, a = shuffled(K) // 32, activations(torch.half)
    values, zeros, scales, weight = gptq_matrix(8, g_idx, 1)
    words, order = packed(values, 8, 0), g_idx.argsort().int()
    ops.gptq_shuffle(words, order, 8)
    expect_close(ops.gptq_gemm(a, words, zeros, scales, order, True, False, 8), a.double() @ weight)


def test_gptq_with_a_g_idx_whose_groups_are_uneven(ops):
    g_idx, a = shuffled(K) ** 2 // (K * K // 3 + 1), activations(torch.half)
    values, zeros, scales, weight = gptq_matrix(2, g_idx, 0)
    expect_close(ops.gptq_gemm(a, packed(values, 2, 0), zeros, scales, g_idx, False, True, 2), a.double() @ weight)


def marlin(ops, kind, a, weight, scales, *, c=None, bias=None, global_scale=None, zeros=None):
    is_zp_float = zeros is not None and zeros.is_floating_point()
    sizes, workspace = (len(a), N, K), integers([0])
    return ops.marlin_gemm(
        a, c, weight, bias, scales, global_scale, zeros, workspace, TYPE_IDS[kind], *sizes, False, True, is_zp_float
    )


@pytest.mark.parametrize(("kind", "bits", "groups"), [("uint4b8", 4, 4), ("uint8b128", 8, 1)])
def test_marlin_takes_gptqs_weights_repacked_or_not(ops, kind, bits, groups):
    values, scales, a = codes(bits, K, N), positive(groups, N).bfloat16(), activations(torch.bfloat16)
    words, bias, c = packed(values, bits, 0), normal(N).bfloat16(), nans(M, N)
    repacked = ops.gptq_marlin_repack(words, K, N, bits)
    assert repacked.shape == (K // 16, N * bits // 2)
    assert marlin(ops, kind, a, repacked, scales, c=c, bias=bias) is c
    expect_close(c, a.double() @ ((values - 2 ** (bits - 1)) * spread(scales, K, 0).double()) + bias)
    assert torch.equal(marlin(ops, kind, a, words, scales, bias=bias), c)


@pytest.mark.parametrize("float_zeros", [False, True])
def test_marlin_takes_awqs_weights(ops, float_zeros):
    values, scales, a = codes(4, K, N), positive(2, N).half(), activations(torch.half)
    zeros = codes(4, 2, N).half() + 0.25 if float_zeros else codes(4, 2, N)
    weight = ops.awq_marlin_repack(packed(values, 4, 1, interleaved=True), K, N, 4)
    got = marlin(ops, "uint4", a, weight, scales, zeros=zeros if float_zeros else packed(zeros, 4, 1, interleaved=True))
    expect_close(got, a.double() @ ((values - spread(zeros, K, 0)) * spread(scales, K, 0).double()))


def test_marlin_takes_fp8_weights(ops):
    weight, scales, a = activations(FP8, N), positive(1, N).half(), activations(torch.half)
    repacked = ops.gptq_marlin_repack(weight.view(torch.int32).T.contiguous(), K, N, 8)
    expect_close(marlin(ops, "fp8", a, repacked, scales), a.double() @ weight.double().T * scales)


@pytest.mark.parametrize("group", [16, 32])
def test_marlin_takes_fp4_weights_as_a_checkpoint_has_them(ops, group):
    (weight, scales, values), a = fp4_matrix(group, N, K), activations(torch.bfloat16)
    factor = positive(1).bfloat16() if group == 16 else None
    got = marlin(ops, "fp4", a, weight, scales, global_scale=factor)
    expect_close(got, a.double() @ values.T * (1 if factor is None else factor))


@pytest.mark.parametrize("is_k_full", [True, False])
def test_the_older_marlin_takes_activation_order_and_int8_activations(ops, is_k_full):
    g_idx = shuffled(K) // (32 if is_k_full else 50)
    values, scales, a, order = codes(4, K, N), positive(4, N).half() / 8, activations(torch.int8), g_idx.argsort().int()
    weight = ops.marlin_int4_fp8_preprocess(packed(values, 4, 0), None, False)
    weight = ops.gptq_marlin_repack(weight, order, K, N, 4, True)
    arrays = (a, None, weight, None, scales, positive(M, 1), None, integers([]), g_idx[order], order, integers([0]))
    got = ops.marlin_gemm(*arrays, TYPE_IDS["uint4b8"], M, N, K, is_k_full, False, True, False)
    assert got.dtype == torch.half
    expect_close(got, a.double() * positive(M, 1) @ ((values - 8) * scales[g_idx].double()))


@pytest.mark.parametrize(
    ("dtype", "kind", "by_group", "with_zeros", "by_token"),
    [
        (torch.half, "uint4b8", True, False, False),
        (torch.bfloat16, "uint4", True, True, True),
        (torch.half, "uint8", False, False, False),
        (torch.int8, "uint4b8", False, False, True),
        (FP8, "uint4b8", True, False, True),
    ],
    ids=str,
)
def test_machete(ops, dtype, kind, by_group, with_zeros, by_token):
    bits, a, type_id = int(kind[4]), activations(dtype), TYPE_IDS[kind]
    values, scales = codes(bits, K, N), positive(2, N).to(dtype if dtype.itemsize == 2 else torch.half)
    zeros = -7.5 * scales if with_zeros else None
    channel, token = (positive(N), positive(M)) if by_token else (None, None)
    weight = (values - 8 * kind.endswith("b8")).double() * (spread(scales, K, 0) if by_group else 1)
    want = a.double() @ (weight + (spread(zeros, K, 0) if with_zeros else 0))
    b = ops.machete_prepack_B(packed(values, bits, 0), dtype, type_id, scales.dtype)
    [schedule] = ops.machete_supported_schedules(dtype, type_id, None, None, None, None, None)
    groups = (scales, zeros, 64) if by_group else (None, None, None)
    got = ops.machete_mm(a, b, type_id, None, *groups, channel, token, schedule)
    expect_close(got, want * channel * token[:, None] if by_token else want)


def problem_sizes(*, swapped):
    return integers([(N, count, K) if swapped else (count, N, K) for count in COUNTS], torch.int32)


def expect_groups(out, x, weights):
    """Each expert's rows are `x @ weights[expert]`, and the others are as they were."""
    for start, count, weight in zip(STARTS, COUNTS, weights, strict=True):
        expect_close(out[start : start + count], x[start : start + count] @ weight)
    assert out[2:4].isnan().all()


def test_the_grouped_fp8_product_takes_a_transposed_stack_and_one_scale(ops):
    a, b, out, strides = activations(FP8, ROWS), normal(3, N, K).to(FP8).mT, nans(ROWS, N), [integers([K] * 3)] * 3
    sizes = problem_sizes(swapped=True)
    ops.cutlass_moe_mm(out, a, b, positive(1), positive(3), integers(STARTS), sizes, *strides, False, False)
    expect_groups(out, a.double() * positive(1), b.double() * positive(3)[:, None, None])


def test_the_grouped_w4a8_product(ops):
    (values, scales, weights), a, out = w4a8_weights(3), activations(FP8, ROWS), nans(ROWS, N)
    b, layout = ops.cutlass_encode_and_reorder_int4b_grouped(packed(values.mT, 4, 2))
    scales = (positive(ROWS, 1), positive(3, N), ops.cutlass_pack_scale_fp8(scales))
    ops.cutlass_w4a8_moe_mm(out, a, b, *scales, 64, integers(STARTS), problem_sizes(swapped=True), *[layout] * 4, None)
    expect_groups(out, a.double() * scales[0], weights * scales[1][:, None])


@pytest.mark.parametrize("group", [16, 32])
def test_the_grouped_fp4_products(ops, group):
    (a, a_scales, x), (b, b_scales, weights) = fp4_matrix(group, ROWS, K), fp4_matrix(group, 3, N, K)
    # The buffer need not end on a whole tile.
    a_scales = torch.cat([swizzled(a_scales[:2]), swizzled(a_scales[4:]), a_scales])
    out, b_scales = nans(ROWS, N), torch.stack([*map(swizzled, b_scales)])
    tables = (problem_sizes(swapped=False), integers(STARTS, torch.int32), integers([128, 0, 0], torch.int32))
    if group == 16:
        ops.cutlass_fp4_group_mm(out, a, b, a_scales, b_scales, positive(3), *tables)
        weights *= positive(3)[:, None, None]
    else:
        ops.cutlass_mxfp4_group_mm(out, a, b, a_scales, b_scales, *tables)
    expect_groups(out, x, weights.mT)


def blocks():
    """The expert of each of 6 routes, and blocks of 2 that list them. The last is past the used length."""
    listed = ([1, 4, 5, 6, 3, 6, 0, 2, 0, 1, 6], [0, 0, -1, 2, 1, 1], [8])
    return integers([2, 0, 2, -1, 0, 0]), *(integers(each, torch.int32) for each in listed)


def routed_product(a, weights, ids, factors, bias=None):
    rows = torch.einsum("rk,rnk->rn", a.double().repeat_interleave(2, 0), weights[ids])
    return (rows + (0 if bias is None else bias[ids])) * factors.view(-1, 1) * (ids >= 0)[:, None]


@pytest.mark.parametrize(("bits", "with_zeros"), [(4, True), (8, True), (4, False)])
def test_moe_wna16(ops, bits, with_zeros):
    (ids, *lists), a, out = blocks(), activations(torch.half), nans(M, 2, N, dtype=torch.half)
    values, zeros, scales = codes(bits, 3, N, K), codes(bits, 3, N, 2), positive(3, N, 2).half()
    weights = (values - (spread(zeros, K, 2) if with_zeros else 8)) * spread(scales, K, 2).double()
    zeros = packed(zeros.mT, bits, 2).view(torch.uint8).mT.contiguous() if with_zeros else None
    weight = packed(values, bits, 2).view(torch.uint8)
    assert ops.moe_wna16_gemm(a, out, weight, scales, zeros, positive(M, 2), *lists, 2, 2, 64, 64, bits) is out
    expect_close(out.view(-1, N), routed_product(a, weights, ids, positive(M, 2)))


@pytest.mark.parametrize("weighted", [True, False])
def test_marlins_expert_product(ops, weighted):
    (ids, *lists), a, bias = blocks(), activations(torch.bfloat16), normal(3, N).bfloat16()
    values, scales = codes(4, 3, K, N), positive(3, 2, N).bfloat16()
    weight = torch.stack([ops.gptq_marlin_repack(packed(each, 4, 0), K, N, 4) for each in values])
    arrays = (a, None, weight, bias, scales, None, None, integers([0]), *lists, positive(M, 2))
    got = ops.moe_wna16_marlin_gemm(
        *arrays, 2, 2, weighted, TYPE_IDS["uint4b8"], M, N, K, False, True, False, -1, -1, -1
    )
    weights = ((values - 8) * spread(scales, K, 1).double()).mT
    expect_close(got, routed_product(a, weights, ids, positive(M, 2) ** weighted, bias))


def expert_matrix(scheme, outputs, inputs):
    """Two experts' weights, scales and zero points, and the weights' values."""
    weight = normal(2, outputs, inputs)
    if scheme == "bf16":
        return weight.bfloat16() / 8, None, None, weight.bfloat16().double() / 8
    if scheme == "int8":
        weight, scales = (30 * weight).to(torch.int8), positive(2, outputs) / 256
        return weight, scales, None, weight.double() * scales[..., None]
    if scheme == "fp8":
        weight, scales = weight.to(FP8), positive(2, outputs // 32, inputs // 64) / 8
        return weight, scales, None, weight.double() * spread(spread(scales, outputs, 1), inputs, 2)
    values, zeros = codes(4, 2, outputs, inputs), codes(4, 2, outputs, inputs // 64)
    scales = positive(*zeros.shape) / 32
    weight = (values - spread(zeros, inputs, 2)) * spread(scales, inputs, 2).double()
    if scheme == "awq":
        return packed(values.mT, 4, 2, interleaved=True), scales.mT, packed(zeros.mT, 4, 2, interleaved=True), weight
    return packed(values, 4, 2).view(torch.uint8), scales, packed(zeros.mT, 4, 2).view(torch.uint8).mT, weight


def expert_layer(scheme):
    """The first and second matrix's weights, scales and zero points in pairs, and each expert's result."""
    weights, scales, zeros, (up, down) = zip(expert_matrix(scheme, 128, K), expert_matrix(scheme, K, 64), strict=True)
    gate, linear = (activations(torch.bfloat16).double() @ up.mT).chunk(2, -1)
    return weights, scales, zeros, torch.nn.functional.silu(gate) * linear @ down.mT


@pytest.mark.parametrize(("scheme", "method"), [("bf16", 0), ("int8", 1), ("fp8", 2), ("int4", 3), ("awq", 3)])
def test_fused_experts_cpu(ops, scheme, method):
    (weights, scales, zeros, results), x = expert_layer(scheme), activations(torch.bfloat16)
    routes = (positive(M, 2), integers([[0, 1]] * M, torch.int32))
    got = ops.fused_experts_cpu(x, *weights, *routes, False, method, *scales, *zeros, [32, 64], False)
    # Activations in int8 have errors of 1%, twice over.
    expect_close(got, torch.einsum("eth,te->th", results, routes[0].double()), 3e-2 if method % 2 else 1e-2)
    if method < 3:
        flags = (method == 1, method == 2)
        assert ops.fused_experts_cpu(x, *weights, *routes, True, *flags, *scales, [32, 64], None, None, False) is x
        assert torch.equal(x, got)


def test_shared_expert_cpu(ops):
    (weights, scales, _, results), x = expert_layer("fp8"), activations(torch.bfloat16)
    (w1, w2), routed, scheme = (w[0] for w in weights), x.flip(0), (False, True, scales[0][0], scales[1][0], [32, 64])
    expect_close(ops.shared_expert_cpu(x, w1, w2, None, None, False, *scheme, False), results[0], 1e-2)
    assert ops.shared_expert_cpu(x, w1, w2, routed, 2.5, True, *scheme, None, None, False) is x
    expect_close(x, results[0] + 2.5 * routed, 1e-2)
    with pytest.raises(ValueError, match="routed_scaling_factor needs fused_experts_out"):
        ops.shared_expert_cpu(x, w1, w2, None, 2.5, False, *scheme, False)
    with pytest.raises(NotImplementedError, match="is_vnni"):
        ops.shared_expert_cpu(x, w1, w2, None, None, False, *scheme, True)


@pytest.mark.parametrize("query", [name.partition("(")[0] for name in SCHEMAS if "capability" in name])
def test_every_product_runs_from_ampere_on(ops, query):
    assert [getattr(ops, query)(capability) for capability in (75, 80, 90, 100)] == [False, True, True, True]


@pytest.mark.parametrize(
    ("recording", "changes", "message"),
    [
        ("cutlass_scaled_mm.fp8_block", {"bias": torch.zeros(144)}, "bias must be None with scales by block"),
        ("cutlass_scaled_mm.fp8_block", {"a_scales": torch.zeros(8, 3)}, "a_scales must have shape [8, 2]"),
        ("cutlass_scaled_mm.fp8_block", {"b": torch.zeros(256, 144, dtype=torch.int8)}, "b must be float8_e4m3fn"),
        ("cutlass_scaled_mm_azp.per_tensor", {"azp_adj": torch.zeros(3).int()}, "azp_adj must have 32 elements"),
        ("cutlass_moe_mm.swapped", {"per_out_ch": False}, "b_scales must have 3 elements"),
        ("cutlass_moe_mm.swapped", {"expert_offsets": torch.zeros(2).long()}, "expert_offsets must have shape [3]"),
        ("gptq_gemm.narrow", {"bit": 4}, "b_q_weight must have shape [16, outputs]"),
        ("awq_gemm.split_k", {"_zeros": torch.zeros(1, 1).int()}, "_zeros must have shape"),
    ],
)
def test_an_error_names_vllms_argument(ops, recording, changes, message):
    expect_refusal(ops, recording, changes, message)


def test_marlin_refuses_what_does_not_fit_its_type(ops):
    arrays = (activations(torch.half), packed(codes(4, K, N), 4, 0), positive(1, N).half())
    with pytest.raises(ValueError, match="b_zeros_or_none must be given for uint4"):
        marlin(ops, "uint4", *arrays)
    with pytest.raises(ValueError, match="global_scale must be given for NVFP4 weights, and for no others"):
        marlin(ops, "uint4b8", *arrays, global_scale=positive(1))
    with pytest.raises(ValueError, match=r"b_q_weight must end in shape \[8, 192\]"):
        marlin(ops, "uint8b128", *arrays)
    with pytest.raises(ValueError, match="b_type_id must be the id of"):
        marlin(ops, "e5m2", *arrays)


def test_machete_refuses_fp4(ops):
    with pytest.raises(ValueError, match="b_type must not be float4_e2m1f"):
        ops.machete_mm(activations(torch.half), packed(codes(4, K, N), 4, 0), TYPE_IDS["fp4"], *[None] * 7)
