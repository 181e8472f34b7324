"""The contract of attention over a token's own earlier residuals, as in Kimi-K3."""

from .checks import FLOATS, Array, Results, dtype_name, expect, expect_count, expect_number, output, updated


def attend_residuals(
    residual: Array,
    saved: Array,
    norm_weight: Array,
    query: Array,
    *,
    count: int,
    delta: Array | None = None,
    save_at: int | None = None,
    eps: float = 1e-6,
    out_weight: Array | None = None,
    out_eps: float = 1e-6,
    out: Array | None = None,
) -> Results:
    """Mix each token's residual with those it saved earlier, by a softmax over them.

    A source's score is `rms_norm(source, norm_weight) . query`, with no other scale. The softmax weighs the sources as
    they are, not normed.

    Args:
        residual: float `[tokens, width]`, the last source. With `delta`, it is first overwritten with their sum.
        saved: `[tokens, capacity, width]`, in the dtype of `residual`.
        norm_weight: any float dtype, `[width]`.
        query: any float dtype, `[width]`.
        count: how many of `saved` are sources, from the first on. The others may hold anything.
        delta: like `residual`.
        save_at: an entry of `saved`, which is overwritten with the new residual before the sources are read.
        eps: added to a source's mean square.
        out_weight: any float dtype, `[width]`. With it, the mix is RMS-normed and scaled.
        out_eps: added to the mix's mean square.
        out: overwritten with the mix.

    Returns:
        `(mix, residual, saved)`, with None for either of the last two that is not overwritten. The mix is computed in
        float32 from the rounded residual, and rounded once.
    """
    tokens, width = expect("residual", residual, ("tokens", "width"), FLOATS)
    if width == 0:
        raise ValueError("residual must have at least one column")
    dtype = dtype_name(residual)
    _, capacity, _ = expect("saved", saved, (tokens, "capacity", width), (dtype,))
    expect("norm_weight", norm_weight, (width,), FLOATS)
    expect("query", query, (width,), FLOATS)
    expect_count("count", count)
    if count > capacity:
        raise ValueError(f"count must be at most the {capacity} entries of saved, got {count}")
    if delta is not None:
        expect("delta", delta, (tokens, width), (dtype,))
    if save_at is not None:
        expect_count("save_at", save_at)
        if save_at >= capacity:
            raise ValueError(f"save_at must be below the {capacity} entries of saved, got {save_at}")
    if out_weight is not None:
        expect("out_weight", out_weight, (width,), FLOATS)
    expect_number("eps", eps, minimum=0)
    expect_number("out_eps", out_eps, minimum=0)
    return (
        output(out, (tokens, width), dtype),
        None if delta is None else updated("residual", residual),
        None if save_at is None else updated("saved", saved),
    )


OPS = (attend_residuals,)
