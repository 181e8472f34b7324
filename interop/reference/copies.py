"""The copies of a cache, in NumPy."""

import numpy as np

from ..contracts import copies as contract
from ..contracts.checks import FLOATS
from .cache import encoded
from .precision import Array, rounded

__all__ = ["convert_cache", "copy_pages"]


def convert_cache(cache: Array, *, out_dtype: str, scale: float = 1.0, out: Array | None = None) -> Array:
    """See `contracts.copies.convert_cache`."""
    contract.convert_cache(**locals())
    if out_dtype in FLOATS:
        return rounded(np.asarray(cache.astype(np.float32) * np.float32(scale)), out_dtype)
    codes, _ = encoded(cache.reshape(-1, 1, 1), out_dtype, np.array(scale, np.float32))
    return codes.reshape(cache.shape)


def copy_pages(
    source: Array, destination: Array, source_offsets: Array, destination_offsets: Array, counts: Array | None = None
) -> Array:
    """See `contracts.copies.copy_pages`."""
    contract.copy_pages(**locals())
    result = destination.copy()
    for run, (start, place) in enumerate(zip(source_offsets.tolist(), destination_offsets.tolist(), strict=True)):
        count = 1 if counts is None else int(counts[run])
        if min(start, place, count) >= 0 and start + count <= len(source) and place + count <= len(destination):
            result[place : place + count] = source[start : start + count]
    return result
