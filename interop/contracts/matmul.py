"""Contracts of the matrix products. Weights are `[outputs, inputs]`, as checkpoints store them."""

from .checks import FLOATS, INDICES, Array, Results, dtype_name, expect, expect_choice, output

MAX_GROUPS = 1024


def skinny_matmul(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    out_dtype: str | None = None,
    batch_invariant: bool = False,
    out: Array | None = None,
) -> Results:
    """Compute `x @ weight.T + bias` for few rows, where reading the weight is the cost.

    Any number of rows is right, but past some dozens the framework's own product is the faster.

    Args:
        x: float `[rows, inputs]`.
        weight: `[outputs, inputs]`, in the dtype of `x` or in float32. Products in float32 keep all its bits.
        bias: float `[outputs]` or `[rows, outputs]`.
        out_dtype: "float32", "bfloat16" or "float16". The weight's, if not given.
        batch_invariant: a row's result has the same bits whatever the other rows are, and however many. A few rows
            are then slower.
        out: overwritten with the result. It must not overlap `x`.

    Returns:
        `[rows, outputs]`, accumulated in float32 and rounded once.
    """
    rows, inputs = expect("x", x, ("rows", "inputs"), FLOATS)
    outputs, _ = expect_weights("weight", weight, ("outputs", inputs), *dict.fromkeys([dtype_name(x), "float32"]))
    if bias is not None:
        expect("bias", bias, (rows, outputs) if getattr(bias, "ndim", 1) == 2 else (outputs,), FLOATS)
    if out_dtype is not None:
        expect_choice("out_dtype", out_dtype, FLOATS)
    return (output(out, (rows, outputs), out_dtype or dtype_name(weight)),)


def grouped_matmul(
    x: Array,
    weight: Array,
    offsets: Array,
    bias: Array | None = None,
    *,
    batch_invariant: bool = False,
    out: Array | None = None,
) -> Results:
    """Multiply each group of rows by its own weight: `x[group] @ weight[g].T + bias[g]`.

    Args:
        x: float `[rows, inputs]`, sorted by group.
        weight: `[groups, outputs, inputs]` in the dtype of `x`, with at most 1024 groups.
        offsets: int `[groups + 1]`, ascending, as `sort_routes` gives them. Group `g` is the rows from `offsets[g]` up
            to `offsets[g + 1]`, and may be empty. An offset outside the rows counts as their nearer end.
        bias: float `[groups, outputs]`.
        batch_invariant: as in `skinny_matmul`.
        out: overwritten in the rows that belong to a group. Without it, the other rows are 0. It must not overlap `x`.

    Returns:
        `[rows, outputs]` in the dtype of `x`, accumulated in float32 and rounded once.
    """
    rows, inputs = expect("x", x, ("rows", "inputs"), FLOATS)
    groups, outputs, _ = expect_weights("weight", weight, ("groups", "outputs", inputs), dtype_name(x))
    expect("offsets", offsets, (groups + 1,), INDICES)
    if bias is not None:
        expect("bias", bias, (groups, outputs), FLOATS)
    return (output(out, (rows, outputs), dtype_name(x)),)


def expect_weights(name: str, weights: Array, shape: tuple[int | str, ...], *dtypes: str) -> tuple[int, ...]:
    """Check one matrix or a stack of them, and return its shape."""
    found = expect(name, weights, shape, dtypes)
    if 0 in found:
        raise ValueError(f"{name} must not be empty, got shape {list(found)}")
    if len(found) == 3 and found[0] > MAX_GROUPS:
        raise ValueError(f"{name} must stack at most {MAX_GROUPS} matrices, got {found[0]}")
    return found


OPS = (skinny_matmul, grouped_matmul)
