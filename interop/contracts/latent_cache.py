"""Contracts of the latent cache's writes, and of the work on heads that goes with them.

A latent cache has one row for each token, which all heads share: its latent, then its rope key. The cache is
`[pages, page_size, width]` in the latent's dtype or in fp8, or uint8 `[pages, page_size, bytes]` for the records of
`gemel.interop.records`.

JAX has no strides, so a slice is a copy. An argument that holds rope values may therefore be wider than they are, and
only its last columns are read: pass the projection that ends with them.
"""

from typing import Literal, NamedTuple

from ..formats import FP8
from ..records import Record, record_named
from .cache import FP8_E5M2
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
    expect_one_number,
    output,
    updated,
)

type Scaling = Literal["quotient", "reciprocal", "product"]

SCALINGS = ("quotient", "reciprocal", "product")
# A row or a head stays in registers.
MAX_WIDTH = 4096


class Split(NamedTuple):
    """The columns of a row or a head: the first `plain` of one array, then the last `rope` of the same or another."""

    plain: int
    rope: int

    @property
    def width(self) -> int:
        """All of them."""
        return self.plain + self.rope


def row_split(latent: Array, k_rope: Array | None, cache: Array, table: Array | None, record: Record | None) -> Split:
    """How a cache's rows are made up."""
    size = latent.shape[-1]
    if k_rope is not None:
        return Split(size, (record.width if record else cache.shape[-1]) - size)
    rope = table.shape[1] if table is not None else max(size - record.coded, 0) if record else 0
    return Split(size - rope, rope)


def query_split(q: Array, q_rope: Array | None, row: Split, rotates: bool) -> Split:
    """How queries are made up."""
    if q_rope is not None:
        return Split(q.shape[2], row.rope)
    return Split(q.shape[2] - row.rope, row.rope) if rotates else Split(q.shape[2], 0)


def write_latent_cache(
    latent: Array,
    k_rope: Array | None,
    cache: Array,
    slots: Array,
    *,
    scale: Array | None = None,
    record: str | None = None,
) -> Results:
    """Store each token's `[latent, k_rope]` in its slot of a latent cache: floats bit for bit, or else encoded.

    To write several layers in one launch, give every array one more axis in front.

    Args:
        latent: float `[tokens, latent_size]`.
        k_rope: `[tokens, rope_size or more]` in the dtype of `latent`. Its last columns fill the rest of a row. If it
            is None, `latent` is the whole row, or all of a record but its tail, which is then 0.
        cache: `[pages, page_size, width]` in the dtype of `latent`, float8_e4m3fn or float8_e5m2, or uint8 for records.
            The addressed rows are overwritten.
        slots: as in `write_cache`.
        scale: one positive float32 for an fp8 cache, which holds the nearest code to `x / scale`. None is 1.
        record: a name from `gemel.interop.records`, which describes each.

    Returns:
        `cache`.
    """
    layers = expect("latent", latent, None, FLOATS)[:-2][:1]
    tokens = _expect_rows(latent, k_rope, cache, None, scale, record, layers)
    expect("slots", slots, (*layers, tokens), INDICES)
    return (updated("cache", cache),)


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
) -> Results:
    """Do all that lies between the projections and latent attention in one launch: rotate, join, encode and store.

    Each query becomes `[q, rotated q_rope]`, and `[latent, rotated k_rope]` goes to the cache.

    Args:
        q: `[tokens, heads, size]` in the dtype of `latent`. There may be no heads.
        q_rope: `[tokens, heads, rope_size or more]`, whose last columns are read. If None, those of `q` rotate.
        latent: float `[tokens, latent_size]`.
        k_rope: as in `write_latent_cache`. If None, the last columns of `latent` rotate.
        cache: as in `write_latent_cache`. A record is made from values rounded to the dtype of `latent`.
        slots: as in `write_cache`, but it may be shorter than `tokens`. Tokens past its end are not stored.
        positions: as in `apply_rope`, and given together with `table`. Without them, nothing rotates.
        table: as in `apply_rope`, and `rope_size` wide.
        k: `[tokens, k_heads, key_size]`, for attention that does not absorb its projections. Each head is joined to
            the token's rotated `k_rope`.
        v: `[tokens, v_heads, value_size]`, to be encoded. It is given together with `v_factor`.
        interleaved: as in `apply_rope`.
        rotate_q: if False, only keys rotate.
        q_eps: if given, each whole query is first RMS-normed with this `eps` and no weight.
        update_k_rope: also overwrite the `k_rope` of each stored token with its rotation. Not together with `k`.
        scale: as in `write_latent_cache`.
        scaling: what an fp8 cache holds. "quotient" is `x / scale` with `x` first rounded to the dtype of `latent`.
            "reciprocal" is `x * (1 / scale)` and "product" is `x * scale`, with no such rounding.
        record: as in `write_latent_cache`.
        q_factor: one float32. If given, the queries are multiplied by it and come as saturated float8_e4m3fn.
        k_factor: likewise for the keys.
        v_factor: likewise for the values.
        batch_invariant: as in `rope_and_cache`.
        out: overwritten with the queries. Any further heads or columns that it has are filled with 0. It may be `q`.
        out_k: overwritten with the keys.
        out_v: overwritten with the values' codes.

    Returns:
        `(queries, cache)`, followed by the keys, the values and `k_rope`, for those that are asked for. Arithmetic is
        float32, rounded once.
    """
    if positions is not None or table is not None:
        rows, size = expect("table", table, ("max_positions", "rope_size"), FLOATS)
        if rows == 0 or size == 0 or size % 2:
            raise ValueError(f"table must have rows of an even width, got shape {[rows, size]}")
    tokens, dtype = _expect_rows(latent, k_rope, cache, table, scale, record), dtype_name(latent)
    if table is not None:
        expect("positions", positions, (tokens,), INDICES)
    if (count := expect("slots", slots, ("tokens",), INDICES)[0]) > tokens:
        raise ValueError(f"slots must have at most {tokens} entries, one for each token, got {count}")
    expect_choice("scaling", scaling, SCALINGS)
    if q_eps is not None:
        expect_number("q_eps", q_eps, minimum=0)
    row = row_split(latent, k_rope, cache, table, record_named(record) if record else None)

    _, heads, size = expect("q", q, (tokens, "heads", "size"), (dtype,))
    if q_rope is not None:
        _expect_rope("q_rope", q_rope, (tokens, heads), row.rope, (dtype,))
    queries = query_split(q, q_rope, row, rotate_q and table is not None)
    if queries.plain < 0:
        raise ValueError(f"q must hold the {row.rope} columns that rotate, got {size}")
    _expect_width("q", queries.width)
    shape = (tokens, heads, queries.width)
    if out is not None:
        found = expect("out", out, (tokens, "heads", "size"), (_result_dtype("q_factor", q_factor, dtype),))
        shape = (tokens, max(heads, found[1]), max(queries.width, found[2]))
    results = [output(out, shape, _result_dtype("q_factor", q_factor, dtype)), updated("cache", cache)]

    if k is not None or k_factor is not None or out_k is not None:
        _, heads, size = expect("k", k, (tokens, "k_heads", "key_size"), (dtype,))
        _expect_rope("k_rope", k_rope, (tokens,), row.rope, (dtype,))
        _expect_width("k", size + row.rope)
        results += [
            output(out_k, (tokens, heads, size + row.rope), _result_dtype("k_factor", k_factor, dtype), "out_k")
        ]
    if v is not None or v_factor is not None or out_v is not None:
        values = expect("v", v, (tokens, "v_heads", "value_size"), (dtype,))
        _expect_width("v", values[2])
        expect_one_number("v_factor", v_factor)
        results += [output(out_v, (tokens, values[1], values[2]), FP8, "out_v")]
    if update_k_rope:
        if k is not None or table is None:
            raise ValueError("update_k_rope needs a table, and k must then be None")
        expect("k_rope", k_rope, (tokens, row.rope), (dtype,))
        results += [updated("k_rope", k_rope)]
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
) -> Results:
    """Append rope values to each head, bit for bit: a query's own, or those that a token's keys share.

    Args:
        x: float `[tokens, heads, size + value_size]`.
        rope: `[tokens, heads, rope_size or more]`, or `[tokens, rope_size or more]` for all heads, in the dtype of `x`.
            With `fp8`, it may be float8_e4m3fn already.
        v: `[tokens, heads, any size]` in the dtype of `x`, to be copied or encoded in the same launch.
        rope_size: how many of the last columns of `rope` are read. None is all.
        value_size: in place of `v`, how many of the last columns of `x` are values.
        fp8: give the results as saturated float8_e4m3fn, with no scale.
        out: overwritten with the joined heads.
        out_v: overwritten with the values.

    Returns:
        `[tokens, heads, size + rope_size]`, followed by the values if there are any.
    """
    tokens, heads, size = expect("x", x, ("tokens", "heads", "size"), FLOATS)
    dtype = FP8 if fp8 else dtype_name(x)
    dtypes = (dtype_name(x), FP8) if fp8 else (dtype,)
    found = expect("rope", rope, None, dtypes)
    if rope_size is None:
        rope_size = found[-1] if found else 0
    expect_count("rope_size", rope_size)
    _expect_rope("rope", rope, (tokens,) if len(found) == 2 else (tokens, heads), rope_size, dtypes)
    expect_count("value_size", value_size)
    if value_size > size or (value_size and v is not None):
        raise ValueError(f"value_size must be at most the {size} columns of x, and 0 beside v, got {value_size}")
    _expect_width("x", size + rope_size)
    joined = output(out, (tokens, heads, size - value_size + rope_size), dtype)
    if not value_size and (v is not None or out_v is not None):
        _, _, value_size = expect("v", v, (tokens, heads, "value_size"), (dtype_name(x),))
        _expect_width("v", value_size)
    return (joined, output(out_v, (tokens, heads, value_size), dtype, "out_v")) if value_size else (joined,)


def expect_latent_cache(
    cache: Array, scale: Array | None, record: str | None, dtypes: tuple[str, ...], layers: tuple[int, ...] = ()
) -> int:
    """Check a cache of records or of `dtypes`, and its scale. Returns the values in a row."""
    if record is None:
        *_, width = expect("cache", cache, (*layers, "pages", "page_size", "width"), dtypes)
    else:
        width = record_named(record).width
        expect("cache", cache, (*layers, "pages", "page_size", record_named(record).size), ("uint8",))
    if 0 in cache.shape[-3:]:
        raise ValueError(f"cache must not be empty, got shape {list(cache.shape)}")
    _expect_width("cache", width)
    if scale is not None and dtype_name(cache) not in (FP8, FP8_E5M2):
        raise ValueError(f"scale is for an fp8 cache, so it must be None beside {dtype_name(cache)}")
    if scale is not None and layers:
        expect("scale", scale, layers, ("float32",))
    elif scale is not None:
        expect_one_number("scale", scale)
    return width


def _expect_rows(
    latent: Array,
    k_rope: Array | None,
    cache: Array,
    table: Array | None,
    scale: Array | None,
    record: str | None,
    layers: tuple[int, ...] = (),
) -> int:
    """Check that the arrays make up the cache's rows. Returns the number of tokens."""
    *_, tokens, size = expect("latent", latent, (*layers, "tokens", "latent_size"), FLOATS)
    width = expect_latent_cache(cache, scale, record, (dtype_name(latent), FP8, FP8_E5M2), layers)
    layout = record_named(record) if record else None
    row = row_split(latent, k_rope, cache, table, layout)
    if k_rope is not None:
        if not 0 < size < width:
            raise ValueError(f"latent must leave room for k_rope in the cache's rows of {width}, got {size} columns")
        _expect_rope("k_rope", k_rope, (*layers, tokens), row.rope, (dtype_name(latent),))
    elif size != width and not (layout and size == layout.coded and table is None):
        raise ValueError(f"without k_rope, latent must fill the cache's rows of {width}, got {size} columns")
    if table is not None and (table.shape[1] != row.rope or row.plain <= 0):
        wanted = f"less than the {size} of latent" if k_rope is None else f"{row.rope}, as the rope key is"
        raise ValueError(f"table must have a width of {wanted}, got {table.shape[1]}")
    if layout and layout.tail and row.plain != layout.coded:
        raise ValueError(f"record {record} must have {layout.coded} values before the rope key, got {row.plain}")
    if layout and not layout.tail and row.rope % (2 * layout.group):
        raise ValueError(f"record {record} must have a rope key of a multiple of {2 * layout.group}, got {row.rope}")
    return tokens


def _expect_rope(name: str, rope: Array, leading: tuple[int, ...], size: int, dtypes: tuple[str, ...]) -> None:
    found = expect(name, rope, (*leading, "rope_size"), dtypes)[-1]
    if not 0 < size <= found:
        raise ValueError(f"{name} must end with the rope values, at least 1 and here {size}, got {found} columns")


def _expect_width(name: str, width: int) -> None:
    if not 1 <= width <= MAX_WIDTH:
        raise ValueError(f"{name} must make rows of 1 to {MAX_WIDTH} values, got {width}")


def _result_dtype(name: str, factor: Array | None, dtype: str) -> str:
    if factor is None:
        return dtype
    expect_one_number(name, factor)
    return FP8


OPS = (write_latent_cache, latent_rope_and_cache, join_heads)
