"""Latent attention's prefill, in NumPy. Each sequence's whole context is expanded at once."""

import numpy as np

from ..contracts import mla_prefill as contract
from ..contracts.checks import Array, dtype_name
from ..formats import FP8
from .attention import ragged_attention
from .latent_gather import gather_latent_cache
from .precision import widened

__all__ = ["latent_prefill"]


def latent_prefill(
    q: Array,
    latent: Array,
    k_rope: Array,
    key_weight: Array,
    value_weight: Array,
    query_starts: Array,
    *,
    scale: float,
    cache: Array | None = None,
    block_table: Array | None = None,
    context_starts: Array | None = None,
    context_rows: int | None = None,
    chunk_rows: int = contract.CHUNK_ROWS,
    record: str | None = None,
    cache_scale: Array | None = None,
    return_lse: bool = False,
) -> Array:
    """See `contracts.mla_prefill.latent_prefill`."""
    contract.latent_prefill(**locals())
    dtype, rows, key_starts = dtype_name(latent), np.hstack([latent, k_rope]), query_starts
    if context_rows and context_starts is not None:
        starts = np.minimum(context_starts, context_rows)
        options = {"rows": context_rows, "out_dtype": dtype, "scale": cache_scale, "record": record}
        context = gather_latent_cache(cache, block_table, starts, **options)  # type: ignore[arg-type]
        pairs = zip(np.split(context, starts)[1:-1], np.split(rows, query_starts)[1:-1], strict=True)
        rows, key_starts = np.vstack([rows[:0], *(part for pair in pairs for part in pair)]), starts + query_starts

    latents, rope = np.hsplit(widened(rows), [latent.shape[1]])
    plain, v = (np.einsum("tl,hdl->thd", latents, widened(w)) for w in (key_weight, value_weight))
    k = np.concatenate([plain, np.repeat(rope[:, None], len(key_weight), 1)], 2)
    k, v = (array.astype(latent.dtype) for array in (k, v))
    if dtype_name(q) == FP8:
        k, v = (array.astype(np.float32).clip(-448, 448).astype(FP8) for array in (k, v))
    return ragged_attention(q, k, v, query_starts, key_starts, scale=scale, return_lse=return_lse, out_dtype=dtype)
