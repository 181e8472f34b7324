"""vLLM's names for the ops by which sparse attention chooses its keys."""

import pytest
import torch

from .harness import expect_refusal, integers, normal, recordings

SCHEMAS = [
    "top_k_per_row_prefill(Tensor logits, Tensor rowStarts, Tensor rowEnds, Tensor! indices, int numRows,"
    " int stride0, int stride1, int topK) -> ()",
    "top_k_per_row_decode(Tensor logits, int next_n, Tensor seq_lens, Tensor! indices, int numRows, int stride0,"
    " int stride1, int topK) -> ()",
    "persistent_topk(Tensor logits, Tensor lengths, Tensor! output, Tensor workspace, int k, int max_seq_len) -> ()",
    "cooperative_topk(Tensor logits, Tensor lengths, Tensor! output, Tensor workspace, int k, int max_seq_len) -> ()",
    "triton_convert_req_index_to_global_index(Tensor req_id, Tensor block_table, Tensor token_indices,"
    " int BLOCK_SIZE=64, int NUM_TOPK_TOKENS=2048, int BLOCK_N=128, bool HAS_PREFILL_WORKSPACE=False,"
    " Tensor? prefill_workspace_request_ids=None, Tensor? prefill_workspace_starts=None,"
    " bool return_valid_counts=False) -> Tensor[]",
]
RECORDINGS = recordings("mla", "top_k_per_row|persistent_topk|cooperative_topk")


@pytest.mark.parametrize("name", [schema.partition("(")[0] for schema in SCHEMAS[:4]])
def test_top_k_follows_the_row_pitch_and_not_the_workspace_or_an_old_bound(ops, name):
    logits, lengths = normal(2, 2300)[:, 7:2207], integers([2200, 600], torch.int32)
    indices = lengths.new_zeros(2, 512)
    if name == "top_k_per_row_prefill":
        ops.top_k_per_row_prefill(logits, 0 * lengths, lengths, indices, 2, *logits.stride(), 512)
    elif name == "top_k_per_row_decode":
        ops.top_k_per_row_decode(logits, 2, lengths[None], indices, 2, *logits.stride(), 512)
    else:
        getattr(ops, name)(logits, lengths, indices, lengths.new_full((2**20,), 255, dtype=torch.uint8), 512, 600)
    for row, length, chosen in zip(logits, lengths, indices, strict=True):
        assert chosen.tolist() == sorted(row[:length].topk(512).indices.tolist())


def test_top_k_leaves_rows_past_num_rows_alone(ops):
    logits, indices = integers([[5, 7, 5, 5]] * 4).float(), integers([[9, 9]] * 4, torch.int32)
    ops.top_k_per_row_decode(logits, 2, integers([2, 4], torch.int32), indices, 2, 4, 1, 2)
    assert indices.tolist() == [[0, -1], [0, 1], [9, 9], [9, 9]]


def test_positions_become_slots_or_rows_of_the_workspace(ops):
    convert = ops.triton_convert_req_index_to_global_index
    table, positions = integers([[7, 2], [4, 9]], torch.int32), integers([[0, 17, -1, 32]] * 2, torch.int32)
    requests, runs, starts = integers([[1, 0], [-1, 1], [50, 500]], torch.int32)
    assert convert(requests, table, positions, 16, 4).tolist() == [[64, 145, -1, -1], [112, 33, -1, -1]]
    slots, counts = convert(requests, table, positions, 16, 4, 128, True, runs, starts, True)
    assert (slots.tolist(), counts.tolist()) == ([[64, 145, -1, -1], [500, 517, -1, -1]], [2, 2])
    with pytest.raises(ValueError, match="token_indices must have shape"):
        convert(requests, table, positions)
    with pytest.raises(ValueError, match="HAS_PREFILL_WORKSPACE needs"):
        convert(requests, table, positions, 16, 4, HAS_PREFILL_WORKSPACE=True)


@pytest.mark.parametrize(
    ("recording", "changes", "message"),
    [
        ("top_k_per_row_prefill.windows", {"stride0": 336}, "must be those of logits, [368, 1]"),
        ("top_k_per_row_prefill.windows", {"numRows": 5}, "at least numRows"),
        ("top_k_per_row_decode.speculative", {"next_n": 0}, "next_n must be positive"),
        ("persistent_topk.ragged", {"k": 1024}, "out must have shape [3, 1024]"),
    ],
)
def test_a_refusal_writes_nothing(ops, recording, changes, message):
    expect_refusal(ops, recording, changes, message)
