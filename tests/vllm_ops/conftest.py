import pytest

from gemel import pallas_kernels, torch_kernels
from gemel.interop import for_torch
from gemel.interop.vllm import VllmOps


@pytest.fixture(params=["triton", "pallas"])
def ops(request):
    return VllmOps(torch_kernels if request.param == "triton" else for_torch(pallas_kernels))
