"""A Pallas kernel called on torch tensors, beside its Triton twin."""

import torch

from gemel import pallas_kernels, torch_kernels
from gemel.interop import for_torch

with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
    x, residual, weight = torch.randn(8, 512), torch.randn(8, 512), torch.rand(512)

residuals = residual.clone(), residual.clone()
from_pallas, _ = for_torch(pallas_kernels).add_rms_norm(x, residuals[0], weight)
from_triton, _ = torch_kernels.add_rms_norm(x, residuals[1], weight)

torch.testing.assert_close(from_pallas, from_triton)
# Both wrote the sum into the caller's own tensor.
assert all(torch.equal(each, x + residual) for each in residuals)
print("The largest difference is", (from_pallas - from_triton).abs().max().item())
