"""The movers of rows, in NumPy."""

import numpy as np

from ..contracts import rows as contract
from ..contracts.sorting import INT32_MAX
from .precision import Array, rounded, widened
from .sorting import local_experts

__all__ = ["combine_rows", "gather_rows", "scatter_rows"]


def scatter_rows(x: Array, positions: Array, out: Array, *, offsets: Array | None = None) -> Array:
    """See `contracts.rows.scatter_rows`."""
    contract.scatter_rows(**locals())
    out = out.copy()
    for token, choice in np.argwhere(_inside(positions, out, offsets)):
        out[positions[token, choice]] = x[token]
    return out


def gather_rows(x: Array, indices: Array, *, out: Array | None = None) -> Array:
    """See `contracts.rows.gather_rows`."""
    contract.gather_rows(**locals())
    gathered, inside = np.zeros((len(indices), x.shape[1]), x.dtype), _inside(indices, x)
    gathered[inside] = x[indices[inside]]
    return gathered


def combine_rows(
    y: Array,
    positions: Array | None = None,
    weights: Array | None = None,
    *,
    offsets: Array | None = None,
    ids: Array | None = None,
    expert_map: Array | None = None,
    out: Array | None = None,
) -> Array:
    """See `contracts.rows.combine_rows`."""
    contract.combine_rows(**locals())
    kept = np.ones(y.shape[:2], bool) if positions is None else _inside(positions, y, offsets)
    if ids is not None:
        kept &= local_experts(ids, expert_map, INT32_MAX) >= 0
    total = np.zeros((len(kept), y.shape[-1]))
    for token, choice in np.argwhere(kept):
        row = y[token, choice] if positions is None else y[positions[token, choice]]
        total[token] += widened(row) * (1 if weights is None else float(weights[token, choice]))
    return rounded(total, y.dtype)


def _inside(positions: Array, rows: Array, offsets: Array | None = None) -> Array:
    return (positions >= 0) & (positions < (len(rows) if offsets is None else min(len(rows), offsets[-1])))
