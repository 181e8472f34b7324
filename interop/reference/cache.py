"""The cache write, in NumPy."""

from ..contracts import cache as contract
from ..contracts.cache import CacheShape, Layout
from .precision import Array


def write_cache(
    k: Array, v: Array, k_cache: Array, v_cache: Array, slots: Array, *, layout: Layout = "NHD"
) -> tuple[Array, Array]:
    """See `contracts.cache.write_cache`."""
    contract.write_cache(k, v, k_cache, v_cache, slots, layout=layout)
    shape = CacheShape.of(k_cache, layout)
    k_cache, v_cache = k_cache.copy(), v_cache.copy()
    for token, slot in enumerate(slots):
        if 0 <= slot < shape.pages * shape.page_size:
            page, row = divmod(slot, shape.page_size)
            as_nhd(k_cache, layout)[page, row] = k[token]
            as_nhd(v_cache, layout)[page, row] = v[token]
    return k_cache, v_cache


def as_nhd(cache: Array, layout: Layout) -> Array:
    """A view of a cache as `[pages, page_size, heads, head_size]`."""
    return cache if layout == "NHD" else cache.swapaxes(1, 2)
