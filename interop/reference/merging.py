"""Joining two results of attention, in NumPy."""

import numpy as np

from ..contracts import merging as contract
from ..formats import FP8
from .precision import Array, rounded, widened

__all__ = ["merge_attention"]


def merge_attention(
    prefix: Array,
    prefix_lse: Array,
    suffix: Array,
    suffix_lse: Array,
    *,
    prefix_tokens: int | None = None,
    out_scale: Array | None = None,
    return_lse: bool = False,
    out: Array | None = None,
    out_lse: Array | None = None,
) -> Array | tuple[Array, Array]:
    """See `contracts.merging.merge_attention`."""
    _, *lse_wanted = contract.merge_attention(**locals())
    sides, logs = widened(np.stack([prefix, suffix])), widened(np.stack([prefix_lse.T, suffix_lse.T]))[..., None]
    empty = np.isinf(logs)
    with np.errstate(invalid="ignore"):
        lse = np.logaddexp(*np.where(empty, -np.inf, logs))
        merged = np.where(empty, 0, sides * np.exp(np.where(empty, 0, logs - lse))).sum(0)
    if prefix_tokens is not None:
        merged[prefix_tokens:], lse[prefix_tokens:] = sides[1, prefix_tokens:], logs[1, prefix_tokens:]
    if out_scale is None:
        merged = rounded(merged, prefix.dtype)
    else:
        inverse = 1 / out_scale.ravel() if out_scale.item() else 0
        merged = (merged.astype(np.float32) * inverse).clip(-448, 448).astype(FP8)
    return (merged, lse[..., 0].T.astype(np.float32)) if lse_wanted else merged
