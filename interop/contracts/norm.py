"""Contracts of the norms."""

from ..formats import FP8, parse
from .checks import FLOATS, Array, Result, Results, dtype_name, expect, expect_choice, expect_number, output, updated

# A row stays in registers between its sum and its scaling.
MAX_WIDTH = 65536
DUAL_FORMATS = ("fp8:row", "fp8:128")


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


def dual_rms_norm(
    x: Array,
    first_weight: Array,
    second_weight: Array,
    *,
    second: Array | None = None,
    eps: float = 1e-6,
    second_eps: float | None = None,
    format: str | None = None,
) -> Results:
    """Take the `rms_norm` of two runs of columns in one launch, as of latent attention's two latents.

    Args:
        x: float `[rows, columns]`: the first run, then the second, then any columns that are not read.
        first_weight: any float dtype, `[first_width]`.
        second_weight: any float dtype, `[second_width]`. Each width is at most 65536.
        second: `[rows, second_width]` in the dtype of `x`, if the second run does not lie in `x`.
        eps: added to the first run's mean square.
        second_eps: added to the second's. None is `eps`.
        format: "fp8:row" or "fp8:128", to `quantize` the first result once it is rounded.

    Returns:
        `(first, second)` in the dtype of `x`, or with a format `(codes, scales, second)`. Nothing is overwritten.
    """
    rows, columns = expect("x", x, ("rows", "columns"), FLOATS)
    (width,) = expect("first_weight", first_weight, ("first_width",), FLOATS)
    (second_width,) = expect("second_weight", second_weight, ("second_width",), FLOATS)
    if not (1 <= width <= MAX_WIDTH and 1 <= second_width <= MAX_WIDTH):
        raise ValueError(f"the weights must have widths from 1 to {MAX_WIDTH}, got {width} and {second_width}")
    if second is not None:
        expect("second", second, (rows, second_width), (dtype_name(x),))
    if columns < (needed := width + (second_width if second is None else 0)):
        raise ValueError(f"x must have at least the {needed} columns that are normed, got {columns}")
    expect_number("eps", eps, minimum=0)
    if second_eps is not None:
        expect_number("second_eps", second_eps, minimum=0)
    last = Result((rows, second_width), dtype_name(x))
    if format is None:
        return Result((rows, width), dtype_name(x)), last
    expect_choice("format", format, DUAL_FORMATS)
    if width % (group := parse(format).columns or width):
        raise ValueError(f"format must have groups that divide the first width of {width}, got {format!r}")
    return Result((rows, width), FP8), Result((rows, width // group), "float32"), last


OPS = (rms_norm, add_rms_norm, dual_rms_norm)
