"""From the ways in which vLLM passes a quantizer's buffers and options to the arguments of Gemel's."""

import math
from typing import Any

import torch
from torch import Tensor

from ..contracts.checks import dtype_name, expect
from ..formats import FP8


def as_matrix(tensor: Tensor) -> Tensor:
    """An input with its leading axes merged."""
    return tensor.reshape(math.prod(tensor.shape[:-1]), *tensor.shape[-1:])


def output_matrix(name: str, tensor: Tensor) -> Tensor:
    """An output with its leading axes merged, which must not copy it."""
    try:
        return tensor.view(math.prod(tensor.shape[:-1]), *tensor.shape[-1:])
    except RuntimeError:
        raise ValueError(f"{name} must have evenly spaced rows, got strides {list(tensor.stride())}") from None


def first_rows(name: str, tensor: Tensor, x: Tensor) -> Tensor:
    """The rows of an output that belong to `x`. vLLM's wrapper may allocate more."""
    return output_matrix(name, tensor)[: len(x)]


def as_column(name: str, tensor: Tensor, x: Tensor) -> Tensor:
    """An output with an entry for each row of `x`, as `[rows, 1]`."""
    return first_rows(name, tensor[..., None], x)


def one_number(name: str, tensor: Tensor) -> Tensor:
    """A tensor of one element, as `[1, 1]`."""
    if tensor.numel() != 1:
        raise ValueError(f"{name} must have one element, got shape {list(tensor.shape)}")
    return tensor.view(1, 1)


def bytes_of_words(words: Tensor) -> Tensor:
    """int32 of any strides, as uint8 `[..., 4]`."""
    return words.unsqueeze(-1).view(torch.uint8)


def element_of(name: str, codes: Tensor) -> str:
    """The part of a format that a buffer for codes implies."""
    expect(name, codes, None, (FP8, "int8"))
    return "fp8" if dtype_name(codes) == FP8 else "int8"


def upper_bound(scale_ub: Tensor | None, element: str) -> Tensor | None:
    """`scale_ub` as `[1]`."""
    if scale_ub is not None and element != "fp8":
        raise ValueError("scale_ub is only for fp8 codes")
    return None if scale_ub is None else one_number("scale_ub", scale_ub)[0]


def group_of(group_size: int, matrix: Tensor) -> str:
    """The part of a format that says how a row shares its scales."""
    if group_size <= 0 or matrix.shape[-1] % group_size:
        raise ValueError(f"group_size must be positive and divide the width, {matrix.shape[-1]}, got {group_size}")
    return str(group_size)


def by_expert(
    output: Tensor, output_scale: Tensor, offsets: Tensor, scale_offsets: Tensor, global_scale: Tensor | None = None
) -> dict[str, Any]:
    """The options for NVFP4, or without a `global_scale` for MXFP4."""
    return {
        "format": "mxfp4:swizzled" if global_scale is None else "nvfp4:swizzled",
        "global_scale": global_scale,
        "offsets": offsets,
        "scale_offsets": scale_offsets,
        "out": output,
        "out_scales": output_scale.view(torch.uint8 if global_scale is None else torch.float8_e4m3fn),
    }
