"""Attention over residuals, in NumPy."""

import numpy as np

from ..contracts import residuals as contract
from .norm import unit_rms
from .precision import Array, rounded, widened

__all__ = ["attend_residuals"]


def attend_residuals(
    residual: Array,
    saved: Array,
    norm_weight: Array,
    query: Array,
    *,
    count: int,
    delta: Array | None = None,
    save_at: int | None = None,
    eps: float = 1e-6,
    out_weight: Array | None = None,
    out_eps: float = 1e-6,
    out: Array | None = None,
) -> tuple[Array, Array | None, Array | None]:
    """See `contracts.residuals.attend_residuals`."""
    contract.attend_residuals(**locals())
    if delta is not None:
        residual = rounded(residual.astype(np.float32) + delta.astype(np.float32), residual.dtype)
    if save_at is not None:
        saved = saved.copy()
        saved[:, save_at] = residual
    sources = widened(np.concatenate([saved[:, :count], residual[:, None]], 1))
    scores = unit_rms(sources, eps) * widened(norm_weight) @ widened(query)
    weights = np.exp(scores - scores.max(1, keepdims=True))
    mix = (weights[:, :, None] * sources).sum(1) / weights.sum(1, keepdims=True)
    if out_weight is not None:
        mix = unit_rms(mix, out_eps) * widened(out_weight)
    return rounded(mix, residual.dtype), None if delta is None else residual, None if save_at is None else saved
