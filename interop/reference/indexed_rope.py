"""The fused insert beside an indexer, in NumPy."""

import ml_dtypes
import numpy as np

from ..contracts import indexed_rope as contract
from ..contracts.cache import NVFP4_GROUP, swizzled_place
from ..contracts.checks import FLOATS
from ..formats import FP8
from .cache import nearest_fp8, slot_places
from .norm import unit_rms
from .precision import Array, rounded, widened
from .rope import rotated

__all__ = ["indexed_rope_and_cache"]

_F32 = np.float32


def indexed_rope_and_cache(
    qkv: Array,
    q_weight: Array,
    k_weight: Array,
    positions: Array,
    table: Array,
    *,
    q_heads: int,
    kv_heads: int,
    index_q_weight: Array | None = None,
    index_k_weight: Array | None = None,
    eps: float = 1e-6,
    zero_centered: bool = False,
    slots: Array | None = None,
    index_slots: Array | None = None,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    q_scale: float = 1.0,
    round_keys: bool = False,
    out_q: Array | None = None,
    out_q_fp8: Array | None = None,
    out_index_q: Array | None = None,
    kv_cache: Array | None = None,
    index_cache: Array | None = None,
) -> Array | tuple[Array, ...]:
    """See `contracts.indexed_rope.indexed_rope_and_cache`."""
    contract.indexed_rope_and_cache(**locals())
    sections = contract.Sections.of(qkv.shape[1], q_heads, kv_heads, index_q_weight is not None)
    exact = widened(qkv)
    weights = (q_weight, k_weight, None, index_q_weight, index_k_weight)
    for heads, weight in zip(sections, weights, strict=True):
        if weight is not None:
            normed = unit_rms(exact[:, heads], eps) * (widened(weight) + zero_centered)
            exact[:, heads] = rotated(normed, positions, table, interleaved=False)
    turned, results = rounded(exact, qkv.dtype), [qkv.copy()]

    kept = [*sections.k, *sections.index_k, *(sections.index_q if out_index_q is None else ())]
    kept += sections.q if out_q is None and out_q_fp8 is None else ()
    results[0][:, kept] = turned[:, kept]
    if out_q is not None:
        results.append(turned[:, sections.q])
    if out_q_fp8 is not None:
        results.append(nearest_fp8(turned[:, sections.q].astype(_F32) * (1 / _F32(q_scale)), FP8))
    if out_index_q is not None:
        results.append(_as_held(turned[:, sections.index_q], out_index_q))
    if kv_cache is not None and slots is not None:
        results.append(cache := kv_cache.copy())
        keys, values = (turned if round_keys or k_scale is not None else exact)[:, sections.k], qkv[:, sections.v]
        for token, page, row in slot_places(slots, len(cache), cache.shape[2]):
            if k_scale is None or v_scale is None:
                cache[page, :, row] = np.hstack([_as_held(x[token], cache) for x in (keys, values)])
            else:
                _store_nvfp4(cache[page, 0::2], row, keys[token], k_scale.item(), swizzled=False)
                _store_nvfp4(cache[page, 1::2], row, values[token], v_scale.item(), swizzled=True)
    if index_cache is not None and index_slots is not None:
        results.append(cache := index_cache.copy())
        for token, page, row in slot_places(index_slots, *cache.shape[:2]):
            cache[page, row] = _as_held(exact[token, -1], cache)
    return tuple(results) if len(results) > 1 else results[0]


def _as_held(x: Array, buffer: Array) -> Array:
    return rounded(x, buffer.dtype) if buffer.dtype.name in FLOATS else nearest_fp8(x.astype(_F32), buffer.dtype.name)


def _store_nvfp4(slabs: Array, row: int, heads: Array, scale: float, swizzled: bool) -> None:
    (_, page_size, _), (_, size), inverse = slabs.shape, heads.shape, 1 / _F32(scale)
    for slab, head in zip(slabs, heads, strict=True):
        groups = np.nan_to_num(head.astype(_F32)).reshape(-1, NVFP4_GROUP)
        amax = np.maximum(np.abs(groups).max(1), _F32(contract.LEAST_AMAX))
        scales = nearest_fp8(np.maximum(inverse * (amax / _F32(6)), _F32(contract.LEAST_SCALE)), FP8)
        codes = (groups * inverse / scales.astype(_F32)[:, None]).clip(-6, 6).astype(ml_dtypes.float4_e2m1fn)
        codes = np.where(codes == 0, 0, codes.view(np.uint8)).ravel()
        all_codes, all_scales = (
            part.reshape(page_size, -1) for part in np.split(slab.ravel(), [page_size * size // 2])
        )
        all_codes[row] = codes[0::2] | codes[1::2] << 4
        for group, byte in enumerate(scales.view(np.uint8)):
            all_scales[swizzled_place(row, group, len(scales)) if swizzled else (row, group)] = byte
