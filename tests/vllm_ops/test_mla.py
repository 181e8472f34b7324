"""vLLM's names for latent attention."""

import pytest
import torch

from .harness import expect_refusal, expected, integers, normal, recordings

SCHEMAS = [
    "get_mla_metadata() -> (Any, Any)",
    "flash_mla_with_kvcache(Tensor q, Tensor k_cache, Tensor? block_table, Tensor? cache_seqlens, int head_dim_v,"
    " Any tile_scheduler_metadata, Tensor? num_splits=None, float? softmax_scale=None, bool causal=False,"
    " bool is_fp8_kvcache=False, Tensor? indices=None, Tensor? attn_sink=None, Tensor? extra_k_cache=None,"
    " Tensor? extra_indices_in_kvcache=None, Tensor? topk_length=None, Tensor? extra_topk_length=None,"
    " Tensor? out=None, bool enable_batch_invariant=False) -> (Tensor, Tensor)",
    "flash_mla_sparse_fwd(Tensor q, Tensor kv, Tensor indices, float sm_scale, int d_v=512, Tensor? attn_sink=None,"
    " Tensor? topk_length=None, Tensor? out=None) -> (Tensor, Tensor, Tensor)",
    "sm100_cutlass_mla_decode(Tensor! out, Tensor! lse, Tensor q_nope, Tensor q_pe, Tensor kv_c_and_k_pe_cache,"
    " Tensor seq_lens, Tensor page_table, Tensor workspace, float scale, int num_kv_splits) -> ()",
    "sm100_cutlass_mla_get_workspace_size(int max_seq_len, int num_batches, int sm_count, int num_kv_splits) -> int",
]
RECORDINGS = recordings("mla", "flash_mla")
CLOSE = {"atol": 2e-5, "rtol": 1e-5}


def int32(values):
    return integers(values, torch.int32)


@pytest.mark.parametrize("wants_lse", [False, True])
def test_the_blackwell_decode_fills_the_first_heads_of_padded_buffers(ops, wants_lse):
    q, cache, table, lengths = normal(2, 3, 48), normal(4, 16, 48), int32([[2, 0], [3, 1]]), int32([20, 5])
    out, lse = q.new_full((2, 8, 32), 7), q.new_full((2, 8), 7) if wants_lse else torch.Tensor()
    workspace = q.new_empty(ops.sm100_cutlass_mla_get_workspace_size(32, 2, 132, -1), dtype=torch.uint8)
    ops.sm100_cutlass_mla_decode(out, lse, q[..., :32], q[..., 32:], cache, lengths, table, workspace, 0.2, -1)
    batch = (table, int32([0, 1, 2]), lengths)
    want, want_lse = expected("latent_attention", q, cache, *batch, scale=0.2, value_size=32, return_lse=True)
    torch.testing.assert_close(out, torch.cat([want, q.new_full((2, 5, 32), 7)], 1), **CLOSE)
    if wants_lse:
        torch.testing.assert_close(lse, torch.cat([want_lse.T, q.new_full((2, 5), 7)], 1), **CLOSE)


def test_a_requests_top_k_length_holds_for_each_of_its_queries(ops):
    q, cache, out = normal(2, 2, 3, 48), normal(2, 16, 1, 48), normal(2, 2, 3, 32)
    indices = int32([[[4, 9, 30], [7, 1, 2]], [[5, 6, 8], [3, 3, 3]]])
    arguments = (q, cache, None, None, 32, *ops.get_mla_metadata(), 0.2)
    got, lse = ops.flash_mla_with_kvcache(*arguments, indices=indices, topk_length=int32([2, 0]), out=out)
    lists = (q[0], cache[:, :, 0], indices[0, :, :2])
    want, want_lse = expected("sparse_latent_attention", *lists, scale=0.2, value_size=32, return_lse=True)
    assert got is out
    torch.testing.assert_close(out, torch.stack([want, torch.zeros_like(want)]), **CLOSE)
    torch.testing.assert_close(lse, torch.stack([want_lse, torch.full_like(want_lse, torch.inf)]), **CLOSE)


@pytest.mark.parametrize(
    ("recording", "changes", "message"),
    [
        ("with_kvcache.dense", {"attn_sink": torch.zeros(8)}, "need indices"),
        ("with_kvcache.dense", {"k_cache": torch.zeros(4, 64, 2, 576)}, "k_cache must have shape [pages, page_size, 1"),
        ("with_kvcache.dense", {"out": torch.zeros(2, 8, 512)}, "out must be contiguous with shape [2, 1, 8, 512]"),
        ("with_kvcache.dense", {"is_fp8_kvcache": True}, "k_cache must have records of 656 or 352 bytes"),
        ("with_kvcache.sparse_r656", {"causal": True}, "causal must be False beside indices"),
        ("sparse_fwd.invalid_entries", {"kv": torch.zeros(29, 2, 576)}, "kv must have three axes"),
    ],
)
def test_a_bad_call_is_refused(ops, recording, changes, message):
    expect_refusal(ops, f"flash_mla_{recording}", changes, message)
