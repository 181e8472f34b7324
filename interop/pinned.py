"""Pinned host memory as an array of the GPU, whose kernels then read it across the link. Imports no framework."""

import ctypes
import types
from typing import Any

from .contracts.checks import Array

_DLPACK_CUDA = 2


def device_view(array: Array) -> Array:
    """An array that its framework takes to be on the GPU, over the same pinned host memory. Nothing is copied.

    Args:
        array: a pinned torch tensor, or a JAX array whose memory kind is "pinned_host", of any shape and dtype. It
            stays alive as long as the view. Any other array is returned as it is.
    """
    if hasattr(array, "is_pinned"):
        from .pinned_tensors import mapped

        return mapped(array)
    pinned = getattr(getattr(array, "sharding", None), "memory_kind", None) == "pinned_host"
    return _of_jax_array(array) if pinned and next(iter(array.devices())).platform == "gpu" else array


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
