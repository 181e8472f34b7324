"""The norms, in NumPy."""

import numpy as np

from ..contracts import norm as contract
from .precision import Array, rounded, widened

__all__ = ["add_rms_norm", "rms_norm"]


def rms_norm(
    x: Array, weight: Array | None = None, *, eps: float = 1e-6, zero_centered: bool = False, out: Array | None = None
) -> Array:
    """See `contracts.norm.rms_norm`."""
    contract.rms_norm(**locals())
    normed = unit_rms(widened(x), eps)
    if weight is not None:
        gain = 1 + widened(weight) if zero_centered else widened(weight)
        if gain.ndim == 2:
            gain = np.expand_dims(gain, tuple(range(1, x.ndim - 1)))
        normed = normed * gain
    return rounded(normed, x.dtype)


def add_rms_norm(
    x: Array,
    residual: Array,
    weight: Array | None = None,
    *,
    eps: float = 1e-6,
    zero_centered: bool = False,
    out: Array | None = None,
) -> tuple[Array, Array]:
    """See `contracts.norm.add_rms_norm`."""
    contract.add_rms_norm(**locals())
    total = rounded(widened(x) + widened(residual), x.dtype)
    return rms_norm(total, weight, eps=eps, zero_centered=zero_centered), total


def unit_rms(rows: Array, eps: float) -> Array:
    """Divide each row by its root mean square."""
    with np.errstate(invalid="ignore"):
        scaled: Array = rows / np.sqrt(np.mean(rows**2, axis=-1, keepdims=True) + eps)
    return scaled
