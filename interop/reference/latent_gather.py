"""The gather from a latent cache, in NumPy."""

import numpy as np

from ..contracts import latent_gather as contract
from ..records import record_named
from . import records
from .precision import Array, rounded

__all__ = ["gather_latent_cache"]


def gather_latent_cache(
    cache: Array,
    block_table: Array,
    starts: Array,
    first_positions: Array | None = None,
    *,
    rows: int | None = None,
    out_dtype: str | None = None,
    scale: Array | None = None,
    record: str | None = None,
    host_cache: Array | None = None,
    host_rows: Array | None = None,
    resident_slots: Array | None = None,
    out: Array | None = None,
) -> Array:
    """See `contracts.latent_gather.gather_latent_cache`."""
    [described] = contract.gather_latent_cache(**locals())
    assert described is not None
    result = np.zeros(described.shape, described.dtype) if out is None else out.copy()

    def values(pages: Array) -> Array:
        if record:
            pages = records.decode(pages, record_named(record))
        elif scale is not None:
            pages = pages.astype(np.float32) * scale.item()
        return rounded(pages, result.dtype).reshape(-1, result.shape[1])

    page_size, bounds = cache.shape[1], [*starts.tolist(), len(result)]
    resident, spilled = values(cache), None if host_cache is None else values(host_cache[None])
    for sequence, pages in enumerate(block_table.tolist()):
        for row in range(max(bounds[sequence], 0), min(bounds[sequence + 1], len(result))):
            position = row - bounds[sequence] + (0 if first_positions is None else int(first_positions[sequence]))
            if not 0 <= position < len(pages) * page_size:
                continue
            source, slot = resident, pages[position // page_size] * page_size + position % page_size
            if spilled is not None and host_rows is not None and resident_slots is not None:
                if not 0 <= slot < len(host_rows):
                    continue
                is_resident = resident_slots[slot] >= 0
                source, slot = (resident, resident_slots[slot]) if is_resident else (spilled, host_rows[slot])
            if 0 <= slot < len(source):
                result[row] = source[slot]
    return result
