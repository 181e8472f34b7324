"""The Hadamard transform, in NumPy."""

import numpy as np

from ..contracts import hadamard as contract
from .precision import Array, rounded, widened

__all__ = ["hadamard_transform"]


def hadamard_transform(x: Array, *, out: Array | None = None) -> Array:
    """See `contracts.hadamard.hadamard_transform`."""
    contract.hadamard_transform(**locals())
    width, values = x.shape[-1], widened(x)
    for bit in range(width.bit_length() - 1):
        low, high = values.reshape(-1, 2, 2**bit).swapaxes(0, 1)
        values = np.stack([low + high, low - high], 1)
    return rounded(values.reshape(x.shape) / np.sqrt(width), x.dtype)
