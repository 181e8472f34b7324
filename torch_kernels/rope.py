"""Rotary embedding, with the head norm before it and the cache write after it as options of one kernel.

A program takes one token, so its angles are read once for all heads. Every load comes before the first store: the
buffers may alias, and the compiler would not reorder them itself.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..interop.contracts import rope as contracts
from ..interop.contracts.cache import Layout
from ..interop.replay import replayed
from .cache.codes import Encoding, encoded
from .cache.slots import cache_arguments, load_scale, load_token, locate_slot, store_scales, store_token, token_major
from .runtime import Strided, allocate, device_of, launch, strided, torch_op, warps_for
from .tiles import at, await_inputs, padded_range

__all__ = ["apply_rope", "qk_norm_rope", "rope_and_cache"]

_NO_CACHE = {
    **dict.fromkeys(("v", "slots", "v_cache", "k_scale", "v_scale", "k_scale_cache", "v_scale_cache")),
    "pages": 0,
    "PAGE_SIZE": 1,
    "ENCODING": Encoding(),
    "SWIZZLED": False,
}


@replayed
def apply_rope(
    q: Tensor,
    k: Tensor | None,
    positions: Tensor,
    table: Tensor,
    *,
    interleaved: bool = False,
    offset: int = 0,
    inverse: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Overwrite float `q` and `k` `[tokens, heads, head_size]` with their rotation by `table[positions]`."""
    contracts.apply_rope(q, k, positions, table, interleaved=interleaved, offset=offset, inverse=inverse)
    _apply_rope(q, k, positions, table, interleaved, offset, inverse)
    return q, k


@replayed
def qk_norm_rope(
    qkv: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    positions: Tensor,
    table: Tensor,
    *,
    q_heads: int,
    k_heads: int,
    eps: float = 1e-6,
    interleaved: bool = False,
) -> Tensor:
    """Overwrite the query and key heads of float `qkv` `[tokens, heads, head_size]`: RMS norm, then rotation."""
    contracts.qk_norm_rope(
        qkv, q_weight, k_weight, positions, table, q_heads=q_heads, k_heads=k_heads, eps=eps, interleaved=interleaved
    )
    _qk_norm_rope(qkv, q_weight, k_weight, positions, table, q_heads, k_heads, eps, interleaved)
    return qkv


@replayed
def rope_and_cache(
    qkv: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    positions: Tensor,
    slots: Tensor,
    table: Tensor,
    *,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
    interleaved: bool = False,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    k_scale_cache: Tensor | None = None,
    v_scale_cache: Tensor | None = None,
    layout: Layout = "NHD",
    swizzled_v_scales: bool = False,
    four_over_six: bool = False,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Norm and rotate float `qkv` `[tokens, heads, head_size]`, overwriting `out` with q and the caches at `slots`."""
    q, *_ = contracts.rope_and_cache(
        qkv, k_cache, v_cache, positions, slots, table, q_weight=q_weight, k_weight=k_weight, eps=eps,
        interleaved=interleaved, k_scale=k_scale, v_scale=v_scale, k_scale_cache=k_scale_cache,
        v_scale_cache=v_scale_cache, layout=layout, swizzled_v_scales=swizzled_v_scales, four_over_six=four_over_six,
        out=out,
    )  # fmt: skip
    out = allocate(q, out, qkv)
    _rope_and_cache(
        qkv, positions, slots, table, q_weight, k_weight, out, eps, interleaved, bool(batch_invariant),
        k_cache, v_cache, k_scale, v_scale, k_scale_cache, v_scale_cache, layout, swizzled_v_scales, four_over_six,
    )  # fmt: skip
    return out, *[cache for cache in (k_cache, v_cache, k_scale_cache, v_scale_cache) if cache is not None]


@torch_op("q", "k")
def _apply_rope(
    q: Tensor, k: Tensor | None, positions: Tensor, table: Tensor, interleaved: bool, offset: int, inverse: bool
) -> None:
    _launch(q, k, positions, table, interleaved, offset=offset, inverse=inverse)


@torch_op("qkv")
def _qk_norm_rope(
    qkv: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    positions: Tensor,
    table: Tensor,
    q_heads: int,
    k_heads: int,
    eps: float,
    interleaved: bool,
) -> None:
    q, k = qkv[:, :q_heads], qkv[:, q_heads : q_heads + k_heads]
    _launch(q, k, positions, table, interleaved, weights=(q_weight, k_weight), eps=eps)


@torch_op("q_out", "k_out")
def _norm_and_rotate(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    positions: Tensor,
    table: Tensor,
    q_out: Tensor,
    k_out: Tensor,
    eps: float,
    interleaved: bool,
) -> None:
    """`qk_norm_rope` of heads that lie anywhere, into new arrays. The compiler's pass calls it."""
    elsewhere = {"q_out": strided(q_out), "k_cache": strided(k_out), **_NO_CACHE}
    _launch(q, k, positions, table, interleaved, weights=(q_weight, k_weight), eps=eps, cached=elsewhere)


@torch_op("out", "k_cache", "v_cache", "k_scale_cache", "v_scale_cache")
def _rope_and_cache(
    qkv: Tensor,
    positions: Tensor,
    slots: Tensor,
    table: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    out: Tensor,
    eps: float,
    interleaved: bool,
    batch_invariant: bool,
    k_cache: Tensor,
    v_cache: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    k_scale_cache: Tensor | None,
    v_scale_cache: Tensor | None,
    layout: str,
    swizzled_v_scales: bool,
    four_over_six: bool,
) -> None:
    kv_heads = token_major(k_cache, layout).shape[2]
    q, k, v = qkv.split([out.shape[1], kv_heads, kv_heads], dim=1)
    caches = (k_cache, v_cache, k_scale, v_scale, k_scale_cache, v_scale_cache)
    cached = cache_arguments(*caches, layout, swizzled_v_scales, four_over_six)
    cached |= {"v": strided(v), "slots": strided(slots), "q_out": strided(out)}
    weights = q_weight, k_weight
    _launch(
        q, k, positions, table, interleaved, weights=weights, eps=eps, cached=cached, batch_invariant=batch_invariant
    )


def _launch(
    q: Tensor,
    k: Tensor | None,
    positions: Tensor,
    table: Tensor,
    interleaved: bool,
    *,
    offset: int = 0,
    inverse: bool = False,
    weights: tuple[Tensor | None, Tensor | None] = (None, None),
    eps: float = 0.0,
    cached: dict[str, Any] | None = None,
    batch_invariant: bool = False,
) -> None:
    """Rotate `q` and `k` in place, unless the kernel's arguments in `cached` send them elsewhere."""
    in_place = {"q_out": strided(q), "k_cache": strided(k), **_NO_CACHE}
    tokens, q_heads, head_size = q.shape
    k_heads = 0 if k is None else k.shape[1]
    max_positions, rotary_size = table.shape
    # In place and without a norm, the elements that do not rotate need not be touched.
    rest = head_size - rotary_size if cached or weights[0] is not None else 0
    # With a processor to itself, a token is bound by latency, and more threads shorten it. They also reorder a norm.
    per_thread = 8 if tokens <= device_of(q).processors and not batch_invariant else 32
    launch(
        _rope_kernel,
        (tokens,),
        warps=warps_for(max(q_heads, k_heads, 1) * (rotary_size + rest), per_thread),
        q=strided(q),
        k=strided(k),
        q_weight=strided(weights[0]),
        k_weight=strided(weights[1]),
        positions=strided(positions),
        table=strided(table),
        max_positions=max_positions,
        eps=eps,
        Q_HEADS=q_heads,
        K_HEADS=k_heads,
        OFFSET=offset,
        PAIRS=rotary_size // 2,
        REST=rest,
        INTERLEAVED=interleaved,
        INVERSE=inverse,
        **(cached or in_place),
    )


@triton.jit(do_not_specialize=["max_positions", "pages"])
def _rope_kernel(
    q: Strided,
    k: Strided | None,
    v: Strided | None,
    q_weight: Strided | None,
    k_weight: Strided | None,
    positions: Strided,
    table: Strided,
    slots: Strided | None,
    q_out: Strided,
    k_cache: Strided | None,
    v_cache: Strided | None,
    k_scale: Strided | None,
    v_scale: Strided | None,
    k_scale_cache: Strided | None,
    v_scale_cache: Strided | None,
    max_positions: int,
    pages: int,
    eps: float,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    OFFSET: tl.constexpr,
    PAIRS: tl.constexpr,
    REST: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    INVERSE: tl.constexpr,
    ENCODING: tl.constexpr,
    SWIZZLED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Without `slots`, `k_cache` is `k` itself or has its shape."""
    SIZE: tl.constexpr = 2 * PAIRS + REST
    token = tl.program_id(0)
    q_head, k_head = padded_range(Q_HEADS)[:, None], padded_range(K_HEADS)[:, None]
    q_inside, k_inside = q_head < Q_HEADS, k_head < K_HEADS
    await_inputs(PDL)

    position = tl.load(at(positions, (token,)))
    k_row = (token,)
    cached = True
    if slots is not None:
        k_row, cached = locate_slot(slots, token, pages, PAGE_SIZE)
        column = padded_range(SIZE)[None, :]
        values = load_token(v, (token, k_head, column), k_inside & (column < SIZE), ENCODING)
    key_scale = None if k_scale is None else load_scale(k_scale, k_head, K_HEADS)
    value_scale = None if v_scale is None else load_scale(v_scale, k_head, K_HEADS)
    queries = load_heads(q, (token, q_head), q_inside, OFFSET, PAIRS, REST, INTERLEAVED)
    if k is not None:
        keys = load_heads(k, (token, k_head), k_inside, OFFSET, PAIRS, REST, INTERLEAVED)
    if q_weight is not None:
        q_gains = load_heads(q_weight, (), q_inside, 0, PAIRS, REST, INTERLEAVED)
        k_gains = load_heads(k_weight, (), k_inside, 0, PAIRS, REST, INTERLEAVED)

    position = tl.minimum(tl.maximum(position, 0), max_positions - 1)
    q_angles = load_heads(table, (position,), q_inside, 0, PAIRS, 0, False)
    k_angles = load_heads(table, (position,), k_inside, 0, PAIRS, 0, False)
    if q_weight is not None:
        queries = normalize(queries, q_gains, eps, PAIRS, REST)
        keys = normalize(keys, k_gains, eps, PAIRS, REST)

    store_heads(q_out, (token, q_head), rotate(queries, q_angles, INVERSE), q_inside, OFFSET, PAIRS, REST, INTERLEAVED)
    k_rows, wanted = k_row + (k_head,), k_inside & cached
    if ENCODING.kind == "nvfp4":
        whole = _rotate_whole(k, k_weight, table, (token, k_head), position, k_inside, eps, PAIRS, SIZE, INTERLEAVED)
        store_token(k_cache, k_scale_cache, k_rows, whole, key_scale, wanted, SIZE, ENCODING, False)
    elif k is not None:
        keys = rotate(keys, k_angles, INVERSE)
        if ENCODING.kind != "float":
            pieces = keys if REST else (keys[0], keys[1])
            keys, scales = encoded([piece.to(k.base.dtype.element_ty) for piece in pieces], key_scale, ENCODING)
            store_scales(k_scale_cache, k_rows, scales, wanted, SIZE, ENCODING, False)
        store_heads(k_cache, k_rows, keys, wanted, OFFSET, PAIRS, REST, INTERLEAVED)
    if slots is not None:
        store_token(v_cache, v_scale_cache, k_rows, values, value_scale, wanted, SIZE, ENCODING, SWIZZLED)


@triton.jit
def _rotate_whole(
    array: Strided,
    weight: Strided | None,
    table: Strided,
    rows: tl.tuple,
    position: tl.tensor,
    inside: tl.tensor,
    eps: float,
    PAIRS: tl.constexpr,
    SIZE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    """Heads normed, rotated and rounded in one tile, as NVFP4's groups need. Each column reads its partner itself."""
    column = padded_range(SIZE)[None, :]
    pair = column // 2 if INTERLEAVED else column % PAIRS
    first = 2 * pair if INTERLEAVED else pair
    second = first + (1 if INTERLEAVED else PAIRS)
    turns = column < 2 * PAIRS
    own = _load_columns(array, rows, inside, 0, SIZE)
    x = tl.load(at(array, rows + (first,)), inside & turns, 0.0).to(tl.float32)
    y = tl.load(at(array, rows + (second,)), inside & turns, 0.0).to(tl.float32)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) * (1 / SIZE) + eps)
        own = own * scale * _load_columns(weight, (), inside, 0, SIZE)
        x = x * scale * tl.load(at(weight, (first,)), turns, 0.0).to(tl.float32)
        y = y * scale * tl.load(at(weight, (second,)), turns, 0.0).to(tl.float32)
    cos = tl.load(at(table, (position, pair)), turns, 0.0).to(tl.float32)
    sin = tl.load(at(table, (position, PAIRS + pair)), turns, 0.0).to(tl.float32)
    rotated = tl.where(column == first, x * cos - y * sin, y * cos + x * sin)
    return tl.where(turns, rotated, own).to(array.base.dtype.element_ty)


@triton.jit
def normalize(heads: tl.tuple, gains: tl.tuple, eps: float, PAIRS: tl.constexpr, REST: tl.constexpr) -> tl.tuple:
    first, second, rest = heads
    square = tl.sum(first * first + second * second, 1, keep_dims=True)
    if REST:
        square += tl.sum(rest * rest, 1, keep_dims=True)
    scale = tl.rsqrt(square * (1 / (2 * PAIRS + REST)) + eps)
    return first * scale * gains[0], second * scale * gains[1], rest * scale * gains[2]


@triton.jit
def rotate(heads: tl.tuple, angles: tl.tuple, INVERSE: tl.constexpr) -> tl.tuple:
    first, second, rest = heads
    cos, sin, _ = angles
    if INVERSE:
        sin = -sin
    return first * cos - second * sin, second * cos + first * sin, rest


@triton.jit
def load_heads(
    array: Strided,
    rows: tl.tuple,
    inside: tl.tensor,
    OFFSET: tl.constexpr,
    PAIRS: tl.constexpr,
    REST: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tuple:
    """Three float32 tiles: the pairs' first elements, their second elements, and the `REST` that does not rotate."""
    if INTERLEAVED:
        both = _load_columns(array, rows, inside, OFFSET, 2 * PAIRS)
        first, second = tl.split(tl.reshape(both, (both.shape[0], both.shape[1] // 2, 2)))
    else:
        first = _load_columns(array, rows, inside, OFFSET, PAIRS)
        second = _load_columns(array, rows, inside, OFFSET + PAIRS, PAIRS)
    rest = 0.0
    if REST:
        rest = _load_columns(array, rows, inside, 2 * PAIRS, REST)
    return first, second, rest


@triton.jit
def store_heads(
    array: Strided,
    rows: tl.tuple,
    heads: tl.tuple,
    inside: tl.tensor,
    OFFSET: tl.constexpr,
    PAIRS: tl.constexpr,
    REST: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    first, second = heads[0], heads[1]
    if INTERLEAVED:
        _store_columns(array, rows, tl.interleave(first, second), inside, OFFSET, 2 * PAIRS)
    else:
        _store_columns(array, rows, first, inside, OFFSET, PAIRS)
        _store_columns(array, rows, second, inside, OFFSET + PAIRS, PAIRS)
    if REST:
        _store_columns(array, rows, heads[2], inside, 2 * PAIRS, REST)


@triton.jit
def _load_columns(
    array: Strided, rows: tl.tuple, inside: tl.tensor, START: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    column = padded_range(SIZE)[None, :]
    pointers, mask = tl.broadcast(at(array, rows + (START + column,)), inside & (column < SIZE))
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def _store_columns(
    array: Strided, rows: tl.tuple, tile: tl.tensor, inside: tl.tensor, START: tl.constexpr, SIZE: tl.constexpr
) -> None:
    column = padded_range(SIZE)[None, :]
    tl.store(at(array, rows + (START + column,)), tile, inside & (column < SIZE))
