"""vLLM's views of memory, which need no kernel."""

import torch
from torch import Tensor

from ..pinned_tensors import mapped
from .family import Family


class AliasOps(Family):
    def weak_ref_tensor(self, input: Tensor) -> Tensor:
        """Return an alias of `input` that does not keep its memory alive, as a CUDA graph's outputs need."""
        storage = input.untyped_storage()
        borrowed = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), input.device, storage.nbytes())
        return input.new_empty(0).set_(borrowed, input.storage_offset(), input.shape, input.stride())

    def get_cuda_view_from_cpu_tensor(self, cpu_tensor: Tensor) -> Tensor:
        """Return a CUDA tensor over pinned host memory, which it keeps alive. Other memory is first copied, once."""
        if not cpu_tensor.is_cpu:
            raise ValueError(f"cpu_tensor must be on the CPU, got {cpu_tensor.device}")
        if not torch.cuda.is_available():
            raise RuntimeError("get_cuda_view_from_cpu_tensor needs a GPU, and torch sees none")
        return mapped(cpu_tensor.pin_memory()) if cpu_tensor.numel() else cpu_tensor.cuda()
