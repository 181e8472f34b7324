"""vLLM's Hadamard transform."""

import pytest
import torch

from .harness import normal, recordings

SCHEMAS = [
    "hadacore_transform(Tensor! x, bool inplace) -> Tensor",
]
RECORDINGS = recordings("quantization", "hadacore")


@pytest.mark.parametrize("width", [1, 4, 64, 512])
def test_the_identity_gives_sylvesters_matrix_and_comes_back(ops, width):
    matrix = torch.ones(1, 1)
    while len(matrix) < width:
        matrix = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), matrix)
    rows = slice(None, None, width // 8 + 1)
    identity = torch.eye(width).to(normal(1).bfloat16())[rows]
    rotated = ops.hadacore_transform(identity, False)
    assert torch.equal(rotated.cpu(), (matrix[rows] / width**0.5).bfloat16())
    assert torch.equal(ops.hadacore_transform(rotated, True), identity)


@pytest.mark.parametrize("shape", [(3, 48), (2, 1, 3, 1, 48)], ids=str)
def test_a_strided_view_is_overwritten_and_its_surroundings_are_not(ops, shape):
    whole = normal(*shape).half()
    want = torch.cat([ops.hadacore_transform(whole[..., :32], False), whole[..., 32:]], -1)
    ops.hadacore_transform(whole[..., :32], True)
    assert torch.equal(whole, want)
