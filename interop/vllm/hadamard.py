"""vLLM's Hadamard transform."""

from torch import Tensor

from .family import Family

REPLACES = {"hadamard_transform": ("hadacore_transform",)}


class HadamardOps(Family):
    def hadacore_transform(self, x: Tensor, inplace: bool) -> Tensor:
        """Return `x` rotated along its last axis. With `inplace`, that is `x` itself, whatever its strides."""
        if x.ndim <= 4:
            return self.backend.hadamard_transform(x, out=x if inplace else None)
        rotated = self.backend.hadamard_transform(x.flatten(0, -2)).view(x.shape)
        return x.copy_(rotated) if inplace else rotated
