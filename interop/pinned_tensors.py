"""Torch's half of `pinned.device_view`."""

import types

import torch
from torch import Tensor


def mapped(tensor: Tensor) -> Tensor:
    """A CUDA tensor over a pinned one's memory, or else the tensor itself."""
    if not (tensor.is_cpu and tensor.is_pinned()):
        return tensor
    storage = tensor.untyped_storage()
    interface = {"shape": (storage.nbytes(),), "typestr": "|u1", "data": (storage.data_ptr(), False), "version": 2}
    # Torch keeps this object, and so the storage, for as long as it uses the address.
    whole = torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=interface, storage=storage), device="cuda")
    view = whole.new_empty(0, dtype=tensor.dtype)
    return view.set_(whole.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
