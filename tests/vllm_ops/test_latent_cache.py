"""vLLM's names for the latent cache's writes and gathers, the fused inserts, and the dual norm."""

import numpy as np
import pytest
import torch
from ops.harness import TORCH_DEVICE, numpy_array, torch_tensor

from cases import indexed_rope, latent_cache, latent_gather
from cases.compare import same_bits
from cases.data import BF16, F16
from gemel.interop import reference

from .harness import backend_calls, expect_refusal, integers, normal, recorded_call, recordings

SCHEMAS = [
    "concat_and_cache_mla(Tensor kv_c, Tensor k_pe, Tensor! kv_cache, Tensor slot_mapping, str kv_cache_dtype, Tensor"
    " scale, bool skip_scale=False) -> ()",
    "concat_and_cache_mla_grouped(Tensor kv_c, Tensor k_pe, Tensor kv_cache_ptrs, Tensor slot_mapping, int "
    "block_size, int block_stride, int entry_stride, Tensor? kv_scales=None, str kv_cache_dtype='auto') -> ()",
    "concat_and_cache_mla_rope_fused(Tensor positions, Tensor! q_pe, Tensor! k_pe, Tensor kv_c, Tensor cos_sin_cache,"
    " bool is_neox, Tensor slot_mapping, Tensor! kv_cache, str kv_cache_dtype, Tensor kv_cache_scale) -> ()",
    "concat_mla_q(Tensor ql_nope, Tensor q_pe, Tensor! q_out) -> ()",
    "cp_gather_and_upconvert_fp8_kv_cache(Tensor src_cache, Tensor! dst, Tensor block_table, Tensor workspace_starts,"
    " int batch_size, Tensor? seq_starts, Tensor? host_cache=None, Tensor? host_row_ids=None, Tensor? "
    "device_row_ids=None) -> ()",
    "cp_gather_and_upconvert_nvfp4_kv_cache(Tensor src_cache, Tensor! dst, Tensor block_table, Tensor "
    "workspace_starts, int batch_size, Tensor? seq_starts=None) -> ()",
    "cp_gather_cache(Tensor src_cache, Tensor! dst, Tensor block_table, Tensor cu_seq_lens, int batch_size, Tensor? "
    "seq_starts) -> ()",
    "fused_deepseek_v4_kv_rope_insert(Tensor kv, Tensor! k_cache, Tensor slot_mapping, Tensor position_ids, Tensor "
    "cos_sin_cache, int cache_block_size, Tensor? fp8_scale=None, bool kv_mxfp8=False) -> ()",
    "fused_deepseek_v4_qnorm_rope_kv_rope_full_cache_bf16_insert(Tensor! q, Tensor kv, Tensor! k_cache, Tensor "
    "slot_mapping, Tensor position_ids, Tensor cos_sin_cache, float eps, int cache_block_size, bool "
    "apply_q_norm=True) -> ()",
    "fused_deepseek_v4_qnorm_rope_kv_rope_full_cache_fp8_insert(Tensor q, Tensor kv, Tensor! q_fp8, Tensor! k_cache, "
    "Tensor slot_mapping, Tensor position_ids, Tensor cos_sin_cache, Tensor fp8_scale, Tensor q_fp8_scale_inv, float "
    "eps, int cache_block_size, bool apply_q_norm=True) -> ()",
    "fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert(Tensor q_in, Tensor kv, Tensor! k_cache, Tensor slot_mapping, "
    "Tensor position_ids, Tensor cos_sin_cache, int q_head_padded, float eps, int cache_block_size, bool "
    "apply_q_norm=True, bool kv_mxfp8=False, bool apply_q_rope=True, bool is_q_interleaved=False) -> Tensor",
    "fused_kimi_k3_mla_decode_q_concat_ds_mla_insert(Tensor ql_nope, Tensor q_pe, Tensor kv_c_normed, Tensor k_pe, "
    "Tensor! mqa_q, Tensor! k_cache, Tensor slot_mapping, int cache_block_size, Tensor? position_ids=None, Tensor? "
    "cos_sin_cache=None) -> ()",
    "fused_kimi_k3_mla_decode_q_concat_kv_cache_fp8_insert(Tensor ql_nope, Tensor q_pe, Tensor kv_c_normed, Tensor "
    "k_pe, Tensor! mqa_q, Tensor! k_cache, Tensor slot_mapping, Tensor q_scale_inv, Tensor cache_scale_inv, int "
    "cache_block_size, Tensor? position_ids=None, Tensor? cos_sin_cache=None) -> ()",
    "fused_kimi_k3_mla_decode_q_concat_kv_cache_insert(Tensor ql_nope, Tensor q_pe, Tensor kv_c_normed, Tensor k_pe, "
    "Tensor! mqa_q, Tensor! k_cache, Tensor slot_mapping, int cache_block_size, Tensor? position_ids=None, Tensor? "
    "cos_sin_cache=None) -> ()",
    "fused_kimi_k3_mla_key_concat_ds_mla_insert(Tensor! q, Tensor k_nope, Tensor k_pe, Tensor kv_c_normed, Tensor! "
    "k_out, Tensor! k_cache, Tensor slot_mapping, int cache_block_size, Tensor? position_ids=None, Tensor? "
    "cos_sin_cache=None) -> ()",
    "fused_kimi_k3_mla_key_concat_kv_cache_insert(Tensor! q, Tensor k_nope, Tensor k_pe, Tensor kv_c_normed, Tensor! "
    "k_out, Tensor! k_cache, Tensor slot_mapping, int cache_block_size, Tensor? position_ids=None, Tensor? "
    "cos_sin_cache=None) -> ()",
    "fused_kimi_k3_mla_kv_concat(Tensor k_nope, Tensor k_pe, Tensor! k_out) -> ()",
    "fused_kimi_k3_mla_kv_concat_quant_fp8(Tensor k_nope, Tensor k_pe, Tensor v, Tensor! k_fp8, Tensor! v_fp8) -> ()",
    "fused_kimi_k3_mla_qkv_quant_kv_cache_fp8_insert(Tensor q, Tensor k_nope, Tensor k_pe, Tensor kv_c_normed, Tensor"
    " v, Tensor! q_fp8, Tensor! k_fp8, Tensor! v_fp8, Tensor! k_cache, Tensor slot_mapping, Tensor q_scale_inv, "
    "Tensor k_scale_inv, Tensor v_scale_inv, Tensor cache_scale_inv, int cache_block_size, Tensor? position_ids=None,"
    " Tensor? cos_sin_cache=None) -> ()",
    "fused_minimax_m3_qknorm_rope_kv_insert(Tensor! qkv, Tensor q_norm_weight, Tensor k_norm_weight, Tensor "
    "cos_sin_cache, Tensor positions, int num_heads, int num_kv_heads, int rotary_dim, float eps, Tensor? "
    "index_q_norm_weight, Tensor? index_k_norm_weight, int num_index_heads, Tensor? slot_mapping, Tensor? "
    "index_slot_mapping, Tensor!? kv_cache, Tensor!? index_cache, int block_size, Tensor!? q_out, Tensor!? "
    "index_q_out, str kv_cache_dtype, bool skip_index_branch=False, Tensor!? q_fp8_out=None, float q_fp8_scale=1.0, "
    "Tensor? kv_k_scale=None, Tensor? kv_v_scale=None, bool write_qkv=True) -> ()",
    "gather_and_maybe_dequant_cache(Tensor src_cache, Tensor! dst, Tensor block_table, Tensor cu_seq_lens, Tensor "
    "token_to_seq, int num_tokens, str kv_cache_dtype, Tensor scale, Tensor? seq_starts) -> ()",
    "fused_mla_dual_rms_norm(Tensor x1, Tensor x1_weight, Tensor x2, Tensor x2_weight, float x1_epsilon, float "
    "x2_epsilon) -> Tensor[]",
    "fused_mla_dual_rms_norm_per_token_quant(Tensor x1, Tensor x1_weight, Tensor x2, Tensor x2_weight, float "
    "x1_epsilon, float x2_epsilon) -> Tensor[]",
    "fused_mla_dual_rms_norm_group_quant(Tensor x1, Tensor x1_weight, Tensor x2, Tensor x2_weight, float x1_epsilon, "
    "float x2_epsilon) -> Tensor[]",
]
RECORDINGS = recordings("mla", "concat_|cp_gather_(cache|and)|gather_and|fused_(deepseek_v4|kimi_k3_mla|minimax_m3)")
V4 = "fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert"
M3 = "fused_minimax_m3_qknorm_rope_kv_insert"


def tensors(arguments):
    return {name: torch_tensor(each) if isinstance(each, np.ndarray) else each for name, each in arguments.items()}


def on_device(recording):
    return {n: a.to(TORCH_DEVICE) if torch.is_tensor(a) else a for n, a in recorded_call(recording)[1].items()}


@pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: path.stem)
def test_a_name_is_one_call(path):
    assert len(backend_calls(*recorded_call(path.stem))) == 1


@pytest.mark.parametrize(
    ("kv_cache_dtype", "record", "rope_size", "dtype"),
    [
        ("nvfp4_ds_mla", "fp4_g16", 64, BF16),
        ("fp8_ds_mla", "fp8_g128_float16", 64, F16),
        ("fp8_ds_mla", "fp8_g128_no_rope", 0, BF16),
        ("fp8_ds_mla", "fp8_g128", 0, BF16),
    ],
)
def test_the_record_follows_from_the_name_the_width_and_the_dtype(ops, kv_cache_dtype, record, rope_size, dtype):
    arguments = latent_cache.write(2, (512, rope_size), dtype, record).build(0)
    a = tensors(arguments)
    k_pe = a["k_rope"] if rope_size else a["latent"][:, :0]
    ops.concat_and_cache_mla(a["latent"], k_pe, a["cache"], a["slots"].long(), kv_cache_dtype, normal(1))
    same_bits(numpy_array(a["cache"]), reference.write_latent_cache(**arguments))


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)], ids=["stacked", "scattered"])
@pytest.mark.parametrize("form", [None, latent_cache.E5M2])
def test_the_grouped_write_finds_each_cache_by_its_address(ops, order, form):
    arguments = latent_cache.write(3, (32, 16), BF16, form, layers=(3,)).build(0)
    a = tensors(arguments)
    pointers = integers([a["cache"][place].data_ptr() for place in order])
    strides = a["cache"].stride()[1:3]
    ops.concat_and_cache_mla_grouped(
        a["latent"],
        a["k_rope"],
        pointers,
        a["slots"].long(),
        4,
        *strides,
        a.get("scale"),
        "fp8_e5m2" if form else "auto",
    )
    same_bits(numpy_array(a["cache"])[[*order]], reference.write_latent_cache(**arguments))


def test_rows_are_gathered_from_pinned_memory(ops):
    arguments = latent_gather.gather((5, 2), "fp8_g128", offsets=True, spare=None, host=True).build(0)
    a = tensors(arguments)
    host = a["host_cache"].cpu().pin_memory() if a["cache"].is_cuda else a["host_cache"]
    dst = normal(7, 576).bfloat16()
    want = reference.gather_latent_cache(**arguments, out=numpy_array(dst))
    ops.cp_gather_and_upconvert_fp8_kv_cache(
        a["cache"],
        dst,
        a["block_table"],
        a["starts"],
        2,
        a["first_positions"],
        host,
        a["host_rows"],
        a["resident_slots"],
    )
    same_bits(numpy_array(dst), want)


def test_fp4_records_are_gathered(ops):
    arguments = latent_gather.gather((3, 2), "fp4_g16", spare=None).build(0)
    a, dst = tensors(arguments), normal(5, 576).bfloat16()
    ops.cp_gather_and_upconvert_nvfp4_kv_cache(a["cache"], dst, a["block_table"], a["starts"], 2)
    same_bits(numpy_array(dst), reference.gather_latent_cache(**arguments))


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32])
def test_the_raw_gather_keeps_the_bits_of_any_entry(ops, dtype):
    """As floats, the negative ones are NaN."""
    cache = (torch.arange(48, device=TORCH_DEVICE) - 40).to(dtype).view(2, 4, 2, 3)
    dst = torch.zeros_like(cache[0, :3])
    ops.cp_gather_cache(cache, dst, integers([[1, 0]], torch.int32), integers([0, 3], torch.int32), 1, integers([3]))
    assert torch.equal(dst, cache.flatten(0, 1)[[7, 0, 1]])


def test_interleaved_queries_are_padded_chunk_by_chunk(ops):
    a = on_device(f"{V4}.r584") | {"apply_q_norm": False, "apply_q_rope": False, "is_q_interleaved": True}
    chunks = getattr(ops, V4)(**a).view(4, 32, 8, 16)
    assert torch.equal(chunks[:, :, :2], a["q_in"].view(4, 32, 2, 16)) and not chunks[:, :, 2:].any()
    with pytest.raises(NotImplementedError, match="is_q_interleaved with apply_q_norm"):
        getattr(ops, V4)(**a | {"apply_q_norm": True})


def test_no_padded_heads_leave_only_the_cache_write(ops):
    full, bare = on_device(f"{V4}.r584"), on_device(f"{V4}.r584") | {"q_head_padded": 0}
    getattr(ops, V4)(**full)
    assert getattr(ops, V4)(**bare).shape == (4, 0, 512)
    assert torch.equal(bare["k_cache"], full["k_cache"])


def test_minimax_writes_nvfp4_and_fp8_queries_and_may_skip_its_indexer(ops):
    buffers = {"out_q_fp8": latent_cache.FP8, "kv_cache": "uint8"}
    options = {"rotary_size": 64, "skipped": True, "zero_centered": True, "q_scale": 0.5}
    case = indexed_rope.indexed(2, (2, 1, 1), 128, BF16, buffers=buffers, **options)
    a = tensors(case.build(0))
    getattr(ops, M3)(
        a["qkv"].flatten(1), a["q_weight"], a["k_weight"], a["table"], a["positions"], 2, 1, 64, 1e-6, None, None, 1,
        a["slots"], None, a["kv_cache"], None, 4, None, None, "nvfp4", True, a["out_q_fp8"].flatten(1), 0.5,
        a["k_scale"], a["v_scale"],
    )  # fmt: skip
    wanted = reference.indexed_rope_and_cache(**case.build(0))
    for compare, name, want in zip(case.compare, ("qkv", *buffers), wanted, strict=True):
        compare(numpy_array(a[name]), want)


@pytest.mark.parametrize(("suffix", "group"), [("", None), ("_per_token_quant", 256), ("_group_quant", 128)])
def test_the_dual_norm_takes_column_slices(ops, suffix, group):
    (x1, x2, _), weights = normal(3, 336).split([256, 64, 16], 1), (normal(256), normal(64))
    *first, second = getattr(ops, f"fused_mla_dual_rms_norm{suffix}")(x1, weights[0], x2, weights[1], 0.5, 1e-6)
    torch.testing.assert_close(second, torch.rms_norm(x2, [64], weights[1], 1e-6))
    values = first[0].float() * first[1].repeat_interleave(group, 1) if group else first[0]
    tolerance = {"rtol": 2**-4, "atol": 1e-4} if group else {}
    torch.testing.assert_close(values, torch.rms_norm(x1, [256], weights[0], 0.5), **tolerance)


WIDE = torch.zeros(3, 96, dtype=torch.bfloat16)
REFUSALS = [
    ("concat_and_cache_mla.auto", {"kv_cache_dtype": "nvfp4"}, "kv_cache_dtype must be one of"),
    ("concat_and_cache_mla.auto", {"k_pe": WIDE}, "slot_mapping must have at most the 3 tokens of k_pe"),
    ("concat_and_cache_mla.r656", {"kv_cache_dtype": "auto"}, "kv_cache must be float32 or"),
    ("cp_gather_cache.seq_starts", {"batch_size": 7}, "cu_seq_lens must have shape [8]"),
    ("gather_and_maybe_dequant_cache.auto", {"num_tokens": 12}, "num_tokens must be at most the 11 rows"),
    (f"{V4}.r584", {"q_head_padded": 1}, "q_head_padded must be 0 or at least the 2 heads"),
    (f"{V4}.r584", {"cache_block_size": 32}, "k_cache must have pages of 32 x 584 bytes"),
    ("fused_deepseek_v4_kv_rope_insert.fp8", {"fp8_scale": None}, "fp8_scale must be an array"),
    ("fused_kimi_k3_mla_decode_q_concat_ds_mla_insert.rope", {"position_ids": None}, "positions must be an array"),
    ("fused_kimi_k3_mla_key_concat_ds_mla_insert.plain", {"k_pe": WIDE}, "k_pe must have shape [3, 64]"),
    (f"{M3}.in_place", {"num_heads": 1}, "qkv must have shape [tokens, 384]"),
    (f"{M3}.in_place", {"skip_index_branch": True}, "skip_index_branch needs num_index_heads"),
    (f"{M3}.in_place", {"kv_cache_dtype": "nvfp4"}, "needs a kv_cache"),
    (f"{M3}.insert_auto", {"skip_index_branch": True}, "index_q_out must be None"),
    (f"{M3}.insert_auto", {"index_cache": None}, "index_cache must be an array"),
]


@pytest.mark.parametrize(("recording", "changes", "message"), REFUSALS)
def test_a_bad_call_writes_nothing(ops, recording, changes, message):
    expect_refusal(ops, recording, changes, message)
