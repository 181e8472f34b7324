"""vLLM's merge of two results of attention."""

import pytest
import torch

from .harness import expect_refusal, normal, recordings

SCHEMAS = [
    "merge_attn_states(Tensor! output, Tensor!? output_lse, Tensor prefix_output, Tensor prefix_lse,"
    " Tensor suffix_output, Tensor suffix_lse, int!? prefill_tokens_with_context, Tensor? output_scale=None) -> ()",
]
RECORDINGS = recordings("attention", "merge_attn_states")


def test_merging_chunks_in_place_gives_attention_over_all_of_them(ops):
    scores, values = 3 * normal(5, 3, 12), normal(12, 40)

    def attend(keys):
        return scores[..., keys].softmax(-1) @ values[keys], scores[..., keys].logsumexp(-1).T

    merged, lse = attend(slice(4))
    for keys in (slice(4, 4), slice(4, 5), slice(5, 12)):
        ops.merge_attn_states(merged, merged_lse := torch.empty_like(lse), merged, lse, *attend(keys), None)
        lse = merged_lse
    torch.testing.assert_close((merged, lse), attend(slice(12)))


def test_padded_heads_and_a_scale_without_axes(ops):
    prefix, suffix, lse = normal(4, 2, 48), normal(4, 2, 64), normal(2, 4)
    output = torch.empty_like(prefix[..., :32], dtype=torch.float8_e4m3fn)
    ops.merge_attn_states(output, None, prefix, lse, suffix, lse, 4, lse.new_tensor(0.25))
    assert torch.equal(output.float(), (2 * (prefix[..., :32] + suffix[..., :32])).to(output.dtype).float())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"prefill_tokens_with_context": 7}, "must be at most the 6 tokens"),
        ({"output_scale": None}, "out must be float16"),
    ],
)
def test_a_refusal_writes_nothing(ops, changes, message):
    expect_refusal(ops, "merge_attn_states.fp8", changes, message)
