"""Hand one array to the other framework: the same values, in the same memory wherever that is possible."""

import weakref

import jax
import torch

from ..contracts.checks import dtype_name
from .borrowed import borrow
from .sharing import dense_copy, expect_tensor, jax_view, obstacle, torch_view, wait_for_gpu

DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
)


def to_jax(tensor: torch.Tensor, *, copy: bool | None = None) -> jax.Array:
    """Turn a tensor into a JAX array of the same shape, dtype and values, on the same device.

    The array shares the memory of a dense, aligned tensor, so leave that tensor alone while the array, or JAX work on
    it, is alive: a write would change the array. Work queued on torch's current stream is waited for.

    Args:
        tensor: on a CPU or a CUDA GPU, with any strides. It is detached. While JAX's 64-bit mode is off, 64-bit
            integers become 32-bit if they all fit, and anything else of 64 bits is refused.
        copy: True always copies, which frees the tensor for any use. False raises where a copy is needed.
    """
    expect_tensor("tensor", tensor)
    _expect_dtype("tensor", dtype_name(tensor))
    tensor = tensor.detach()
    dtype = jax.dtypes.canonicalize_dtype(dtype_name(tensor)).name
    must_narrow = dtype != dtype_name(tensor)
    reason = f"JAX's 64-bit mode is off, so it becomes {dtype}" if must_narrow else obstacle(tensor)
    if reason and copy is False:
        raise ValueError(f"tensor cannot be shared with copy=False: {reason}")
    if must_narrow:
        tensor = _narrow(tensor, getattr(torch, dtype))
    elif reason or copy:
        tensor = dense_copy(tensor)
    elif tensor.is_cpu:
        _forbid_resizing(tensor)
    array = jax_view(tensor)
    _keep_until_idle(tensor, borrower=array, device=tensor.device)
    return array


def to_torch(array: jax.Array, *, copy: bool | None = None) -> torch.Tensor:
    """Turn a JAX array into a tensor of the same shape, dtype and values, on the same device.

    The tensor shares the array's memory until a torch op writes to it or to one of its views. It then moves to a copy,
    so the array never changes. Torch's current stream waits until the array is computed.

    Args:
        array: concrete, on one CPU or CUDA GPU.
        copy: True copies now and returns a plain tensor, as code that writes through raw pointers needs.
    """
    if isinstance(array, jax.core.Tracer):
        raise TypeError("array must be concrete, got a tracer: to run torch ops inside jax.jit, use for_jax")
    if not isinstance(array, jax.Array):
        raise TypeError(f"array must be a jax.Array, got {type(array).__name__}")
    _expect_dtype("array", dtype_name(array))
    if array.is_deleted():
        raise ValueError("array has been deleted or donated")
    device, *others = array.devices()
    if others or device.platform not in ("cpu", "gpu"):
        raise ValueError(f"array must be on one CPU or GPU, got {1 + len(others)} {device.platform} device(s)")
    tensor = torch_view(array)
    _keep_until_idle(array, borrower=tensor.untyped_storage(), device=tensor.device)
    return tensor.clone() if copy else borrow(tensor)


def _expect_dtype(name: str, dtype: str) -> None:
    if dtype not in DTYPES:
        raise TypeError(f"{name} has dtype {dtype}, which DLPack cannot carry between the two: pass its bytes as uint8")


def _narrow(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Do what JAX does silently, but only where no value changes."""
    remedy = "while JAX's 64-bit mode is off: cast it yourself, or turn on jax_enable_x64"
    if tensor.is_floating_point() or tensor.is_complex():
        raise TypeError(f"tensor is {dtype_name(tensor)}, which would be rounded {remedy}")
    narrow = tensor.to(dtype, memory_format=torch.contiguous_format)
    if not torch.equal(narrow.to(tensor.dtype), tensor):
        raise ValueError(f"tensor holds {dtype_name(tensor)} values that would wrap in {dtype_name(narrow)} {remedy}")
    return narrow


def _forbid_resizing(tensor: torch.Tensor) -> None:
    """`resize_` would free the memory under the array. Exporting to NumPy is torch's one way to make it raise."""
    tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()


def _keep_until_idle(owner: object, borrower: object, device: torch.device) -> None:
    """A GPU allocator reuses memory in the order of its own stream, blind to the other framework's queued reads."""
    if device.type == "cuda":
        weakref.finalize(borrower, lambda _: wait_for_gpu(device), owner).atexit = False
