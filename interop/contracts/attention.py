"""The contracts of attention. Every option combines with every other.

A sequence's queries are its last tokens: with `n` queries and `length` keys, query `i` has position `length - n + i`.
A score is scaled, capped, and then biased. What a query sees is limited by `causal`, `window`, `lookahead` and
`chunk_size` together, and widened again by `kept_keys` and `prefix_ranges`.
"""

import dataclasses
import numbers
from typing import Any, NamedTuple

from ..formats import FP8
from .cache import FP8_E5M2, Layout, expect_caches, expect_scale, expect_scale_caches, head_size_of
from .checks import (
    FLOATS,
    Array,
    Result,
    Results,
    dtype_name,
    expect,
    expect_choice,
    expect_count,
    expect_number,
    expect_one_number,
    output,
)

MIN_HEAD_SIZE, MAX_HEAD_SIZE = 16, 512
PAGE_MULTIPLE = 16
# Positions plus or minus a span this long stay within int32.
MAX_SPAN = 2**30


class Tables(NamedTuple):
    """The options that are arrays, as `paged_attention` names them."""

    causal_sequences: Any = None
    kept_keys: Any = None
    prefix_ranges: Any = None
    alibi_slopes: Any = None
    sinks: Any = None
    q_scale: Any = None
    k_scale: Any = None
    v_scale: Any = None
    tree_bias: Any = None
    out_scale: Any = None
    k_scale_cache: Any = None
    v_scale_cache: Any = None

    @staticmethod
    def of(arguments: dict[str, Any]) -> "Tables":
        """Pick them from a call's arguments."""
        return Tables(*[arguments.get(name) for name in _TABLES])


@dataclasses.dataclass(frozen=True)
class Options:
    """The options that are compiled into a kernel, as `paged_attention` names them."""

    causal: bool
    window: int | None
    lookahead: int | None
    chunk_size: int | None
    chunk_lookback: int
    window_limits_ranges: bool
    soft_cap: float | None
    alibi_sqrt: bool
    swizzled_v_scales: bool
    layout: Layout

    @staticmethod
    def values_in(arguments: dict[str, Any]) -> list[Any]:
        """Pick them from a call's arguments, in order."""
        given = {"swizzled_v_scales": False, "layout": "NHD", **arguments}
        return [given[name] for name in _OPTIONS]

    @property
    def forgets(self) -> bool:
        """Whether early keys can be out of sight."""
        return self.window is not None or self.chunk_size is not None


_TABLES, _OPTIONS = Tables._fields, tuple(field.name for field in dataclasses.fields(Options))


def paged_attention(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    block_table: Array,
    query_starts: Array,
    kv_lengths: Array,
    *,
    scale: float | None = None,
    causal: bool = True,
    causal_sequences: Array | None = None,
    window: int | None = None,
    lookahead: int | None = None,
    chunk_size: int | None = None,
    chunk_lookback: int = 0,
    kept_keys: Array | None = None,
    prefix_ranges: Array | None = None,
    window_limits_ranges: bool = False,
    soft_cap: float | None = None,
    alibi_slopes: Array | None = None,
    alibi_sqrt: bool = False,
    tree_bias: Array | None = None,
    sinks: Array | None = None,
    q_scale: Array | None = None,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    k_scale_cache: Array | None = None,
    v_scale_cache: Array | None = None,
    swizzled_v_scales: bool = False,
    layout: Layout = "NHD",
    return_lse: bool = False,
    out_scale: Array | None = None,
    out_dtype: str | None = None,
    batch_invariant: bool = False,
    out: Array | None = None,
) -> Results:
    """Attention of a ragged batch over a paged cache. Decodes and prefill chunks mix in any order.

    The cache must already hold the new tokens. Cache rows and table entries may hold anything if they lie past a
    sequence's end, or behind all that its queries see. Such pages are not read.

    Args:
        q: float or float8_e4m3fn `[tokens, q_heads, head_size]`, the sequences end to end. `q_heads` is a multiple of
            the cache's heads, and `head_size` is from 16 to 512. fp8 queries need a quantized cache.
        k_cache: as in `write_cache`, with a page size that is a multiple of 16.
        v_cache: like `k_cache`, but its `value_size` may differ from `head_size`.
        block_table: int32 `[sequences, max_pages]`, each sequence's pages in order.
        query_starts: int32 `[sequences + 1]`, rising from 0: sequence `s` owns rows `query_starts[s]` up to
            `query_starts[s + 1]`. Rows from the last entry on are padding.
        kv_lengths: int32 `[sequences]`, the keys of each sequence, its new tokens included.
        scale: multiplies the scores. None means `head_size ** -0.5`.
        causal: hide the keys after a query's position. Without it, there may be more queries than keys, as in cross
            attention.
        causal_sequences: bool or int32 `[sequences]`, which replaces `causal` for each sequence.
        window: see back this many keys, counting the query's own. It is Hugging Face's `sliding_window`.
        lookahead: see at most this many later keys, where not causal. An encoder's window has `window - 1`.
        chunk_size: see back to the start of the query's chunk of this many positions.
        chunk_lookback: and this many chunks before it.
        kept_keys: int32 `[sequences]`. This many first keys never fall behind a window or chunk.
        prefix_ranges: int32 `[sequences, ranges, 2]`, the first and last position of each. The tokens of a range, such
            as an image's, all see one another. A range that does not end after its start is padding.
        window_limits_ranges: a range does not see back past `window`.
        soft_cap: replace each score by `soft_cap * tanh(score / soft_cap)`.
        alibi_slopes: float32 `[q_heads]` or `[sequences, q_heads]`. A score loses its slope times the key's distance.
        alibi_sqrt: it loses its slope times the root of the distance instead, and nothing for a later key.
        tree_bias: float32 `[nodes, nodes]`, added to the scores of a sequence's new tokens with one another, by query
            and key. -inf hides a key. A sequence with more than `nodes` queries gets none.
        sinks: float `[q_heads]`, one more score for each head, whose value is 0. It is not scaled, capped or biased.
        q_scale: float32 that broadcasts to `[sequences, kv_heads]`, the positive scale of fp8 queries. None is 1.
        k_scale: likewise, for a quantized `k_cache`.
        v_scale: likewise, for a quantized `v_cache`.
        k_scale_cache: as in `write_cache`.
        v_scale_cache: as in `write_cache`.
        swizzled_v_scales: as in `write_cache`.
        layout: as in `write_cache`.
        return_lse: also return the natural log of each softmax's denominator, the sink included.
        out_scale: float32 with one element. The result is multiplied by its reciprocal, and saturates to float8_e4m3fn.
        out_dtype: a float dtype for the result of fp8 queries. None means that of `out`, or else bfloat16.
        batch_invariant: a query's result has the same bits in any batch, as a decode or in any chunk of a prefill.
            Keys are then never split among programs, which is slower for a few long sequences.
        out: overwritten with the result, except for its padding rows.

    Returns:
        `[tokens, q_heads, value_size]` in the dtype of float queries, or `(that, lse)` with `lse` float32
        `[q_heads, tokens]`. A query that sees no key gives 0, and -inf or its sink. A padding row gives 0 and -inf.
        Sums are float32. The weights are rounded to the dtype of `q` before they meet the values, and so is a code
        times its entry in a scale cache; bfloat16 stands in for fp8. With 16-bit or fp8 queries, an fp8 cache with no
        scale cache is multiplied in float16.
    """
    _expect_queries(q)
    cache = expect_caches(k_cache, v_cache, layout, q.shape[-1], dtype_name(q))
    expect_scale_caches(k_cache, v_cache, k_scale_cache, v_scale_cache, layout, swizzled_v_scales)
    if cache.page_size % PAGE_MULTIPLE:
        raise ValueError(
            f"k_cache must have pages of a multiple of {PAGE_MULTIPLE} tokens, got {cache.page_size} in layout {layout}"
        )
    _expect_head_size("v_cache", head_size_of(v_cache))
    sequences, _ = expect("block_table", block_table, ("sequences", "max_pages"), ("int32",))
    expect("query_starts", query_starts, (sequences + 1,), ("int32",))
    expect("kv_lengths", kv_lengths, (sequences,), ("int32",))
    sight = (causal, window, lookahead, chunk_size, chunk_lookback, window_limits_ranges)
    options = Options(*sight, soft_cap, alibi_sqrt, swizzled_v_scales, layout)
    scales = (q_scale, k_scale, v_scale)
    tables = Tables(causal_sequences, kept_keys, prefix_ranges, alibi_slopes, sinks, *scales, tree_bias, out_scale)
    _expect_options(q, v_cache, cache.heads, sequences, scale, options, tables)
    return _results(q, v_cache, return_lse, out_scale, out_dtype, out)


def ragged_attention(
    q: Array,
    k: Array,
    v: Array,
    query_starts: Array,
    key_starts: Array,
    *,
    scale: float | None = None,
    causal: bool = True,
    causal_sequences: Array | None = None,
    window: int | None = None,
    lookahead: int | None = None,
    chunk_size: int | None = None,
    chunk_lookback: int = 0,
    kept_keys: Array | None = None,
    prefix_ranges: Array | None = None,
    window_limits_ranges: bool = False,
    soft_cap: float | None = None,
    alibi_slopes: Array | None = None,
    alibi_sqrt: bool = False,
    tree_bias: Array | None = None,
    sinks: Array | None = None,
    q_scale: Array | None = None,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    return_lse: bool = False,
    out_scale: Array | None = None,
    out_dtype: str | None = None,
    out: Array | None = None,
) -> Results:
    """`paged_attention` over keys and values that lie end to end, as an encoder's or a first prefill's do.

    Args:
        q: as in `paged_attention`.
        k: `[keys, kv_heads, head_size]`, in the dtype of `q` or in fp8.
        v: `[keys, kv_heads, value_size]`, in the dtype of `k`.
        query_starts: as in `paged_attention`.
        key_starts: int32 `[sequences + 1]`, likewise for the rows of `k` and `v`.
        scale: as in `paged_attention`.
        causal: as in `paged_attention`.
        causal_sequences: as in `paged_attention`.
        window: as in `paged_attention`.
        lookahead: as in `paged_attention`.
        chunk_size: as in `paged_attention`.
        chunk_lookback: as in `paged_attention`.
        kept_keys: as in `paged_attention`.
        prefix_ranges: as in `paged_attention`.
        window_limits_ranges: as in `paged_attention`.
        soft_cap: as in `paged_attention`.
        alibi_slopes: as in `paged_attention`.
        alibi_sqrt: as in `paged_attention`.
        tree_bias: as in `paged_attention`.
        sinks: as in `paged_attention`.
        q_scale: as in `paged_attention`.
        k_scale: as in `paged_attention`.
        v_scale: as in `paged_attention`.
        return_lse: as in `paged_attention`.
        out_scale: as in `paged_attention`.
        out_dtype: as in `paged_attention`.
        out: as in `paged_attention`.

    Returns:
        As `paged_attention` does.
    """
    _expect_queries(q)
    dtypes = (FP8, FP8_E5M2) if dtype_name(q) == FP8 else (dtype_name(q), FP8, FP8_E5M2)
    keys, kv_heads, _ = expect("k", k, ("keys", "kv_heads", q.shape[-1]), dtypes)
    _expect_head_size("v", expect("v", v, (keys, kv_heads, "value_size"), (dtype_name(k),))[-1])
    (entries,) = expect("query_starts", query_starts, ("sequences + 1",), ("int32",))
    if entries == 0:
        raise ValueError("query_starts must have at least its first entry, 0")
    expect("key_starts", key_starts, (entries,), ("int32",))
    sight = (causal, window, lookahead, chunk_size, chunk_lookback, window_limits_ranges)
    options = Options(*sight, soft_cap, alibi_sqrt, swizzled_v_scales=False, layout="NHD")
    scales = (q_scale, k_scale, v_scale)
    tables = Tables(causal_sequences, kept_keys, prefix_ranges, alibi_slopes, sinks, *scales, tree_bias, out_scale)
    _expect_options(q, v, kv_heads, entries - 1, scale, options, tables)
    return _results(q, v, return_lse, out_scale, out_dtype, out)


def operand_dtype(q: Array, cache: Array, tables: Tables) -> str:
    """The dtype in which queries meet keys, and weights values. fp8 becomes float16 at a third of bfloat16's cost."""
    if dtype_name(q) != "float32" and dtype_name(cache) not in FLOATS and tables.k_scale_cache is None:
        return "float16"
    return "bfloat16" if dtype_name(q) == FP8 else dtype_name(q)


def _expect_queries(q: Array) -> None:
    _expect_head_size("q", expect("q", q, ("tokens", "q_heads", "head_size"), (*FLOATS, FP8))[-1])


def _expect_head_size(name: str, size: int) -> None:
    if not MIN_HEAD_SIZE <= size <= MAX_HEAD_SIZE:
        raise ValueError(f"{name} must have a head size from {MIN_HEAD_SIZE} to {MAX_HEAD_SIZE}, got {size}")


def _expect_options(
    q: Array, v: Array, kv_heads: int, sequences: int, scale: float | None, options: Options, tables: Tables
) -> None:
    q_heads = q.shape[1]
    if 0 in (q_heads, kv_heads) or q_heads % kv_heads:
        raise ValueError(f"q must have a multiple of the keys' {kv_heads} heads, got {q_heads}")
    if scale is not None:
        expect_number("scale", scale)
    _expect_visibility(options, tables, sequences)
    _expect_scoring(options, tables, sequences, q_heads)
    expect_scale("q_scale", tables.q_scale, q, (sequences, kv_heads))
    expect_scale("k_scale", tables.k_scale, v, (sequences, kv_heads))
    expect_scale("v_scale", tables.v_scale, v, (sequences, kv_heads))


def _expect_visibility(options: Options, tables: Tables, sequences: int) -> None:
    if not isinstance(options.causal, bool):
        found = "an array: see causal_sequences" if getattr(options.causal, "ndim", 0) else repr(options.causal)
        raise TypeError(f"causal must be True or False, got {found}")
    spans = (("window", options.window, 1), ("lookahead", options.lookahead, 0), ("chunk_size", options.chunk_size, 1))
    for name, span, least in spans:
        if span is not None:
            if isinstance(span, numbers.Integral) and not least <= int(span) <= MAX_SPAN:
                raise ValueError(f"{name} must be None or from {least} to {MAX_SPAN}, got {span}")
            expect_count(name, span)
    expect_count("chunk_lookback", options.chunk_lookback)
    if options.chunk_lookback and not 0 < options.chunk_lookback * (options.chunk_size or 0) <= MAX_SPAN:
        raise ValueError(f"chunk_lookback needs a chunk_size, and a product with it of at most {MAX_SPAN}")
    if tables.causal_sequences is not None:
        expect("causal_sequences", tables.causal_sequences, (sequences,), ("bool", "int32"))
    if tables.kept_keys is not None:
        expect("kept_keys", tables.kept_keys, (sequences,), ("int32",))
    if tables.prefix_ranges is not None:
        expect("prefix_ranges", tables.prefix_ranges, (sequences, "ranges", 2), ("int32",))


def _expect_scoring(options: Options, tables: Tables, sequences: int, q_heads: int) -> None:
    if options.soft_cap is not None:
        expect_number("soft_cap", options.soft_cap)
        if options.soft_cap <= 0:
            raise ValueError(f"soft_cap must be None or positive, got {options.soft_cap}")
    if tables.alibi_slopes is not None:
        by_sequence = len(expect("alibi_slopes", tables.alibi_slopes, None, ("float32",))) == 2
        expect("alibi_slopes", tables.alibi_slopes, (sequences, q_heads) if by_sequence else (q_heads,), ("float32",))
    elif options.alibi_sqrt:
        raise ValueError("alibi_sqrt needs alibi_slopes")
    if tables.tree_bias is not None:
        nodes, columns = expect("tree_bias", tables.tree_bias, ("nodes", "nodes"), ("float32",))
        if nodes != columns or nodes == 0:
            raise ValueError(f"tree_bias must be square and not empty, got shape {[nodes, columns]}")
    if tables.sinks is not None:
        expect("sinks", tables.sinks, (q_heads,), FLOATS)


def _results(
    q: Array, v: Array, return_lse: bool, out_scale: Array | None, out_dtype: str | None, out: Array | None
) -> Results:
    tokens, q_heads, _ = q.shape
    attended = output(out, (tokens, q_heads, head_size_of(v)), _result_dtype(q, out_scale, out_dtype, out))
    return (attended, Result((q_heads, tokens), "float32")) if return_lse else (attended,)


def _result_dtype(q: Array, out_scale: Array | None, out_dtype: str | None, out: Array | None) -> str:
    if out_scale is not None:
        expect_one_number("out_scale", out_scale)
    choices = (FP8,) if out_scale is not None else FLOATS if dtype_name(q) == FP8 else (dtype_name(q),)
    if out_dtype is not None:
        expect_choice("out_dtype", out_dtype, choices)
        return out_dtype
    if out is not None:
        expect("out", out, None, choices)
        return dtype_name(out)
    return "bfloat16" if len(choices) > 1 else choices[0]


OPS = (paged_attention, ragged_attention)
