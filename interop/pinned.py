"""Pinned host memory as an array of the GPU, whose kernels then read it across the link. Imports no framework."""

import ctypes
import types
from typing import Any

from .contracts.checks import Array

_DLPACK_CUDA = 2


def device_view(array: Array) -> Array:
    """An array that its framework takes to be on the GPU, over the same pinned host memory. Nothing is copied.

    Args:
        array: a pinned torch tensor, or a JAX array whose memory kind is
            "pinned_host". It stays alive as long as the view. Any other array is returned as it is.
    """
    if hasattr(array, "is_pinned"):
        return _of_tensor(array) if array.is_cpu and array.is_pinned() else array
    pinned = getattr(getattr(array, "sharding", None), "memory_kind", None) == "pinned_host"
    return _of_jax_array(array) if pinned and next(iter(array.devices())).platform == "gpu" else array


def tensor_at(address: int, size: int, device: Any, owner: object = None) -> Array:
    """A uint8 tensor over `size` bytes at an address that a torch `device` can reach. It keeps `owner` alive."""
    import torch

    if torch.device(device).type == "cpu":
        return torch.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype=torch.uint8)
    interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=interface, owner=owner))


def _of_tensor(tensor: Array) -> Array:
    storage = tensor.untyped_storage()
    whole = tensor_at(storage.data_ptr(), storage.nbytes(), "cuda", owner=storage)
    view = whole.new_empty(0, dtype=tensor.dtype)
    return view.set_(whole.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


def _of_jax_array(array: Array) -> Array:
    import jax.dlpack

    _, device = array.__dlpack_device__()
    pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )

    def export(**options: Any) -> Any:
        capsule = array.__dlpack__(**options)
        # A DLPack tensor begins with its address, and then the kind of its device.
        ctypes.c_int32.from_address(
            pointer_in(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)
        ).value = _DLPACK_CUDA
        return capsule

    return jax.dlpack.from_dlpack(
        types.SimpleNamespace(__dlpack__=export, __dlpack_device__=lambda: (_DLPACK_CUDA, device))
    )
