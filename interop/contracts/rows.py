"""The contracts of the ops that move rows between the order of tokens and the order of experts."""

from .checks import FLOATS, INDICES, Array, Results, dtype_name, expect, output, updated

# Rows that are only copied may also be quantized.
COPYABLE = (*FLOATS, "float8_e4m3fn", "float8_e5m2", "int8", "uint8", "int32")


def scatter_rows(x: Array, positions: Array, out: Array, *, offsets: Array | None = None) -> Results:
    """Copy each token's row to all of its positions, bit for bit. The row is read once.

    Args:
        x: `[tokens, width]`: float, float8, int8, uint8 or int32.
        positions: int `[tokens, top_k]`, as `sort_routes` gives them. One outside `out` writes nothing. Two tokens must
            not share a position.
        out: `[rows, width]` in the dtype of `x`. The addressed rows are overwritten.
        offsets: int `[experts + 1]`. A position from its last entry on writes nothing.

    Returns:
        `out`.
    """
    tokens, width = expect("x", x, ("tokens", "width"), COPYABLE)
    expect("positions", positions, (tokens, "top_k"), INDICES)
    expect("out", out, ("rows", width), (dtype_name(x),))
    _expect_table("offsets", offsets)
    return (updated("out", out),)


def gather_rows(x: Array, indices: Array, *, out: Array | None = None) -> Results:
    """Copy the rows that `indices` names, bit for bit.

    Args:
        x: `[rows, width]`: float, float8, int8, uint8 or int32.
        indices: int `[count]`, which may repeat. One outside `x` gives a row of zeros.
        out: a buffer for the result. It must not overlap `x`.

    Returns:
        `[count, width]`, in the dtype of `x`.
    """
    _, width = expect("x", x, ("rows", "width"), COPYABLE)
    (count,) = expect("indices", indices, ("count",), INDICES)
    return (output(out, (count, width), dtype_name(x)),)


def combine_rows(
    y: Array,
    positions: Array | None = None,
    weights: Array | None = None,
    *,
    offsets: Array | None = None,
    ids: Array | None = None,
    expert_map: Array | None = None,
    out: Array | None = None,
) -> Results:
    """Sum the weighted rows of each token's routes, in order and in float32, and round once.

    The row of a route that is skipped may hold anything, and so may its weight. A token with no route left gets zeros.

    Args:
        y: float `[rows, width]`, or without `positions`, `[tokens, top_k, width]`.
        positions: int `[tokens, top_k]`, each route's row, as `sort_routes` gives them. One outside `y` is skipped.
        weights: float32 `[tokens, top_k]`. Without them, every weight is 1.
        offsets: int `[experts + 1]`. A position from its last entry on is skipped. It needs `positions`.
        ids: int `[tokens, top_k]`, the expert of each route. A negative one is skipped.
        expert_map: int `[all_experts]`. An id outside it, or that it makes negative, is skipped. It needs `ids`.
        out: a buffer for the result. It must not overlap `y`.

    Returns:
        `[tokens, width]`, in the dtype of `y`.
    """
    if positions is None:
        tokens, top_k, width = expect("y", y, ("tokens", "top_k", "width"), FLOATS)
    else:
        _, width = expect("y", y, ("rows", "width"), FLOATS)
        tokens, top_k = expect("positions", positions, ("tokens", "top_k"), INDICES)
    if weights is not None:
        expect("weights", weights, (tokens, top_k), ("float32",))
    if ids is not None:
        expect("ids", ids, (tokens, top_k), INDICES)
    if offsets is not None and positions is None:
        raise ValueError("offsets needs positions")
    if expert_map is not None and ids is None:
        raise ValueError("expert_map needs ids")
    _expect_table("offsets", offsets)
    _expect_table("expert_map", expert_map)
    return (output(out, (tokens, width), dtype_name(y)),)


def _expect_table(name: str, table: Array | None) -> None:
    if table is not None and expect(name, table, ("entries",), INDICES) == (0,):
        raise ValueError(f"{name} must not be empty")


OPS = (scatter_rows, gather_rows, combine_rows)
