"""vLLM's name for attention over residuals. Its kernel needs Blackwell, so nothing was recorded."""

import math

import pytest
import torch

from .harness import integers

SCHEMAS = [
    "kimi_k3_attn_res(Tensor! prefix, Tensor? delta, Tensor! blocks, Tensor norm_weight, Tensor qk_weight,"
    " Tensor? output_norm_weight, Tensor! output, int num_blocks, int block_write_idx, float eps,"
    " float output_norm_eps) -> ()"
]
RECORDINGS = []


def test_residuals_are_mixed_on_paper(ops):
    prefix, delta, output = integers([[[3, 1]], [[1, 3]], [[0, 0]]]).float()
    blocks, weight = integers([[[-8, 8], [9, 9]]]).float(), integers([1, 0]).float()
    # The normed sources start with -1 and 1, so their scores differ by log 3 and their weights are 1/4 and 3/4.
    ops.kimi_k3_attn_res(prefix, delta, blocks, weight / 2, weight * math.log(3), None, output, 1, 1, 0.0, 0.0)
    assert (prefix.tolist(), blocks.tolist()) == ([[4, 4]], [[[-8, 8], [4, 4]]])
    torch.testing.assert_close(output, integers([[1, 5]]).float())
    ops.kimi_k3_attn_res(prefix, None, blocks, weight, weight, 3 * weight, output, 0, -1, 0.0, 48.0)
    assert blocks.tolist() == [[[-8, 8], [4, 4]]]
    torch.testing.assert_close(output, 1.5 * weight[None])
    with pytest.raises(ValueError, match="save_at must not be negative"):
        ops.kimi_k3_attn_res(prefix, delta, blocks, weight, weight, None, output, 1, -2, 0.0, 0.0)
