"""The contract of two norms in one launch."""

from ..formats import FP8, parse
from .checks import FLOATS, Array, Result, Results, dtype_name, expect, expect_choice, expect_number
from .norm import MAX_WIDTH

_FORMATS = ("fp8:row", "fp8:128")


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
    expect_choice("format", format, _FORMATS)
    if width % (group := parse(format).columns or width):
        raise ValueError(f"format must have groups that divide the first width of {width}, got {format!r}")
    return Result((rows, width), FP8), Result((rows, width // group), "float32"), last


OPS = (dual_rms_norm,)
