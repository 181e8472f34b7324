"""The one kernel of the three ops. An argument that is None leaves its step out."""

import triton
import triton.language as tl

from ..cache.codes import encoded
from ..cache.slots import load_scale, load_token, locate_slot, store_scales, store_token
from ..runtime import Strided
from ..tiles import at, await_inputs, padded_range
from .rotation import load_angles, load_heads, normalize, rotate, rotate_whole, store_heads


@triton.jit(do_not_specialize=["max_positions", "pages"])
def rope_kernel(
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
    q_angles = load_angles(table, position, q_inside, PAIRS, INTERLEAVED)
    k_angles = load_angles(table, position, k_inside, PAIRS, INTERLEAVED)
    if q_weight is not None:
        queries = normalize(queries, q_gains, eps, PAIRS, REST)
        keys = normalize(keys, k_gains, eps, PAIRS, REST)

    store_heads(q_out, (token, q_head), rotate(queries, q_angles, INVERSE), q_inside, OFFSET, PAIRS, REST, INTERLEAVED)
    k_rows, wanted = k_row + (k_head,), k_inside & cached
    if ENCODING.kind == "nvfp4":
        whole = rotate_whole(k, k_weight, table, (token, k_head), position, k_inside, eps, PAIRS, SIZE, INTERLEAVED)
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
