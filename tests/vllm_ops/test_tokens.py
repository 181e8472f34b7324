"""vLLM's ops that look at token ids."""

import pytest
import torch

from .harness import expect_refusal, recordings

SCHEMAS = [
    "apply_repetition_penalties_(Tensor! logits, Tensor prompt_mask, Tensor output_mask, Tensor repetition_penalties)"
    " -> ()",
    "ngram_compute_n_gram_ids(int ne_n, int ne_k, Tensor ne_weights, Tensor ne_mods,"
    " Tensor exclusive_ne_embedder_size_sums, Tensor exclusive_req_len_sums, Tensor ne_token_table, Tensor row_indices,"
    " Tensor column_starts, Tensor! n_gram_ids) -> ()",
    "vocab_parallel_embedding(Tensor! out, Tensor input_ids, Tensor weight, int org_vocab_start_index,"
    " int org_vocab_end_index, int num_org_vocab_padding, int added_vocab_start_index, int added_vocab_end_index)"
    " -> ()",
]
RECORDINGS = recordings("elementwise", "apply_repetition|ngram|vocab")


@pytest.mark.parametrize(
    ("recording", "changes", "message"),
    [
        ("ngram_compute_n_gram_ids.ragged", {"ne_n": 3}, "ne_weights must have shape [2, 2, 3]"),
        ("vocab_parallel_embedding.shard", {"num_org_vocab_padding": 6}, "weight must have at least 20 rows"),
        ("apply_repetition_penalties_.float32", {"output_mask": torch.ones(3, 211)}, "output_mask must be bool"),
    ],
)
def test_a_bad_call_is_refused(ops, recording, changes, message):
    expect_refusal(ops, recording, changes, message)
