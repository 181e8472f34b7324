"""The contracts of latent attention, in its absorbed form.

All heads share one cache row for each token. The key is the whole row, and the value its first `value_size` elements.
"""

import math
import numbers

from ..formats import FP8
from ..records import record_named
from .checks import (
    FLOATS,
    Array,
    Result,
    Results,
    dtype_name,
    expect,
    expect_count,
    expect_number,
    expect_one_number,
    output,
)

MAX_VALUE_SIZE, MAX_ROPE_SIZE = 512, 128
SIZE_MULTIPLE = 16


def latent_attention(
    q: Array,
    cache: Array,
    block_table: Array,
    query_starts: Array,
    kv_lengths: Array,
    *,
    scale: float,
    value_size: int = 512,
    causal: bool = True,
    record: str | None = None,
    q_rope: Array | None = None,
    q_scale: Array | None = None,
    cache_scale: Array | None = None,
    return_lse: bool = False,
    batch_invariant: bool = False,
    out: Array | None = None,
    out_lse: Array | None = None,
) -> Results:
    """Attention of a ragged batch over a paged cache of latent rows. Decodes and prefill chunks mix in any order.

    The cache must already hold the new tokens, which are a sequence's last. Cache rows and table entries past a
    sequence's end may hold anything.

    Args:
        q: float or float8_e4m3fn `[tokens, heads, width]`, the sequences end to end. The width is `value_size` and up
            to 128 more, in multiples of 16. fp8 queries need an fp8 cache.
        cache: `[pages, page_size, width]` in the dtype of `q` or in float8_e4m3fn, or uint8 records
            `[pages, page_size, bytes]`.
        block_table: as in `paged_attention`.
        query_starts: as in `paged_attention`.
        kv_lengths: as in `paged_attention`.
        scale: positive, and multiplies the scores. It follows a model's head size before absorption, not `width`.
        value_size: how many of a row's first elements are its value: a multiple of 16, up to 512. Records have 512.
        causal: hide the keys after a query's position.
        record: the layout of a uint8 cache, as `gemel.interop.records` names it.
        q_rope: the queries' columns from `value_size` on, if they lie apart. `q` then has only the others.
        q_scale: float32 with one element, the positive scale of fp8 queries. None is 1.
        cache_scale: likewise, of an fp8 cache. It scales both the keys and the values.
        return_lse: also return the natural log of each softmax's denominator.
        batch_invariant: as in `paged_attention`.
        out: overwritten with the result, except for its padding rows.
        out_lse: a buffer for the log-sum-exp, which implies `return_lse`.

    Returns:
        `[tokens, heads, value_size]` in the dtype of float queries, and for fp8 ones in that of `out` or in bfloat16;
        or `(that, lse)` with `lse` float32 `[heads, tokens]`. A padding row, or a query that sees no key, gives 0 and
        -inf. Sums are float32. The weights, and the values of records, are rounded to the dtype of `q`, for which
        bfloat16 stands in if it is fp8.
    """
    attended = _expect_operands(q, cache, scale, value_size, record, q_rope, q_scale, cache_scale, out)
    sequences, _ = expect("block_table", block_table, ("sequences", "max_pages"), ("int32",))
    expect("query_starts", query_starts, (sequences + 1,), ("int32",))
    expect("kv_lengths", kv_lengths, (sequences,), ("int32",))
    if not isinstance(causal, bool):
        raise TypeError(f"causal must be True or False, got {type(causal).__name__}")
    lse = output(out_lse, (q.shape[1], q.shape[0]), "float32", "out_lse")
    return (attended, lse) if return_lse or out_lse is not None else (attended,)


def sparse_latent_attention(
    q: Array,
    cache: Array,
    slots: Array,
    *,
    scale: float,
    value_size: int = 512,
    record: str | None = None,
    counts: Array | None = None,
    extra_cache: Array | None = None,
    extra_slots: Array | None = None,
    extra_counts: Array | None = None,
    sinks: Array | None = None,
    q_rope: Array | None = None,
    q_scale: Array | None = None,
    cache_scale: Array | None = None,
    return_lse: bool = False,
    empty_lse: float = -math.inf,
    return_max_scores: bool = False,
    out: Array | None = None,
) -> Results:
    """`latent_attention` in which each token has its own list of rows. There is no other mask, so no causal one.

    Rows that no list names may hold anything. One that a list names twice counts twice.

    Args:
        q: as in `latent_attention`.
        cache: as in `latent_attention`.
        slots: int32 `[tokens, entries]`, each `page * page_size + row`. One outside the cache, such as -1, names
            nothing, and may be anywhere in its list.
        scale: as in `latent_attention`.
        value_size: as in `latent_attention`.
        record: as in `latent_attention`.
        counts: int32 `[tokens]`. Only this many first entries of a list are used, and the rest cost no time.
        extra_cache: a second cache, like `cache` but for its pages and their size, whose rows join the same softmax.
        extra_slots: as `slots`, for `extra_cache`.
        extra_counts: as `counts`, for `extra_slots`.
        sinks: float `[heads]`, one more score for each head, whose value is 0. It is not scaled. Unlike in
            `paged_attention`, it is no part of the log-sum-exp.
        q_rope: as in `latent_attention`.
        q_scale: as in `latent_attention`.
        cache_scale: as in `latent_attention`, for both caches.
        return_lse: also return the log-sum-exp of the scores.
        empty_lse: that of a token whose lists name nothing. FlashMLA's is +inf.
        return_max_scores: also return the largest scaled score, or -inf. A list is then never split among programs,
            which is slower for a few tokens.
        out: overwritten with the result.

    Returns:
        The result, as in `latent_attention`. Then, in a tuple, those of the log-sum-exp and the largest scores that
        were asked for, each float32 `[heads, tokens]`.
    """
    attended = _expect_operands(q, cache, scale, value_size, record, q_rope, q_scale, cache_scale, out)
    tokens, heads, _ = q.shape
    _expect_lists("", slots, counts, tokens)
    if extra_cache is not None or extra_slots is not None or extra_counts is not None:
        _expect_cache("extra_cache", extra_cache, cache.shape[-1], (dtype_name(cache),))
        _expect_lists("extra_", extra_slots, extra_counts, tokens)
    if sinks is not None:
        expect("sinks", sinks, (heads,), FLOATS)
    if not isinstance(empty_lse, numbers.Real):
        raise TypeError(f"empty_lse must be a Python number, got {type(empty_lse).__name__}")
    return attended, *[Result((heads, tokens), "float32") for wanted in (return_lse, return_max_scores) if wanted]


def operand_dtype(q: Array) -> str:
    """The dtype in which queries meet keys, and weights values."""
    return "bfloat16" if dtype_name(q) == FP8 else dtype_name(q)


def _expect_operands(
    q: Array,
    cache: Array,
    scale: float,
    value_size: int,
    record: str | None,
    q_rope: Array | None,
    q_scale: Array | None,
    cache_scale: Array | None,
    out: Array | None,
) -> Result:
    width, dtype = _expect_queries(q, q_rope, value_size), dtype_name(q)
    if record is None:
        if getattr(cache, "dtype", None) is not None and dtype_name(cache) == "uint8":
            raise ValueError("record must name the layout of a uint8 cache, got None")
        _expect_cache("cache", cache, width, (FP8,) if dtype == FP8 else (dtype, FP8))
    else:
        layout = record_named(record)
        _expect_cache("cache", cache, layout.size, ("uint8",))
        expect("q", q, None, FLOATS)
        if (width, value_size) != (layout.width, MAX_VALUE_SIZE):
            wanted = f"queries of width {layout.width} and a value_size of {MAX_VALUE_SIZE}"
            raise ValueError(f"record {record} needs {wanted}, got {width} and {value_size}")
    expect_number("scale", scale)
    if scale <= 0:
        raise ValueError(f"scale must be positive, got {scale}")
    _expect_scale("q_scale", q_scale, q)
    _expect_scale("cache_scale", cache_scale, cache)
    if dtype == FP8 and out is not None:
        expect("out", out, None, FLOATS)
        return output(out, (*q.shape[:2], value_size), dtype_name(out))
    return output(out, (*q.shape[:2], value_size), operand_dtype(q))


def _expect_queries(q: Array, q_rope: Array | None, value_size: int) -> int:
    """Returns their whole width."""
    expect_count("value_size", value_size)
    if value_size % SIZE_MULTIPLE or not 0 < value_size <= MAX_VALUE_SIZE:
        raise ValueError(f"value_size must be a multiple of {SIZE_MULTIPLE} up to {MAX_VALUE_SIZE}, got {value_size}")
    shape = ("tokens", "heads", "width" if q_rope is None else value_size)
    tokens, heads, width = expect("q", q, shape, (*FLOATS, FP8))
    if heads == 0:
        raise ValueError("q must have at least one head, got 0")
    if q_rope is not None:
        width += expect("q_rope", q_rope, (tokens, heads, "rope_size"), (dtype_name(q),))[-1]
    if width % SIZE_MULTIPLE or not 0 <= width - value_size <= MAX_ROPE_SIZE:
        wanted = f"a multiple of {SIZE_MULTIPLE} from {value_size} to {value_size + MAX_ROPE_SIZE}"
        raise ValueError(f"q must have a width that is {wanted}, got {width}")
    return width


def _expect_cache(name: str, cache: Array, width: int, dtypes: tuple[str, ...]) -> None:
    if 0 in expect(name, cache, ("pages", "page_size", width), dtypes):
        raise ValueError(f"{name} must have at least one row, got shape {list(cache.shape)}")


def _expect_scale(name: str, scale: Array | None, of: Array) -> None:
    if scale is None:
        return
    if dtype_name(of) != FP8:
        raise ValueError(f"{name} scales fp8, so it must be None beside {dtype_name(of)}")
    expect_one_number(name, scale)


def _expect_lists(prefix: str, slots: Array, counts: Array | None, tokens: int) -> None:
    expect(f"{prefix}slots", slots, (tokens, "entries"), ("int32",))
    if counts is not None:
        expect(f"{prefix}counts", counts, (tokens,), ("int32",))


OPS = (latent_attention, sparse_latent_attention)
