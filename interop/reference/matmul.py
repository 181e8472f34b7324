"""The matrix products, in NumPy."""

import itertools

import numpy as np

from ..contracts import matmul as contract
from .precision import Array, rounded, widened

__all__ = ["grouped_matmul", "skinny_matmul"]


def skinny_matmul(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    out_dtype: str | None = None,
    batch_invariant: bool = False,
    out: Array | None = None,
) -> Array:
    """See `contracts.matmul.skinny_matmul`."""
    contract.skinny_matmul(**locals())
    return rounded(linear(x, weight, bias), out_dtype or weight.dtype)


def grouped_matmul(
    x: Array,
    weight: Array,
    offsets: Array,
    bias: Array | None = None,
    *,
    batch_invariant: bool = False,
    out: Array | None = None,
) -> Array:
    """See `contracts.matmul.grouped_matmul`."""
    contract.grouped_matmul(**locals())
    result = np.zeros((len(x), weight.shape[1]), x.dtype) if out is None else out.copy()
    for group, (start, end) in enumerate(itertools.pairwise(offsets.clip(0, len(x)))):
        result[start:end] = rounded(linear(x[start:end], weight[group], None if bias is None else bias[group]), x.dtype)
    return result


def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    """`x @ weight.T + bias`, in float64."""
    with np.errstate(invalid="ignore"):
        return widened(x) @ widened(weight).T + (0 if bias is None else widened(bias))
