"""vLLM's names for the indexer's cache and logits."""

import pytest
import torch

from .harness import expect_refusal, integers, normal, recordings

SCHEMAS = [
    "indexer_k_quant_and_cache(Tensor k, Tensor! kv_cache, Tensor slot_mapping, int quant_block_size,"
    " str kv_cache_dtype) -> ()",
    "cp_gather_indexer_k_quant_cache(Tensor kv_cache, Tensor! dst_k, Tensor! dst_scale, Tensor block_table,"
    " Tensor cu_seq_lens) -> ()",
    "fp8_mqa_logits(Tensor q, Tensor[] kv, Tensor weights, Tensor cu_seqlen_ks, Tensor cu_seqlen_ke) -> Tensor",
    "fp8_paged_mqa_logits(Tensor q, Tensor kv_cache, Tensor weights, Tensor context_lens, Tensor block_tables,"
    " Tensor? schedule_metadata, int max_model_len) -> Tensor",
]
RECORDINGS = recordings("mla", "indexer_k_quant_and_cache|cp_gather_indexer")


def test_mxfp8_stores_an_exponent_four_times(ops):
    k, cache = integers([[7, -896] + [0] * 126]).bfloat16(), integers([[[9] * 132] * 2], torch.uint8)
    ops.indexer_k_quant_and_cache(k, cache, integers([1, 0]), 128, "mxfp8")
    # The scale is 2, so the codes are those of 3.5 and -448.
    assert cache.flatten().tolist() == [9] * 128 + [0x46, 0xFE] + [0] * 126 + [9] * 4 + [128] * 4


def test_both_forms_of_logits_follow_the_formula_on_written_keys(ops):
    k, q, weights = normal(30, 128).bfloat16(), normal(2, 2, 16, 128).to(torch.float8_e4m3fn), normal(4, 16)
    table, cache = integers([[2, 0], [1, -1]], torch.int32), integers([[[255] * 132] * 16] * 3, torch.uint8)
    ops.indexer_k_quant_and_cache(k, cache, integers([*range(32, 48), *range(4), *range(16, 26)]), 128, "ue8m0")
    codes, scales = cache.new_empty(30, 128), cache.new_empty(30, 4)
    ops.cp_gather_indexer_k_quant_cache(cache, codes, scales, table, integers([0, 20, 30], torch.int32))
    starts, ends = integers([[0, 0, 20, 20], [19, 20, 29, 30]], torch.int32)
    kv = codes.view(torch.float8_e4m3fn), scales.view(torch.float32)
    plain = ops.fp8_mqa_logits(q.flatten(0, 1), kv, weights, starts, ends)
    paged = ops.fp8_paged_mqa_logits(q, cache[:, :, None], weights, integers([20, 10], torch.int32), table, None, 40)
    assert (plain.shape, paged.shape) == ((4, 30), (4, 40))
    unquantized = (weights[:, :, None] * (q.flatten(0, 1).float() @ k.float().T).relu()).sum(1)
    for token, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        want = unquantized[token, start:end]
        for row, first in ((plain[token], start), (paged[token], 0)):
            assert (row[first : first + len(want)] - want).norm() < 0.06 * want.norm()
            assert (row == -torch.inf).sum() == len(row) - len(want)


@pytest.mark.parametrize(
    ("recording", "changes", "message"),
    [
        ("indexer_k_quant_and_cache.fp32", {"quant_block_size": 48}, "quant_block_size must divide"),
        (
            "indexer_k_quant_and_cache.fp32",
            {"quant_block_size": 64},
            "kv_cache must have shape [pages, page_size, 136]",
        ),
        ("cp_gather_indexer_k_quant_cache.ragged", {"dst_k": torch.zeros(26, 128)}, "dst_k must be float8_e4m3fn"),
    ],
)
def test_a_refusal_writes_nothing(ops, recording, changes, message):
    expect_refusal(ops, recording, changes, message)
