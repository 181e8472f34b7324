"""The contract of the fused insert for attention whose indexer shares its projection, as MiniMax-M3's does."""

from typing import NamedTuple

from ..formats import FP8
from .cache import FP8_E5M2, NVFP4_GROUP, SWIZZLE_ROWS
from .checks import (
    FLOATS,
    INDICES,
    Array,
    Results,
    dtype_name,
    expect,
    expect_count,
    expect_number,
    expect_one_number,
    updated,
)
from .rope import expect_angles

LEAST_AMAX, LEAST_SCALE = 1e-12, 2.0**-9


class Sections(NamedTuple):
    """Which heads of a packed projection are of each kind."""

    q: range
    k: range
    v: range
    index_q: range
    index_k: range

    @staticmethod
    def of(heads: int, q_heads: int, kv_heads: int, indexed: bool) -> "Sections":
        """Unless it is `indexed`, the heads after the values are of no kind."""
        v, rest = q_heads + kv_heads, q_heads + 2 * kv_heads
        index = (range(rest, heads - 1), range(heads - 1, heads)) if indexed else (range(0), range(0))
        return Sections(range(q_heads), range(q_heads, v), range(v, rest), *index)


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
) -> Results:
    """`qk_norm_rope` for a projection that also holds an indexer's heads, with both caches' writes in the same launch.

    Each query and key, the indexer's too, is RMS-normed with its own kind's weight, then rotated as NeoX pairs.

    An NVFP4 cache is uint8 `[pages, 2 * kv_heads, page_size, head_size * 9 / 16]`. Slab `2h` has head `h`'s keys and
    the next its values, each as all its codes and then all its e4m3 scales. Those of values are swizzled as in
    `write_cache`. With `x` rounded to the dtype of `qkv` and `r = 1 / scale`, 16 values have the scale `f` nearest to
    `max(r * (max(amax, 1e-12) / 6), 2 ** -9)`, and the codes nearest to `x * r / f`, with no negative zero.

    Args:
        qkv: float `[tokens, heads, head_size]`: queries, keys, values, then the indexer's queries and its one key.
            Keys of both kinds are overwritten, and so are queries that have no buffer of their own.
        q_weight: any float dtype, `[head_size]`.
        k_weight: likewise.
        positions: as in `apply_rope`.
        table: as in `apply_rope`. For NVFP4, its width must be a multiple of 32.
        q_heads: the number of query heads.
        kv_heads: the number of key heads, and of value heads.
        index_q_weight: like `q_weight`. Without it and `index_k_weight`, the heads after the values are left alone.
        index_k_weight: likewise.
        eps: added to each head's mean square.
        zero_centered: multiply by `1 + weight`.
        slots: as in `write_cache`, for `kv_cache`.
        index_slots: likewise, for `index_cache`.
        k_scale: one positive float32, which an NVFP4 cache needs. fp8 caches have none.
        v_scale: like `k_scale`.
        q_scale: `out_q_fp8` holds the nearest codes to the rounded queries times `1 / q_scale`.
        round_keys: round keys to the dtype of `qkv` before an fp8 `kv_cache` encodes them.
        out_q: `[tokens, q_heads, head_size]` in the dtype of `qkv`, overwritten with the queries.
        out_q_fp8: float8_e4m3fn of that shape, overwritten with their codes.
        out_index_q: overwritten with the indexer's rounded queries, in the dtype of `qkv` or as float8_e4m3fn.
        kv_cache: `[pages, kv_heads, page_size, 2 * head_size]`, a key then its value, in the dtype of `qkv`,
            float8_e4m3fn or float8_e5m2. Or NVFP4. The addressed rows are overwritten.
        index_cache: `[pages, page_size, head_size]` in the dtype of `qkv` or float8_e4m3fn, for the indexer's key.

    Returns:
        `qkv`, followed by those of the last five arguments that are given. Arithmetic is float32.
    """
    tokens, heads, size = expect("qkv", qkv, ("tokens", "heads", "head_size"), FLOATS)
    dtype, indexed = dtype_name(qkv), index_q_weight is not None or index_k_weight is not None
    expect_count("q_heads", q_heads)
    expect_count("kv_heads", kv_heads)
    if 0 in (q_heads, kv_heads) or heads < q_heads + 2 * kv_heads + 2 * indexed:
        kinds = f"{q_heads} queries, 2 x {kv_heads} keys and values" + (" and 2 of the indexer's" if indexed else "")
        raise ValueError(f"qkv must have at least {kinds}, and one of each, got {heads} heads")
    weights = {"q_weight": q_weight, "k_weight": k_weight}
    if indexed or out_index_q is not None or index_cache is not None:
        weights |= {"index_q_weight": index_q_weight, "index_k_weight": index_k_weight}
    for name, weight in weights.items():
        expect(name, weight, (size,), FLOATS)
    expect_number("eps", eps, minimum=0)
    expect_number("q_scale", q_scale, minimum=2.0**-126)
    expect_angles(positions, table, tokens, size)

    index_heads = len(Sections.of(heads, q_heads, kv_heads, indexed).index_q)
    buffers = {
        "out_q": (out_q, (tokens, q_heads, size), (dtype,)),
        "out_q_fp8": (out_q_fp8, (tokens, q_heads, size), (FP8,)),
        "out_index_q": (out_index_q, (tokens, index_heads, size), (dtype, FP8)),
        "kv_cache": (kv_cache, None, (dtype, FP8, FP8_E5M2, "uint8")),
        "index_cache": (index_cache, ("pages", "page_size", size), (dtype, FP8)),
    }
    results = [updated("qkv", qkv)]
    for name, (buffer, shape, dtypes) in buffers.items():
        if buffer is not None:
            expect(name, buffer, shape, dtypes)
            results.append(updated(name, buffer))
    for name, cache, places in (("slots", kv_cache, slots), ("index_slots", index_cache, index_slots)):
        if cache is not None:
            expect(name, places, (tokens,), INDICES)
            if 0 in cache.shape:
                raise ValueError(f"the cache of {name} must not be empty, got shape {list(cache.shape)}")
    if kv_cache is not None and dtype_name(kv_cache) == "uint8":
        _expect_nvfp4(kv_cache, k_scale, v_scale, kv_heads, size, table.shape[1])
    elif k_scale is not None or v_scale is not None:
        raise ValueError("k_scale and v_scale are for an NVFP4 kv_cache, and must otherwise be None")
    elif kv_cache is not None:
        expect("kv_cache", kv_cache, ("pages", kv_heads, "page_size", 2 * size), (dtype_name(kv_cache),))
    return tuple(results)


def _expect_nvfp4(cache: Array, k_scale: Array, v_scale: Array, heads: int, size: int, rotary_size: int) -> None:
    if size % NVFP4_GROUP or rotary_size % (2 * NVFP4_GROUP):
        raise ValueError(f"NVFP4 needs heads of a multiple of 16 and a table of 32, got {size} and {rotary_size}")
    page_size = expect("kv_cache", cache, ("pages", 2 * heads, "page_size", size * 9 // 16), ("uint8",))[2]
    if page_size % SWIZZLE_ROWS:
        raise ValueError(f"an NVFP4 kv_cache must have pages of a multiple of {SWIZZLE_ROWS} tokens, got {page_size}")
    expect_one_number("k_scale", k_scale)
    expect_one_number("v_scale", v_scale)


OPS = (indexed_rope_and_cache,)
