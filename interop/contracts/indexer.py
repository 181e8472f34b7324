"""Contracts of the ops by which sparse attention chooses its keys."""

from .checks import FLOATS, INDICES, Array, Results, expect, expect_count, output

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


def _sequences(rows: int, queries: int) -> int:
    expect_count("queries", queries)
    if queries == 0 or rows % queries:
        raise ValueError(f"queries must be positive and divide the {rows} rows, got {queries}")
    return rows // queries
