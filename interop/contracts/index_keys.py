"""Contracts of the indexer's keys: their cache, and the logits by which a query ranks them.

The indexer has several query heads and one key for each token, all of `size` values, a multiple of 16 up to 256. Its
cache is either float `[pages, page_size, size]`, or uint8 `[pages, page_size, size + 4 * groups]`. A page of the second
kind holds all its keys' e4m3 codes, and then a float32 scale for each group of each key.
"""

from typing import Literal, get_args

from ..formats import FP8
from .checks import (
    FLOATS,
    INDICES,
    Array,
    Results,
    dtype_name,
    expect,
    expect_choice,
    expect_count,
    expect_number,
    output,
    updated,
)
from .rope import expect_angles

type ScaleFormat = Literal["power_of_two", "unrounded", "exponent"]

SIZE_MULTIPLE, MAX_SIZE, MAX_HEADS = 16, 256, 128
# Keys and columns stay within int32 with a block added.
MAX_KEYS = 2**30


def write_index_keys(
    k: Array,
    cache: Array,
    slots: Array,
    *,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-6,
    positions: Array | None = None,
    table: Array | None = None,
    scale_format: ScaleFormat = "power_of_two",
) -> Results:
    """Store the indexer's keys, perhaps after a LayerNorm and a rotation, in one launch.

    A group's scale is `max(amax, 1e-4) / 448`, and a code is the nearest to `x / scale`.

    Args:
        k: float `[tokens, size]`.
        cache: in the dtype of `k`, or uint8 with groups of a multiple of 16 values. The addressed rows are overwritten.
        slots: int `[tokens]`, each `page * page_size + row`. One outside the cache writes nothing.
        weight: any float dtype, `[size]`. With it, a key is first brought to mean 0 and variance 1, and scaled by it.
        bias: any float dtype, `[size]`, added after `weight`.
        eps: added to the variance.
        positions: as in `apply_rope`, given together with `table`.
        table: as in `apply_rope`. A key's first `rotary_size` values are rotated, `i` with `i + rotary_size / 2`.
        scale_format: "power_of_two" rounds a scale up to one, and "unrounded" does not. "exponent" stores the power's
            exponent byte four times, for Blackwell's tensor cores; `paged_index_logits` cannot read that.

    Returns:
        `cache`. Keys are computed in float32, and rounded to the dtype of `k` once, before they are encoded.
    """
    tokens, size = expect("k", k, ("tokens", "size"), FLOATS)
    _expect_size("k", size)
    _expect_cache(cache, size, (dtype_name(k), "uint8"))
    expect("slots", slots, (tokens,), INDICES)
    if weight is not None or bias is not None:
        expect("weight", weight, (size,), FLOATS)
    if bias is not None:
        expect("bias", bias, (size,), FLOATS)
    expect_number("eps", eps, minimum=0)
    if positions is not None or table is not None:
        expect_angles(positions, table, tokens, size)
    expect_choice("scale_format", scale_format, get_args(ScaleFormat.__value__))
    return (updated("cache", cache),)


def gather_index_keys(cache: Array, block_table: Array, key_starts: Array, k: Array, k_scale: Array) -> Results:
    """Copy each sequence's codes and scales to adjacent rows, bit for bit, as `index_logits` takes them.

    Args:
        cache: uint8.
        block_table: int32 `[sequences, max_pages]`, each sequence's pages in order.
        key_starts: int32 `[sequences + 1]`, rising: sequence `s` owns rows `key_starts[s]` up to `key_starts[s + 1]`.
        k: float8_e4m3fn `[rows, size]`. A row is overwritten if a sequence owns it and the table reaches its key.
        k_scale: float32 `[rows, groups]`, likewise.

    Returns:
        `(k, k_scale)`.
    """
    rows, size = expect("k", k, ("rows", "size"), (FP8,))
    _expect_size("k", size)
    expect("k_scale", k_scale, (rows, _expect_cache(cache, size, ("uint8",))), ("float32",))
    sequences, _ = expect("block_table", block_table, ("sequences", "max_pages"), ("int32",))
    expect("key_starts", key_starts, (sequences + 1,), ("int32",))
    return updated("k", k), updated("k_scale", k_scale)


def index_logits(
    q: Array,
    k: Array,
    weights: Array,
    starts: Array,
    ends: Array,
    *,
    q_scale: Array | None = None,
    k_scale: Array | None = None,
    scale: float = 1.0,
    fill: bool = True,
    out: Array | None = None,
) -> Results:
    """Score a window of keys for each token: `scale * sum over heads of weight * max(0, query . key)`.

    Args:
        q: float or float8_e4m3fn `[tokens, heads, size]`, with up to 128 heads.
        k: `[keys, size]`, in the dtype of `q` or float8_e4m3fn. Keys outside a window may hold anything.
        weights: float `[tokens, heads]`, of either sign.
        starts: int `[tokens]`, each window's first key.
        ends: int `[tokens]`, the key past each window. A window is cut to the keys that exist.
        q_scale: float32 `[tokens, heads]`, the positive scale of each query.
        k_scale: float32 `[keys]`, the positive scale of each key.
        scale: multiplies the result.
        fill: store -inf outside the windows. Without it, those columns keep what `out` held, or are unspecified, and
            the time follows the windows alone.
        out: a buffer for the result.

    Returns:
        float32 `[tokens, keys]`. Sums are float32, except that Hopper keeps about 14 bits of a product of fp8 by fp8.
    """
    tokens, size = _expect_queries(q, weights, q_scale, scale)
    keys, _ = expect("k", k, ("keys", size), (*dict.fromkeys((dtype_name(q), FP8)),))
    expect("starts", starts, (tokens,), INDICES)
    expect("ends", ends, (tokens,), INDICES)
    if k_scale is not None:
        expect("k_scale", k_scale, (keys,), ("float32",))
    return (output(out, (tokens, keys), "float32"),)


def paged_index_logits(
    q: Array,
    cache: Array,
    weights: Array,
    block_table: Array,
    query_starts: Array | None,
    kv_lengths: Array,
    *,
    columns: int | None = None,
    q_scale: Array | None = None,
    scale: float = 1.0,
    fill: bool = True,
    out: Array | None = None,
) -> Results:
    """`index_logits` of a ragged batch over a paged cache. A token's window is its sequence up to and with itself.

    The cache must already hold the new tokens. Its rows and table entries past a sequence's end may hold anything.

    Args:
        q: as in `index_logits`, the sequences end to end.
        cache: uint8 with one group, or in the dtype of float queries.
        weights: as in `index_logits`.
        block_table: as in `paged_attention`.
        query_starts: as in `paged_attention`. A padding row's window is empty. None gives every sequence the same
            number of tokens.
        kv_lengths: as in `paged_attention`.
        columns: the result's width. None is `max_pages * page_size`. A window is cut to both.
        q_scale: as in `index_logits`.
        scale: as in `index_logits`.
        fill: as in `index_logits`.
        out: a buffer for the result.

    Returns:
        float32 `[tokens, columns]`, by position in the token's sequence.
    """
    tokens, size = _expect_queries(q, weights, q_scale, scale)
    if _expect_cache(cache, size, ("uint8",) if dtype_name(q) == FP8 else (dtype_name(q), "uint8")) > 1:
        raise ValueError(f"cache must have one scale for each key, in rows of {size + 4} bytes, got {cache.shape[2]}")
    sequences, max_pages = expect("block_table", block_table, ("sequences", "max_pages"), ("int32",))
    if query_starts is not None:
        expect("query_starts", query_starts, (sequences + 1,), ("int32",))
    elif tokens and (not sequences or tokens % sequences):
        raise ValueError(f"without query_starts, the {sequences} sequences must divide the tokens, got {tokens}")
    expect("kv_lengths", kv_lengths, (sequences,), ("int32",))
    columns = max_pages * cache.shape[1] if columns is None else columns
    expect_count("columns", columns)
    if columns > MAX_KEYS:
        raise ValueError(f"columns must be at most {MAX_KEYS}, got {columns}")
    return (output(out, (tokens, columns), "float32"),)


def groups_of(cache: Array, size: int) -> int:
    """How many scales each key of a cache has."""
    return (cache.shape[2] - size) // 4


def _expect_size(name: str, size: int) -> None:
    if size % SIZE_MULTIPLE or not 0 < size <= MAX_SIZE:
        raise ValueError(f"{name} must have a size that is a multiple of {SIZE_MULTIPLE} up to {MAX_SIZE}, got {size}")


def _expect_cache(cache: Array, size: int, dtypes: tuple[str, ...]) -> int:
    """Returns its groups."""
    pages, page_size, width = expect("cache", cache, ("pages", "page_size", "width"), dtypes)
    if not pages or not page_size:
        raise ValueError(f"cache must have at least one slot, got shape {list(cache.shape)}")
    if dtype_name(cache) != "uint8":
        expect("cache", cache, (pages, page_size, size), dtypes)
        return 0
    groups = groups_of(cache, size)
    if groups < 1 or width % 4 or size % (SIZE_MULTIPLE * groups):
        raise ValueError(
            f"cache must have rows of {size} codes, and 4 bytes for each group of a multiple of 16, got {width} bytes"
        )
    return groups


def _expect_queries(q: Array, weights: Array, q_scale: Array | None, scale: float) -> tuple[int, int]:
    tokens, heads, size = expect("q", q, ("tokens", "heads", "size"), (*FLOATS, FP8))
    _expect_size("q", size)
    if not 1 <= heads <= MAX_HEADS:
        raise ValueError(f"q must have 1 to {MAX_HEADS} heads, got {heads}")
    expect("weights", weights, (tokens, heads), FLOATS)
    if q_scale is not None:
        expect("q_scale", q_scale, (tokens, heads), ("float32",))
    expect_number("scale", scale)
    return tokens, size


OPS = (write_index_keys, gather_index_keys, index_logits, paged_index_logits)
