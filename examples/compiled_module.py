"""A torch module in which `torch.compile` turns a sum and four of Gemel's ops into two launches."""

import torch

from gemel import torch_kernels as ops
from gemel.torch_kernels.fusion import enable_fusions


class Layer(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.mix, self.up = torch.nn.Linear(width, width, bias=False), torch.nn.Linear(width, 2 * width, bias=False)
        self.gain = torch.nn.Parameter(torch.ones(width))

    def forward(self, x):
        """The fp8 codes and scales that two quantized products would read."""
        residual = x + self.mix(x)
        normed = ops.quantize(ops.rms_norm(residual, self.gain), format="fp8:row")
        activated = ops.quantize(ops.gated_activation(self.up(residual)), format="fp8:128")
        return *normed[:2], *activated[:2]


with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
    layer, x = Layer(256).bfloat16(), torch.randn(4, 256, dtype=torch.bfloat16)

with torch.inference_mode(), enable_fusions() as fusions:
    for got, want in zip(torch.compile(layer, fullgraph=True)(x), layer(x), strict=True):
        torch.testing.assert_close(got.float(), want.float(), atol=0, rtol=0)

assert sum(fusions.matches.values()) == 3
print(fusions.matches)
