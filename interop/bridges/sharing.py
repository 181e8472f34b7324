"""Bare DLPack: one framework's view of the other's memory. Callers see to lifetimes and to who may write."""

from typing import Any

import jax
import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from ..contracts.checks import dtype_name

# XLA copies a CPU buffer that is less aligned than this, and Mosaic GPU refuses such a GPU buffer at run time.
ALIGNMENT = {"cpu": 64, "cuda": 256}

_DLPACK_CPU = 1


def expect_tensor(name: str, tensor: object) -> None:
    """Check that an argument is a tensor whose values JAX can reach."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a strided tensor, not a sparse or nested one")
    if tensor.device.type not in ALIGNMENT:
        raise ValueError(f"{name} must be on a CPU or a CUDA GPU, got {tensor.device}")


def obstacle(tensor: torch.Tensor) -> str | None:
    """Why JAX cannot use this tensor's memory as it is, or None if it can."""
    if tensor.is_neg() or tensor.is_conj():
        return "its negative or conjugate bit is set"
    if not _is_dense(tensor):
        return f"its strides {list(tensor.stride())} skip or repeat elements"
    if tensor.data_ptr() % ALIGNMENT[tensor.device.type]:
        return f"its address is not a multiple of {ALIGNMENT[tensor.device.type]}"
    if tensor.is_cpu and tensor.is_pinned():
        return "it is pinned, so JAX would place it on the GPU"
    return None


def dense_copy(tensor: torch.Tensor) -> torch.Tensor:
    """The same values in new row-major memory, with no `obstacle`. `contiguous()` neither realigns nor clears bits."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def jax_view(tensor: torch.Tensor) -> jax.Array:
    """An array over a tensor that has no `obstacle`. JAX waits for the work queued on torch's current stream."""
    if tensor.numel() == 0:  # its pointer may be null
        device = jax.local_devices(backend=tensor.device.type)[tensor.device.index or 0]
        return jax.device_put(np.empty(tensor.shape, dtype_name(tensor)), device)
    if tensor.is_contiguous():  # JAX would read a layout into the arbitrary stride of an axis of size 1
        tensor = tensor.view(-1).view(tensor.shape)
    with torch.cuda.device_of(tensor):
        return jax.dlpack.from_dlpack(tensor)


def torch_view(buffer: Any) -> torch.Tensor:
    """A tensor over a JAX array or a callback's buffer. Torch's current stream waits until an array is computed."""
    if 0 in buffer.shape:  # its pointer may be null
        return torch.empty(buffer.shape, dtype=getattr(torch, dtype_name(buffer)), device=torch_device(buffer))
    return from_dlpack(buffer)


def torch_device(buffer: Any) -> torch.device:
    """Where a JAX array or a callback's buffer lives."""
    kind, index = buffer.__dlpack_device__()
    return torch.device("cpu") if kind == _DLPACK_CPU else torch.device("cuda", index)


def wait_for_gpu(device: torch.device) -> None:
    """Block until both frameworks have finished what they queued on a GPU."""
    # Waiting is illegal during a capture, and needless: `torch.cuda.graph` has waited before it.
    if not torch.cuda.is_current_stream_capturing():
        torch.cuda.synchronize(device)


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).is_contiguous()
