"""The Hadamard transform of whole hidden states."""

import torch
from torch import Tensor

from gemel.interop.contracts.checks import Array

from ..frameworks import Framework
from ..peer import Call
from ..row import TOKENS, Row, normal

SIDE = 64
WIDTH = SIDE * SIDE


def plain_hadamard_transform(f: Framework, x: Array) -> Array:
    index = f.arange(SIDE, x)
    odd = sum((index[:, None] & index) >> bit for bit in range(6)) & 1
    matrix, square = f.cast(1 - 2 * odd, x.dtype) / 8, x.reshape(-1, SIDE, SIDE)
    return (matrix @ square @ matrix).reshape(x.shape)


def vllm_hadamard_transform(x: Tensor) -> Call:
    return lambda: torch.ops._C.hadacore_transform(x, True)


def rotated(tokens: int) -> Row:
    return Row(
        "hadamard",
        "hadamard_transform",
        f"Llama-3-8B, {tokens} x {WIDTH}",
        lambda: {"x": normal(tokens, WIDTH)},
        4 * tokens * WIDTH,
        plain_hadamard_transform,
        vllm_hadamard_transform,
    )


ROWS = [rotated(tokens) for tokens in TOKENS]
