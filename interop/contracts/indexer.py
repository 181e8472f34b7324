"""Contracts of the ops by which sparse attention chooses its keys."""

from .checks import FLOATS, INDICES, Array, Result, Results, expect, expect_count, output

MAX_K = 8192
MAX_COLUMNS = 2**21


def select_top_k(
    logits: Array, ends: Array, *, k: int, starts: Array | None = None, queries: int = 1, out: Array | None = None
) -> Results:
    """Find the `k` largest logits in a window of each row, exactly.

    Ties go to the lowest position, -0 equals 0, and NaN counts as -inf. Columns outside a window may hold anything.
    The time follows the windows, so `logits` may be as wide as the longest context.

    Args:
        logits: float `[rows, columns]`, with 1 to 2**21 columns.
        ends: int `[rows / queries]`, the column past each window. A window is cut to the columns that exist.
        k: from 1 to 8192.
        starts: int `[rows]`, each window's first column. None is 0.
        queries: the adjacent rows that share an entry of `ends`, as the tokens of a speculative step do. The last one's
            window ends there, and each earlier one's a column sooner.
        out: a buffer for the result.

    Returns:
        int32 `[rows, k]`: positions counted from the window's first column, in ascending order. A window of fewer than
        `k` columns gives all of its positions, and then -1.
    """
    rows, columns = expect("logits", logits, ("rows", "columns"), FLOATS)
    if not 1 <= columns <= MAX_COLUMNS:
        raise ValueError(f"logits must have 1 to {MAX_COLUMNS} columns, got {columns}")
    expect_count("k", k)
    if not 1 <= k <= MAX_K:
        raise ValueError(f"k must be from 1 to {MAX_K}, got {k}")
    expect("ends", ends, (_sequences(rows, queries),), INDICES)
    if starts is not None:
        expect("starts", starts, (rows,), INDICES)
    return (output(out, (rows, k), "int32"),)


def positions_to_slots(
    positions: Array,
    block_table: Array,
    sequences: Array,
    *,
    page_size: int,
    gathered: Array | None = None,
    gathered_starts: Array | None = None,
    return_counts: bool = False,
    out: Array | None = None,
) -> Results:
    """Turn positions within sequences into slots of a paged cache, each `page * page_size + row`.

    A position is invalid, and gives -1, if it is negative, if its sequence or its page's entry is outside
    `block_table`, or if the page or start that it leads to is negative or too large for int32 slots.

    Args:
        positions: int32 `[tokens, k]`, with `k` from 1 to 8192.
        block_table: int32 `[sequences, max_pages]`, each sequence's pages in order.
        sequences: int `[tokens]`, each token's row of `block_table`.
        page_size: the tokens in a page.
        gathered: int `[tokens]`. Unless its entry is negative, a token's keys have been copied to adjacent rows of
            another array, and its results are `gathered_starts[entry] + position`, or -1 if there is no such start.
        gathered_starts: int32 `[runs]`, given together with `gathered`.
        return_counts: also return how many of each token's positions are valid.
        out: a buffer for the slots. It may be `positions`.

    Returns:
        int32 `[tokens, k]`, or `(that, counts)` with int32 `counts` `[tokens]`.
    """
    tokens, k = expect("positions", positions, ("tokens", "k"), ("int32",))
    if not 1 <= k <= MAX_K:
        raise ValueError(f"positions must have 1 to {MAX_K} columns, got {k}")
    expect("block_table", block_table, ("sequences", "max_pages"), ("int32",))
    expect("sequences", sequences, (tokens,), INDICES)
    expect_count("page_size", page_size)
    if not 0 < page_size < 2**31:
        raise ValueError(f"page_size must be positive and fit int32, got {page_size}")
    if gathered is not None or gathered_starts is not None:
        expect("gathered", gathered, (tokens,), INDICES)
        expect("gathered_starts", gathered_starts, ("runs",), ("int32",))
    slots = output(out, (tokens, k), "int32")
    return (slots, Result((tokens,), "int32")) if return_counts else (slots,)


def last_page(page_size: int) -> int:
    """The highest page whose slots all fit int32."""
    return 2**31 // page_size - 1


def _sequences(rows: int, queries: int) -> int:
    expect_count("queries", queries)
    if queries == 0 or rows % queries:
        raise ValueError(f"queries must be positive and divide the {rows} rows, got {queries}")
    return rows // queries


OPS = (select_top_k, positions_to_slots)
