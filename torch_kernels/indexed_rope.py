"""The fused insert beside an indexer. A program takes some of a token's queries, or else all its other heads."""

from typing import Any

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from ..interop.contracts import indexed_rope as contracts
from ..interop.contracts.cache import SWIZZLE_ROWS
from ..interop.replay import replayed
from .cache.codes import GROUP, Encoding, as_operand, fp8, without_nan
from .cache.slots import locate_slot
from .latent_cache.records import e4m3_on
from .quantization.codes import divided, minifloat, quotient
from .rope.rotation import load_angles, load_heads, normalize, rotate, store_heads
from .runtime import Strided, device_of, launch, strided, torch_op
from .tiles import at, await_inputs, columns, padded_range

__all__ = ["indexed_rope_and_cache"]

_LEAST_AMAX, _LEAST_SCALE = tl.constexpr(contracts.LEAST_AMAX), tl.constexpr(contracts.LEAST_SCALE)
_SWIZZLE_ROWS = tl.constexpr(SWIZZLE_ROWS)
_WARPS = 2
# A program's queries: few while latency counts, and more once the card is full.
_SHORT_TILE, _LONG_TILE = 1024, 2048


@replayed
def indexed_rope_and_cache(
    qkv: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    positions: Tensor,
    table: Tensor,
    *,
    q_heads: int,
    kv_heads: int,
    index_q_weight: Tensor | None = None,
    index_k_weight: Tensor | None = None,
    eps: float = 1e-6,
    zero_centered: bool = False,
    slots: Tensor | None = None,
    index_slots: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    q_scale: float = 1.0,
    round_keys: bool = False,
    out_q: Tensor | None = None,
    out_q_fp8: Tensor | None = None,
    out_index_q: Tensor | None = None,
    kv_cache: Tensor | None = None,
    index_cache: Tensor | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """Norm and rotate float `qkv` `[tokens, heads, head_size]` in place, overwriting the buffers that are given."""
    contracts.indexed_rope_and_cache(
        qkv, q_weight, k_weight, positions, table, q_heads=q_heads, kv_heads=kv_heads, index_q_weight=index_q_weight,
        index_k_weight=index_k_weight, eps=eps, zero_centered=zero_centered, slots=slots, index_slots=index_slots,
        k_scale=k_scale, v_scale=v_scale, q_scale=q_scale, round_keys=round_keys, out_q=out_q, out_q_fp8=out_q_fp8,
        out_index_q=out_index_q, kv_cache=kv_cache, index_cache=index_cache,
    )  # fmt: skip
    buffers = (out_q, out_q_fp8, out_index_q, kv_cache, index_cache)
    _indexed_rope_and_cache(
        qkv, q_weight, k_weight, index_q_weight, index_k_weight, positions, table, slots, index_slots, k_scale, v_scale,
        *buffers, q_heads, kv_heads, eps, zero_centered, q_scale, round_keys,
    )  # fmt: skip
    given = [buffer for buffer in buffers if buffer is not None]
    return (qkv, *given) if given else qkv


@torch_op("qkv", "out_q", "out_q_fp8", "out_index_q", "kv_cache", "index_cache")
def _indexed_rope_and_cache(
    qkv: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    index_q_weight: Tensor | None,
    index_k_weight: Tensor | None,
    positions: Tensor,
    table: Tensor,
    slots: Tensor | None,
    index_slots: Tensor | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    out_q: Tensor | None,
    out_q_fp8: Tensor | None,
    out_index_q: Tensor | None,
    kv_cache: Tensor | None,
    index_cache: Tensor | None,
    q_heads: int,
    kv_heads: int,
    eps: float,
    zero_centered: bool,
    q_scale: float,
    round_keys: bool,
) -> None:
    tokens, heads, size = qkv.shape
    sections = contracts.Sections.of(heads, q_heads, kv_heads, index_q_weight is not None)
    q, k, v, index_q, index_k = (qkv[:, each.start : each.stop] if each else None for each in sections)
    tile = _SHORT_TILE if tokens <= device_of(qkv).processors else _LONG_TILE
    rows = min(max(tile // triton.next_power_of_2(size), 1), triton.next_power_of_2(q_heads))
    arrays = {
        "q": q, "k": k, "v": v, "index_q": index_q, "index_k": index_k, "q_weight": q_weight, "k_weight": k_weight,
        "index_q_weight": index_q_weight, "index_k_weight": index_k_weight, "positions": positions, "table": table,
        "slots": slots, "index_slots": index_slots, "out_q_fp8": out_q_fp8, "kv_cache": kv_cache,
        "out_q": q if out_q is None and out_q_fp8 is None else out_q,
        "out_index_q": index_q if out_index_q is None else out_index_q,
        "index_cache": None if index_cache is None else index_cache[:, :, None],
    }  # fmt: skip
    operands: dict[str, Any] = {name: a if a is None else strided(as_operand(a)) for name, a in arrays.items()}
    launch(
        _indexed_rope_kernel,
        (tokens * (triton.cdiv(q_heads, rows) + 1),),
        warps=_WARPS,
        **operands,
        k_scale=k_scale,
        v_scale=v_scale,
        max_positions=len(table),
        pages=0 if kv_cache is None else len(kv_cache),
        index_pages=0 if index_cache is None else len(index_cache),
        eps=eps,
        q_factor=float(1 / np.float32(q_scale)),
        Q_HEADS=q_heads,
        KV_HEADS=kv_heads,
        INDEX_HEADS=len(sections.index_q),
        ROWS=rows,
        PAIRS=table.shape[1] // 2,
        REST=size - table.shape[1],
        PAGE_SIZE=1 if kv_cache is None else kv_cache.shape[2],
        INDEX_PAGE_SIZE=1 if index_cache is None else index_cache.shape[1],
        ZERO_CENTERED=zero_centered,
        ROUND_KEYS=round_keys,
        ENCODING=Encoding() if kv_cache is None else Encoding.of(kv_cache),
        E4M3=e4m3_on(qkv),
    )


@triton.jit(do_not_specialize=["max_positions", "pages", "index_pages"])
def _indexed_rope_kernel(
    q: Strided,
    k: Strided,
    v: Strided,
    index_q: Strided | None,
    index_k: Strided | None,
    q_weight: Strided,
    k_weight: Strided,
    index_q_weight: Strided | None,
    index_k_weight: Strided | None,
    positions: Strided,
    table: Strided,
    slots: Strided | None,
    index_slots: Strided | None,
    k_scale: tl.tensor | None,
    v_scale: tl.tensor | None,
    out_q: Strided | None,
    out_q_fp8: Strided | None,
    out_index_q: Strided | None,
    kv_cache: Strided | None,
    index_cache: Strided | None,
    max_positions: int,
    pages: int,
    index_pages: int,
    eps: float,
    q_factor: float,
    Q_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    INDEX_HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    PAIRS: tl.constexpr,
    REST: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    INDEX_PAGE_SIZE: tl.constexpr,
    ZERO_CENTERED: tl.constexpr,
    ROUND_KEYS: tl.constexpr,
    ENCODING: tl.constexpr,
    E4M3: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = q.base.dtype.element_ty
    SIZE: tl.constexpr = 2 * PAIRS + REST
    PARTS: tl.constexpr = (Q_HEADS + ROWS - 1) // ROWS + 1
    token, part = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS
    await_inputs(PDL)

    position = tl.load(at(positions, (token,)))
    if part > 0:
        q_head = (part - 1) * ROWS + tl.arange(0, ROWS)[:, None]
        q_rows, q_inside = (token, q_head), q_head < Q_HEADS
        loaded = _load(q, q_weight, q_rows, q_inside, PAIRS, REST)
        queries = _turned(loaded, table, position, max_positions, q_inside, eps, PAIRS, REST, ZERO_CENTERED)
        if out_q is not None:
            _store(out_q, q_rows, queries, q_inside, PAIRS, REST, E4M3)
        if out_q_fp8 is not None:
            scaled = [piece * q_factor for piece in _rounded(queries, DTYPE)]
            _store(out_q_fp8, q_rows, scaled, q_inside, PAIRS, REST, E4M3)
        return

    # Every load comes before the first store, which the compiler would not move it past.
    head, column = padded_range(KV_HEADS)[:, None], columns(SIZE)
    rows, inside = (token, head), head < KV_HEADS
    keys = _load(k, k_weight, rows, inside, PAIRS, REST)
    if kv_cache is not None:
        slot, cached = locate_slot(slots, token, pages, PAGE_SIZE)
        values = tl.load(at(v, rows + (column,)), inside & (column < SIZE), 0.0)
    if index_cache is not None:
        index_slot, index_cached = locate_slot(index_slots, token, index_pages, INDEX_PAGE_SIZE)
    if index_q is not None:
        index_head, only = padded_range(INDEX_HEADS)[:, None], tl.arange(0, 1)[:, None]
        indexes = index_head < INDEX_HEADS
        index_queries = _load(index_q, index_q_weight, (token, index_head), indexes, PAIRS, REST)
        index_key = _load(index_k, index_k_weight, (token, only), only == 0, PAIRS, REST)
        index_queries = _turned(index_queries, table, position, max_positions, indexes, eps, PAIRS, REST, ZERO_CENTERED)
        index_key = _turned(index_key, table, position, max_positions, only == 0, eps, PAIRS, REST, ZERO_CENTERED)
    keys = _turned(keys, table, position, max_positions, inside, eps, PAIRS, REST, ZERO_CENTERED)

    tl.debug_barrier()  # Two warps may have loaded the same element.
    _store(k, rows, keys, inside, PAIRS, REST, E4M3)
    if index_q is not None:
        _store(out_index_q, (token, index_head), _rounded(index_queries, DTYPE), indexes, PAIRS, REST, E4M3)
        _store(index_k, (token, only), index_key, only == 0, PAIRS, REST, E4M3)
    if index_cache is not None:
        _store(index_cache, index_slot + (only,), index_key, (only == 0) & index_cached, PAIRS, REST, E4M3)
    if ENCODING.kind == "nvfp4":
        keys, slab, inverse = _rounded(keys, DTYPE), (slot[0], 2 * head), divided(1.0, tl.load(k_scale))
        for i in tl.static_range(3 if REST else 2):
            _store_nvfp4(
                kv_cache, slab, slot[1], inside & cached, keys[i], inverse, i * PAIRS, REST if i == 2 else PAIRS, SIZE,
                PAGE_SIZE, False,
            )  # fmt: skip
        slab, inverse = (slot[0], 2 * head + 1), divided(1.0, tl.load(v_scale))
        _store_nvfp4(kv_cache, slab, slot[1], inside & cached, values, inverse, 0, SIZE, SIZE, PAGE_SIZE, True)
    elif kv_cache is not None:
        places, keys = (slot[0], head, slot[1]), _rounded(keys, DTYPE) if ROUND_KEYS else keys
        _store(kv_cache, places, keys, inside & cached, PAIRS, REST, ENCODING)
        codes = values if ENCODING.kind == "float" else fp8(values.to(tl.float32), None, ENCODING)
        tl.store(at(kv_cache, places + (SIZE + column,)), codes, inside & cached & (column < SIZE))


@triton.jit
def _load(
    heads: Strided, weight: Strided, rows: tl.tuple, inside: tl.tensor, PAIRS: tl.constexpr, REST: tl.constexpr
) -> tl.tuple:
    return load_heads(heads, rows, inside, 0, PAIRS, REST, False), load_heads(weight, (), inside, 0, PAIRS, REST, False)


@triton.jit
def _turned(
    loaded: tl.tuple,
    table: Strided,
    position: tl.tensor,
    max_positions: int,
    inside: tl.tensor,
    eps: float,
    PAIRS: tl.constexpr,
    REST: tl.constexpr,
    ZERO_CENTERED: tl.constexpr,
) -> tl.tuple:
    angles = load_angles(table, tl.minimum(tl.maximum(position, 0), max_positions - 1), inside, PAIRS, False)
    gains = [gain + ZERO_CENTERED for gain in loaded[1]]
    return rotate(normalize(loaded[0], gains, eps, PAIRS, REST), angles, False)


@triton.jit
def _rounded(heads: tl.tuple, DTYPE: tl.constexpr) -> tl.tuple:
    return [piece.to(DTYPE).to(tl.float32) for piece in heads]


@triton.jit
def _store(
    out: Strided,
    rows: tl.tuple,
    heads: tl.tuple,
    wanted: tl.tensor,
    PAIRS: tl.constexpr,
    REST: tl.constexpr,
    ENCODING: tl.constexpr,
) -> None:
    """Round heads into `out`, or encode them if it holds bytes."""
    if out.base.dtype.element_ty == tl.uint8:
        heads = [fp8(piece, None, ENCODING) for piece in heads]
    store_heads(out, rows, heads, wanted, 0, PAIRS, REST, False)


@triton.jit
def _store_nvfp4(
    cache: Strided,
    slab: tl.tuple,
    row: tl.tensor,
    wanted: tl.tensor,
    x: tl.tensor,
    inverse: tl.tensor,
    START: tl.constexpr,
    COLUMNS: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    SWIZZLED: tl.constexpr,
) -> None:
    """Encode `COLUMNS` of heads of `SIZE`, from `START` on."""
    groups = without_nan(x.to(tl.float32)).reshape(x.shape[0], x.shape[1] // GROUP, GROUP)
    amax = tl.maximum(tl.max(tl.abs(groups), 2, keep_dims=True), _LEAST_AMAX)
    scales, steps = minifloat(tl.clamp(inverse * divided(amax, 6.0), _LEAST_SCALE, 448.0), 3, -6)
    magnitudes = tl.minimum(tl.abs(groups) * inverse, 6 * 448.0)
    codes, _ = minifloat(tl.minimum(quotient(magnitudes, steps, divided(1.0, steps)), 6.0), 1, 0)
    codes = tl.where((groups < 0) & (codes > 0), codes | 8, codes)
    even, odd = tl.split(codes.reshape(x.shape[0], x.shape[1] // 2, 2))

    BYTES: tl.constexpr = SIZE // 2 + SIZE // GROUP
    column, group = columns(COLUMNS // 2), columns(COLUMNS // GROUP)
    byte = row * (SIZE // 2) + START // 2 + column
    tl.store(at(cache, slab + (byte // BYTES, byte % BYTES)), even | odd << 4, wanted & (column < COLUMNS // 2))
    line, place = row, START // GROUP + group
    if SWIZZLED:
        line, place = row - row % _SWIZZLE_ROWS, _SWIZZLE_ROWS * place + row % _SWIZZLE_ROWS
    byte = PAGE_SIZE * (SIZE // 2) + line * (SIZE // GROUP) + place
    wanted &= group < COLUMNS // GROUP
    tl.store(at(cache, slab + (byte // BYTES, byte % BYTES)), scales.reshape(x.shape[0], group.shape[1]), wanted)
