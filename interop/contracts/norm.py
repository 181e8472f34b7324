"""Contracts of the norms."""

from .checks import FLOATS, Array, Results, dtype_name, expect, expect_number, output, updated

# A row stays in registers between its sum and its scaling.
MAX_WIDTH = 65536


def rms_norm(
    x: Array, weight: Array | None = None, *, eps: float = 1e-6, zero_centered: bool = False, out: Array | None = None
) -> Results:
    """Scale each row to unit root mean square: `x * rsqrt(mean(x²) + eps) * weight`.

    Args:
        x: float `[..., width]`, with 1 to 4 axes and a width of at most 65536.
        weight: any float dtype; `[width]`, or `[x.shape[0], width]` for one row per outermost index. None means 1.
        eps: added to the mean square.
        zero_centered: multiply by `1 + weight`, as Gemma does.
        out: overwritten with the result. It may be `x`.

    Returns:
        An array like `x`, computed in float32 and rounded once.
    """
    shape = expect("x", x, None, FLOATS)
    if not 1 <= len(shape) <= 4 or not 1 <= shape[-1] <= MAX_WIDTH:
        raise ValueError(f"x must have 1 to 4 axes and a width from 1 to {MAX_WIDTH}, got {list(shape)}")
    if weight is not None:
        per_row = len(expect("weight", weight, None, FLOATS)) == 2 and len(shape) > 1
        expect("weight", weight, (shape[0], shape[-1]) if per_row else shape[-1:], FLOATS)
    expect_number("eps", eps, minimum=0)
    return (output(out, shape, dtype_name(x)),)


def add_rms_norm(
    x: Array,
    residual: Array,
    weight: Array | None = None,
    *,
    eps: float = 1e-6,
    zero_centered: bool = False,
    out: Array | None = None,
) -> Results:
    """Add `x` to the residual stream, then take the `rms_norm` of the sum.

    Args:
        x: float `[..., width]`.
        residual: like `x`. Overwritten with `x + residual`.
        weight: as in `rms_norm`.
        eps: added to the mean square.
        zero_centered: multiply by `1 + weight`.
        out: overwritten with the normed rows. It may be `x`.

    Returns:
        `(normed, residual)`. The norm sees the sum as it is stored, rounded to the dtype of `x`.
    """
    normed = rms_norm(x, weight, eps=eps, zero_centered=zero_centered, out=out)
    expect("residual", residual, tuple(x.shape), (dtype_name(x),))
    return (*normed, updated("residual", residual))


OPS = (rms_norm, add_rms_norm)
