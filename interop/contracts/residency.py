"""Contracts of keeping a cache's rows on the host, and on the device only those that sparse attention chose lately.

A request has a state of `cells` cells, each of which is a slot of a small, hot cache on the device. Two arrays describe
the states, and the caller makes them:

- `held`, int32 `[states, cells]`, is the host's row in each cell. It starts at -1.
- `order`, int16 `[states, cells]`, lists the cells, the least recently used first. It starts as 0, 1, 2 and so on.

A step calls `resolve_residency`, then `fetch_rows` for each layer's cache, and attends to the slots. The host's rows
are read where they lie, in pinned memory: see [KV cache](kv-cache.md#rows-on-the-host).
"""

import math
from typing import Any, NamedTuple

from .cache import CODE_DTYPES
from .checks import FLOATS, INDICES, Array, Results, dtype_name, expect, expect_count, output, updated

MAX_CELLS = 32768
_INT32 = ("int32",)


class Reports(NamedTuple):
    """The buffers that `resolve_residency` overwrites if they are given, in the order of its results."""

    miss_rows: Any = None
    miss_slots: Any = None
    miss_counts: Any = None
    strided_slots: Any = None
    counts: Any = None
    totals: Any = None


_REPORTS = Reports._fields


def resolve_residency(
    positions: Array,
    held: Array,
    order: Array,
    hot_table: Array,
    *,
    page_size: int,
    host_rows: int,
    requests: Array | None = None,
    states: Array | None = None,
    valid_tokens: Array | None = None,
    host_table: Array | None = None,
    host_page_size: int | None = None,
    resident_table: Array | None = None,
    miss_rows: Array | None = None,
    miss_slots: Array | None = None,
    miss_counts: Array | None = None,
    strided_slots: Array | None = None,
    page_stride: int | None = None,
    counts: Array | None = None,
    totals: Array | None = None,
    out: Array | None = None,
) -> Results:
    """Give each chosen row of the host a slot of the hot cache, and list the rows to be fetched. It copies none.

    Adjacent tokens of one request are resolved together, so none evicts another's rows. No two such groups may share a
    state. The rows that no cell holds are a group's misses. In the order of their first appearance, they take the least
    recently used cells that hold no chosen row; any that find no such cell give -1. The new order is the untouched
    cells, then those of the misses, then those that were hit.

    Args:
        positions: int32 `[tokens, k]`, with `k` at most `cells`: rows of the host, or with `host_table`, positions in a
            request. One that leads to no row gives -1.
        held: as the family's note says, with 1 to 32768 cells. Overwritten.
        order: as the family's note says. Overwritten.
        hot_table: int32 `[requests, pages]`. Cell `c` is slot `hot_table[request, c // page_size] * page_size + c %
            page_size`.
        page_size: the slots in a page of the hot cache.
        host_rows: how many rows the host has.
        requests: int32 `[tokens]`. None gives each token a request of its own.
        states: int32 `[any]`, each request's state. None is its own number. A token whose request or state does not
            exist gives -1 throughout.
        valid_tokens: int32 `[1]`. The tokens from this one on are padding, and have no request.
        host_table: int32 `[any, max_pages]`, each request's pages of the host. Page 0 stands for none.
        host_page_size: the rows in such a page. None is `page_size`.
        resident_table: int32 `[any, max_pages]`, for each state the hot pages that hold whole pages of positions. Such
            a position needs no cell. An entry below 1 stands for none. It needs `host_table`.
        miss_rows: int32 `[tokens, k]`. From the row of a group's first token on, it is overwritten with the host's rows
            of the misses, and the rest is kept.
        miss_slots: likewise, with their slots. The three `miss` buffers are given together.
        miss_counts: int32 `[tokens]`, overwritten with how many misses each of those rows lists.
        strided_slots: int32 `[tokens, k]`, overwritten with the slots as `page * page_stride + row`, for a hot cache
            whose pages lie apart.
        page_stride: at least `page_size`, which None means.
        counts: int32 `[tokens]`, overwritten with how many of each token's slots are valid.
        totals: int32 `[2, 2]`, the low and the high word of two 64-bit counters. The second gains the misses, and the
            first all other positions that are given a cell.
        out: a buffer for the slots.

    Returns:
        `(slots, held, order, miss_rows, miss_slots, miss_counts, strided_slots, counts, totals)`, with None for a
        buffer that is not given. `slots` is int32 `[tokens, k]`.
    """
    tokens, k = _expect_table("positions", positions, ("tokens", "k"))
    _, cells = _expect_table("held", held, ("states", "cells"))
    if not 1 <= k <= cells <= MAX_CELLS:
        raise ValueError(f"held must have from k = {k}, at least 1, to {MAX_CELLS} cells, got {cells}")
    expect("order", order, held.shape, ("int16",))
    for name, size in (("page_size", page_size), ("host_page_size", host_page_size), ("page_stride", page_stride)):
        if size is not None or name == "page_size":
            _expect_int32(name, size, least=page_size if name == "page_stride" else 1)
    _expect_int32("host_rows", host_rows, least=0)
    _, pages = _expect_table("hot_table", hot_table, ("requests", "pages"))
    if pages * page_size < cells:
        raise ValueError(f"hot_table must have pages for {cells} cells, got {pages} of {page_size}")
    if resident_table is not None and host_table is None:
        raise ValueError("resident_table needs host_table")
    for name, table, shape in (
        ("requests", requests, (tokens,)),
        ("states", states, ("requests",)),
        ("valid_tokens", valid_tokens, (1,)),
        ("host_table", host_table, ("requests", "max_pages")),
        ("resident_table", resident_table, ("states", "max_pages")),
    ):
        if table is not None:
            _expect_table(name, table, shape)
    reports = Reports(miss_rows, miss_slots, miss_counts, strided_slots, counts, totals)
    shapes = ((tokens, k), (tokens, k), (tokens,), (tokens, k), (tokens,), (2, 2))
    lists_misses = miss_rows is not None or miss_slots is not None or miss_counts is not None
    results = [output(out, (tokens, k), "int32"), updated("held", held), updated("order", order), *[None] * 6]
    for i, name in enumerate(_REPORTS):
        if reports[i] is not None or (lists_misses and name.startswith("miss")):
            expect(name, reports[i], shapes[i], _INT32)
            results[3 + i] = updated(name, reports[i])
    return tuple(results)


def forget_rows(rows: Array, requests: Array, held: Array, *, states: Array | None = None) -> Results:
    """Empty the cells that hold rows which have just been rewritten on the host. Their order does not change.

    Args:
        rows: int `[tokens]`, the row that each token wrote. It is forgotten by that token's request alone.
        requests: int `[tokens]`. A token whose request or state does not exist is skipped.
        held: int32 `[states, cells]`, or several layers' as `[layers, states, cells]`. Overwritten.
        states: as in `resolve_residency`.

    Returns:
        `held`.
    """
    layers = ("layers",) if len(getattr(held, "shape", ())) == 3 else ()
    _expect_table("held", held, (*layers, "states", "cells"))
    expect("rows", rows, expect("requests", requests, ("tokens",), INDICES), INDICES)
    if states is not None:
        expect("states", states, ("requests",), _INT32)
    return (updated("held", held),)


def fetch_rows(
    rows: Array, slots: Array, source: Array, cache: Array, *, counts: Array | None = None, mask: Array | None = None
) -> Results:
    """Copy rows of `source` to slots of a cache, bit for bit. No two entries may name one slot for different rows.

    Args:
        rows: int32 `[tokens, k]`. A negative row copies nothing, and one past `source` gives zeros.
        slots: int32 `[tokens, k]`, each `page * page_size + row`. One outside the cache copies nothing.
        source: `[host_rows, width]`, in a dtype that a cache may have. For rows on the host, a
            `gemel.interop.device_view` of them. Torch also takes the pinned tensor itself.
        cache: `[pages, page_size, width]`, in that dtype. The named slots are overwritten.
        counts: int32 `[tokens]`. Only this many of a token's entries are copied, from its first.
        mask: int32 `[tokens, k]`. An entry whose mask is 0 is not copied.

    Returns:
        `cache`.
    """
    _, width = expect("source", source, ("host_rows", "width"), (*FLOATS, *CODE_DTYPES))
    expect("cache", cache, ("pages", "page_size", width), (dtype_name(source),))
    if 0 in (*source.shape, *cache.shape):
        raise ValueError(f"source and cache must not be empty, got shapes {list(source.shape)} and {list(cache.shape)}")
    tokens, k = _expect_table("rows", rows, ("tokens", "k"))
    expect("slots", slots, (tokens, k), _INT32)
    if counts is not None:
        expect("counts", counts, (tokens,), _INT32)
    if mask is not None:
        expect("mask", mask, (tokens, k), _INT32)
    return (updated("cache", cache),)


def _expect_table(name: str, table: Array, shape: tuple[int | str, ...]) -> tuple[int, ...]:
    found = expect(name, table, shape, _INT32)
    if math.prod(found) >= 2**31:
        raise ValueError(f"{name} must have fewer than 2**31 elements, got shape {list(found)}")
    return found


def _expect_int32(name: str, value: Any, least: int) -> None:
    expect_count(name, value)
    if not least <= value < 2**31:
        raise ValueError(f"{name} must be at least {least} and fit int32, got {value}")


OPS = (resolve_residency, forget_rows, fetch_rows)
