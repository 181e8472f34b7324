"""What the families of vLLM's names have in common."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..contracts import Ops, expect_torch_backend

# Ampere. Where a card has no unit for a type, the kernels convert it.
LEAST_CAPABILITY = 80


class Family:
    """Some of vLLM's names, as methods that take views of their arguments and call `backend`."""

    def __init__(self, backend: Ops) -> None:
        expect_torch_backend(backend)
        self.backend = backend


def refuse(op: str, asked_for: dict[str, bool]) -> None:
    """Raise if a call asks for any of these options, which Gemel lacks."""
    if missing := [name for name, asked in asked_for.items() if asked]:
        raise NotImplementedError(f"Gemel's {op} does not support {', '.join(missing)}")


def split_heads(name: str, tensor: Tensor, head_size: int) -> Tensor:
    """View `[..., heads * head_size]` as `[..., heads, head_size]`, which any strides allow."""
    if head_size <= 0 or tensor.shape[-1] % head_size:
        raise ValueError(f"{name} must have a width that is a multiple of {head_size}, got {tensor.shape[-1]}")
    return tensor.unflatten(-1, (tensor.shape[-1] // head_size, head_size))


def merge_leading(*tensors: Tensor) -> list[tuple[Tensor, ...]]:
    """Drop the first axis, which the tensors have in common, without copying.

    Gives one group of views, with the first two axes merged, or one group per index where strides forbid merging.
    """
    if all(min(t.shape[:2]) <= 1 or t.stride(0) == t.shape[1] * t.stride(1) for t in tensors):
        return [tuple(t.view(t.shape[0] * t.shape[1], *t.shape[2:]) for t in tensors)]
    return [tuple(t[index] for t in tensors) for index in range(len(tensors[0]))]


def tensor_at(address: int, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, like: Tensor) -> Tensor:
    """A tensor over memory that it does not own, which kernels on the device of `like` can reach."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    storage = torch._C._construct_storage_from_data_pointer(address, like.device, span * dtype.itemsize)
    return like.new_empty(0, dtype=dtype).set_(storage, 0, shape, strides)


def numbers_below(count: int, like: Tensor) -> Tensor:
    """int32 from 0, on the device of `like`."""
    return torch.arange(count, dtype=torch.int32, device=like.device)
