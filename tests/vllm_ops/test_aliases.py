"""vLLM's views of memory."""

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from gemel import torch_kernels
from gemel.interop.vllm import VllmOps

from .harness import normal

SCHEMAS = ["weak_ref_tensor(Tensor input) -> Tensor", "get_cuda_view_from_cpu_tensor(Tensor cpu_tensor) -> Tensor"]
RECORDINGS = []
vllm = VllmOps(torch_kernels)


def test_a_weak_reference_is_the_same_view_and_owns_nothing():
    view = normal(4, 6).half()[1:, ::2]
    alias, storage = vllm.weak_ref_tensor(view), StorageWeakRef(view.untyped_storage())
    assert (alias.data_ptr(), alias.stride(), alias.dtype) == (view.data_ptr(), view.stride(), view.dtype)
    view.fill_(3)
    assert alias.tolist() == [[3] * 3] * 3
    del view
    assert storage.expired()


@pytest.mark.gpu
@pytest.mark.parametrize("pinned", [True, False])
def test_a_cuda_view_sees_later_writes_only_to_pinned_memory(pinned):
    host = torch.ones(4, 6, pin_memory=pinned)[1:, ::2]
    view = vllm.get_cuda_view_from_cpu_tensor(host)
    host += 1
    del host
    assert view.is_cuda and (view + 1).tolist() == [[3 if pinned else 2] * 3] * 3
    assert vllm.get_cuda_view_from_cpu_tensor(torch.empty(0, 2)).is_cuda
    with pytest.raises(ValueError, match="cpu_tensor must be on the CPU"):
        vllm.get_cuda_view_from_cpu_tensor(view)


@pytest.mark.no_gpu
def test_a_cuda_view_needs_a_gpu():
    with pytest.raises(RuntimeError, match="needs a GPU"):
        vllm.get_cuda_view_from_cpu_tensor(torch.ones(2))
