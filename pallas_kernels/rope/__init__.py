"""Rotary embedding, alone or between the head norm and the cache write.

A program takes one token, so its angles are read once for all heads. Every load comes before the first store: the
buffers may alias, and the compiler would not reorder them itself.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from ...interop.contracts import rope as contracts
from ...interop.contracts.cache import CacheShape, Layout
from ...interop.contracts.checks import FLOATS
from ..cache.slots import Caches, Encoding, token_block
from ..targets import dispatch
from ..targets.base import Block, Program, Ref, Target, output_buffer
from .rotation import Heads, Rotation

__all__ = ["apply_rope", "qk_norm_rope", "rope_and_cache"]

_LEAST_ENCODED_COLUMNS = 32


def apply_rope(
    q: Array,
    k: Array | None,
    positions: Array,
    table: Array,
    *,
    interleaved: bool = False,
    offset: int = 0,
    inverse: bool = False,
) -> tuple[Array, Array | None]:
    """Overwrite float `q` and `k` `[tokens, heads, head_size]` with their rotation by `table[positions]`."""
    results = contracts.apply_rope(q, k, positions, table, interleaved=interleaved, offset=offset, inverse=inverse)
    rotation = Rotation(table.shape[1] // 2, interleaved, offset=int(offset), inverse=inverse)
    return dispatch(_apply_rope, results, q, k, positions, table, rotation=rotation)


def qk_norm_rope(
    qkv: Array,
    q_weight: Array,
    k_weight: Array,
    positions: Array,
    table: Array,
    *,
    q_heads: int,
    k_heads: int,
    eps: float = 1e-6,
    interleaved: bool = False,
) -> Array:
    """Overwrite the query and key heads of float `qkv` `[tokens, heads, head_size]`: RMS norm, then rotation."""
    arrays = (qkv, q_weight, k_weight, positions, table)
    results = contracts.qk_norm_rope(*arrays, q_heads=q_heads, k_heads=k_heads, eps=eps, interleaved=interleaved)
    rotation = Rotation.of_whole_heads(qkv, table, interleaved, eps)
    return dispatch(_qk_norm_rope, results, *arrays, q_heads=int(q_heads), k_heads=int(k_heads), rotation=rotation)


def rope_and_cache(
    qkv: Array,
    k_cache: Array,
    v_cache: Array,
    positions: Array,
    slots: Array,
    table: Array,
    *,
    q_weight: Array | None = None,
    k_weight: Array | None = None,
    eps: float = 1e-6,
    interleaved: bool = False,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    k_scale_cache: Array | None = None,
    v_scale_cache: Array | None = None,
    layout: Layout = "NHD",
    swizzled_v_scales: bool = False,
    four_over_six: bool = False,
    batch_invariant: bool = False,
    out: Array | None = None,
) -> tuple[Array, ...]:
    """Norm and rotate float `qkv` `[tokens, heads, head_size]`, overwriting `out` with q and the caches at `slots`."""
    results = contracts.rope_and_cache(**locals())
    caches = Caches(k_scale, v_scale, k_cache, v_cache, k_scale_cache, v_scale_cache)
    encoding = Encoding(k_cache.dtype.name, layout, swizzled_v_scales, four_over_six)
    rotation = Rotation.of_whole_heads(qkv, table, interleaved, eps)
    arrays = (qkv, positions, slots, table, q_weight, k_weight, out, caches)
    return dispatch(_rope_and_cache, results, *arrays, rotation=rotation, encoding=encoding)


def _apply_rope(
    target: Target, q: Array, k: Array | None, positions: Array, table: Array, *, rotation: Rotation
) -> list[Array | None]:
    def rope_kernel(p: Program, _: Ref, angles: Ref, *refs: Ref | None) -> None:
        for ref, heads in [(ref, rotation.apply(p, ref, angles)) for ref in refs if ref is not None]:
            rotation.store(p, ref, heads)

    rotated = target.launch(
        rope_kernel,
        grid=(len(q),),
        tile=rotation.tile,
        scalars=[positions],
        inputs=[_angles_block(table)],
        outputs=[None if heads is None or heads.size == 0 else token_block(heads) for heads in (q, k)],
    )
    return [old if new is None else new for old, new in zip((q, k), rotated, strict=True)]


def _qk_norm_rope(
    target: Target,
    qkv: Array,
    q_weight: Array,
    k_weight: Array,
    positions: Array,
    table: Array,
    *,
    q_heads: int,
    k_heads: int,
    rotation: Rotation,
) -> list[Array]:
    def qk_norm_rope_kernel(p: Program, _: Ref, angles: Ref, q_weight: Ref, k_weight: Ref, qkv: Ref) -> None:
        sides = [(0, q_heads, q_weight), (q_heads, k_heads, k_weight)]
        refs = [(qkv.at[pl.ds(first, count)], weight) for first, count, weight in sides if count]
        for ref, heads in [(ref, rotation.apply(p, ref, angles, weight)) for ref, weight in refs]:
            rotation.store(p, ref, heads)

    return target.launch(
        qk_norm_rope_kernel,
        grid=(len(qkv) if q_heads + k_heads else 0,),
        tile=rotation.tile,
        scalars=[positions],
        inputs=[_angles_block(table), _weight_block(q_weight), _weight_block(k_weight)],
        outputs=[token_block(qkv)],
    )


def _rope_and_cache(
    target: Target,
    qkv: Array,
    positions: Array,
    slots: Array,
    table: Array,
    q_weight: Array | None,
    k_weight: Array | None,
    out: Array | None,
    caches: Caches,
    *,
    rotation: Rotation,
    encoding: Encoding,
) -> list[Array]:
    tokens, heads, head_size = qkv.shape
    kv_heads = CacheShape.of(caches.k_cache, encoding.layout).heads
    q_heads = heads - 2 * kv_heads

    def rope_and_cache_kernel(p: Program, _: Ref, slots: Ref, *refs: Ref) -> None:
        qkv, angles, q_weight, k_weight, k_scale, v_scale, out, *cache_refs = refs
        k_writer, v_writer = Caches(k_scale, v_scale, *cache_refs).writers(target, p, encoding)
        slot, values = slots[p.ids[0]], v_writer.load(qkv.at[pl.ds(q_heads + kv_heads, kv_heads)])
        queries = rotation.apply(p, qkv.at[pl.ds(0, q_heads)], angles, q_weight)
        k = qkv.at[pl.ds(q_heads, kv_heads)]
        if encoding.is_nvfp4:
            pieces, place = rotation.apply_by_parity(p, k, angles, k_weight), None
        else:
            pieces = [tile for tile in rotation.apply(p, k, angles, k_weight) if tile is not None]
            place = lambda row, *codes: rotation.store(p, row, Heads(*codes))  # noqa: E731
        if encoding.dtype not in FLOATS:
            pieces = [k_writer.exact.rounded(tile, qkv.dtype) for tile in pieces]
        keys = k_writer.with_scales(pieces, kv_heads)
        rotation.store(p, out, queries)
        k_codes, v_codes = k_writer.encode(keys), v_writer.encode(values)
        k_writer.store(slot, k_codes, place)
        v_writer.store(slot, v_codes)

    # Few pairs make a tall tile, whose padding would be encoded too.
    columns = rotation.pairs if encoding.dtype in FLOATS else max(rotation.pairs, _LEAST_ENCODED_COLUMNS)
    q, *written = target.launch(
        rope_and_cache_kernel,
        grid=(tokens,),
        tile=dataclasses.replace(rotation, pairs=columns).tile,
        scalars=[positions, slots],
        inputs=[token_block(qkv), _angles_block(table), *map(_weight_block, (q_weight, k_weight)), *caches.inputs()],
        outputs=[token_block(output_buffer(out, (tokens, q_heads, head_size), qkv.dtype)), *caches.outputs(target)],
    )
    return [q, *caches.restored(written)]


def _angles_block(table: Array) -> Block:
    rows, width = table.shape
    return Block(
        table.reshape(rows, 1, width),
        (None, 1, width),
        lambda token, positions, *_: (jnp.clip(positions[token], 0, rows - 1), 0, 0),
    )


def _weight_block(weight: Array | None) -> Block | None:
    return None if weight is None else Block(weight[None], (1, len(weight)), lambda *_: (0, 0))
