"""The contract of attention."""

from .cache import Layout, expect_caches
from .checks import FLOATS, Array, Result, Results, dtype_name, expect, expect_number, output

MIN_HEAD_SIZE, MAX_HEAD_SIZE = 16, 256
PAGE_MULTIPLE = 16


def paged_attention(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    block_table: Array,
    query_starts: Array,
    kv_lengths: Array,
    *,
    scale: float | None = None,
    layout: Layout = "NHD",
    return_lse: bool = False,
    out: Array | None = None,
) -> Results:
    """Causal attention of a ragged batch over a paged cache. Decodes and prefill chunks mix in any order.

    A sequence's queries are its last tokens: with `n` queries and `length` keys, query `i` sees the keys up to
    `length - n + i`. The cache must already hold them. Unused cache rows and table entries may hold anything.

    Args:
        q: float `[tokens, q_heads, head_size]`, the sequences end to end. `q_heads` is a multiple of the cache's
            heads, and `head_size` is from 16 to 256.
        k_cache: as in `write_cache`, with a page size that is a multiple of 16.
        v_cache: like `k_cache`.
        block_table: int32 `[sequences, max_pages]`, each sequence's pages in order.
        query_starts: int32 `[sequences + 1]`, rising from 0: sequence `s` owns rows `query_starts[s]` up to
            `query_starts[s + 1]`. Rows from the last entry on are padding.
        kv_lengths: int32 `[sequences]`, the keys of each sequence, its new tokens included.
        scale: multiplies the scores. None means `head_size ** -0.5`.
        layout: as in `write_cache`.
        return_lse: also return the natural log of each softmax's denominator.
        out: overwritten with the result, except for its padding rows.

    Returns:
        An array like `q`, or `(that, lse)` with `lse` float32 `[q_heads, tokens]`. A query that sees no key gives 0
        and -inf, and so does a padding row. Sums are float32; the weights are rounded to the dtype of `q` before they
        meet the values.
    """
    tokens, q_heads, head_size = expect("q", q, ("tokens", "q_heads", "head_size"), FLOATS)
    if not MIN_HEAD_SIZE <= head_size <= MAX_HEAD_SIZE:
        raise ValueError(f"q must have a head size from {MIN_HEAD_SIZE} to {MAX_HEAD_SIZE}, got {head_size}")
    cache = expect_caches(k_cache, v_cache, layout, head_size, dtype_name(q))
    if cache.page_size % PAGE_MULTIPLE:
        raise ValueError(
            f"k_cache must have pages of a multiple of {PAGE_MULTIPLE} tokens, got {cache.page_size} in layout {layout}"
        )
    if q_heads == 0 or q_heads % cache.heads:
        raise ValueError(f"q must have a multiple of the cache's {cache.heads} heads, got {q_heads}")
    sequences, _ = expect("block_table", block_table, ("sequences", "max_pages"), ("int32",))
    expect("query_starts", query_starts, (sequences + 1,), ("int32",))
    expect("kv_lengths", kv_lengths, (sequences,), ("int32",))
    if scale is not None:
        expect_number("scale", scale)
    attended = output(out, (tokens, q_heads, head_size), dtype_name(q))
    return (attended, Result((q_heads, tokens), "float32")) if return_lse else (attended,)
