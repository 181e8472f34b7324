"""The latent cache's writes, in NumPy."""

import numpy as np

from ..contracts import latent_cache as contract
from ..contracts.checks import FLOATS
from ..contracts.latent_cache import Scaling
from ..formats import FP8
from ..records import record_named
from . import records
from .cache import nearest_fp8
from .norm import unit_rms
from .precision import Array, rounded, widened
from .rope import rotated

__all__ = ["join_heads", "latent_rope_and_cache", "write_latent_cache"]

_F32 = np.float32


def write_latent_cache(
    latent: Array,
    k_rope: Array | None,
    cache: Array,
    slots: Array,
    *,
    scale: Array | None = None,
    record: str | None = None,
) -> Array:
    """See `contracts.latent_cache.write_latent_cache`."""
    contract.write_latent_cache(**locals())
    rows, cache = _rows(latent, k_rope, cache, record), cache.copy()
    for layer in np.ndindex(latent.shape[:-2]):
        own_scale = None if scale is None else scale[layer]
        cache[layer] = _stored(cache[layer], slots[layer], rows[layer], own_scale, "quotient", record)
    return cache


def latent_rope_and_cache(
    q: Array,
    q_rope: Array | None,
    latent: Array,
    k_rope: Array | None,
    cache: Array,
    slots: Array,
    positions: Array | None = None,
    table: Array | None = None,
    *,
    k: Array | None = None,
    v: Array | None = None,
    interleaved: bool = False,
    rotate_q: bool = True,
    q_eps: float | None = None,
    update_k_rope: bool = False,
    scale: Array | None = None,
    scaling: Scaling = "quotient",
    record: str | None = None,
    q_factor: Array | None = None,
    k_factor: Array | None = None,
    v_factor: Array | None = None,
    batch_invariant: bool = False,
    out: Array | None = None,
    out_k: Array | None = None,
    out_v: Array | None = None,
) -> tuple[Array, ...]:
    """See `contracts.latent_cache.latent_rope_and_cache`."""
    described, *_ = contract.latent_rope_and_cache(**locals())
    assert described is not None

    def turned(heads: Array) -> Array:
        if positions is None or table is None:
            return heads
        plain, rope = np.split(widened(heads), [heads.shape[2] - table.shape[1]], 2)
        return np.concatenate([plain, rotated(rope, positions, table, interleaved)], 2)

    def result(heads: Array, factor: Array | None) -> Array:
        return rounded(heads, latent.dtype) if factor is None else nearest_fp8(heads.astype(_F32) * factor.item(), FP8)

    rows = turned(_rows(latent, k_rope, cache, record)[:, None])[:, 0]
    size = contract.row_split(latent, k_rope, cache, table, record_named(record) if record else None).rope
    queries = q if q_rope is None else _joined(q, q_rope, size)
    queries = queries if q_eps is None else unit_rms(widened(queries), q_eps)
    padded = np.zeros(described.shape, described.dtype)
    padded[:, : q.shape[1], : queries.shape[2]] = result(turned(queries) if rotate_q else queries, q_factor)

    unrounded = scaling != "quotient" and cache.dtype.name.startswith("float8")
    cached = rounded(rows[: len(slots)], _F32 if unrounded else latent.dtype)
    results = [padded, _stored(cache, slots, cached, scale, scaling, record)]
    if k is not None and k_rope is not None:
        results.append(result(turned(_joined(k, k_rope[:, None], size)), k_factor))
    if v is not None:
        results.append(result(v, v_factor))
    if update_k_rope and k_rope is not None:
        [stored] = _is_inside(slots, cache).nonzero()
        results.append(k_rope.copy())
        results[-1][stored] = rounded(rows[stored, -size:], latent.dtype)
    return tuple(results)


def join_heads(
    x: Array,
    rope: Array,
    v: Array | None = None,
    *,
    rope_size: int | None = None,
    value_size: int = 0,
    fp8: bool = False,
    out: Array | None = None,
    out_v: Array | None = None,
) -> Array | tuple[Array, Array]:
    """See `contracts.latent_cache.join_heads`."""
    contract.join_heads(**locals())

    def result(part: Array) -> Array:
        return nearest_fp8(part.astype(_F32), FP8) if fp8 and part.dtype.name != FP8 else part.copy()

    if value_size:
        x, v = x[..., :-value_size], x[..., -value_size:]
    joined = _joined(result(x), result(rope if rope.ndim == 3 else rope[:, None]), rope_size or rope.shape[-1])
    return joined if v is None else (joined, result(v))


def _joined(plain: Array, rope: Array, size: int) -> Array:
    return np.concatenate([plain, np.broadcast_to(rope[..., -size:], (*plain.shape[:-1], size))], -1)


def _rows(latent: Array, k_rope: Array | None, cache: Array, record: str | None) -> Array:
    missing = (record_named(record).width if record else cache.shape[-1]) - latent.shape[-1]
    return _joined(latent, np.zeros(missing, latent.dtype) if k_rope is None else k_rope, missing)


def _is_inside(slots: Array, cache: Array) -> Array:
    inside: Array = (slots >= 0) & (slots < cache.shape[0] * cache.shape[1])
    return inside


@np.errstate(all="ignore")
def _stored(cache: Array, slots: Array, rows: Array, scale: Array | None, scaling: str, record: str | None) -> Array:
    if record:
        return records.write(cache, slots, rows, record_named(record))
    if cache.dtype.name not in FLOATS:
        x, s = rows.astype(_F32), _F32(1 if scale is None else scale.item())
        rows = nearest_fp8({"quotient": x / s, "reciprocal": x * (1 / s), "product": x * s}[scaling], cache.dtype.name)
    cache, inside = cache.copy(), _is_inside(slots, cache)
    cache[np.divmod(slots[inside], cache.shape[1])] = rows[inside]
    return cache
