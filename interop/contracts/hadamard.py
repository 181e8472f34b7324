"""The contract of the Hadamard transform."""

from typing import NamedTuple

from .checks import Array, Results, dtype_name, expect, output

MAX_WIDTH = 2**15
# Bit `n` of this says whether `n` has an odd number of bits.
ODD_BITS = 0b10010110


def hadamard_transform(x: Array, *, out: Array | None = None) -> Results:
    """Rotate each row by the Walsh-Hadamard matrix, which spreads outliers before they are quantized.

    The result is `x @ H / sqrt(width)`, where `H[i, j]` is -1 if `i & j` has an odd number of bits, else 1. The
    transform is its own inverse. A row with an infinity or a NaN has no finite result, and no effect on other rows.

    Args:
        x: bfloat16 or float16 `[..., width]`, with up to four axes. `width` is a power of two, at most 32768.
        out: a buffer for the result. It may be `x`.

    Returns:
        Shaped as `x`, in its dtype. Sums are float32, and between two stages they keep at least twice the bits of `x`.
    """
    shape = expect("x", x, None, ("bfloat16", "float16"))
    if not 1 <= len(shape) <= 4:
        raise ValueError(f"x must have one to four axes, got shape {list(shape)}")
    if not 0 < shape[-1] <= MAX_WIDTH or shape[-1] & shape[-1] - 1:
        raise ValueError(f"x must have a width that is a power of two, at most {MAX_WIDTH}, got {shape[-1]}")
    return (output(out, shape, dtype_name(x)),)


class Factors(NamedTuple):
    """A row seen as `[chunks, down, across]`. The transform is one along each of these axes in turn.

    The tensor cores take the last two, which are 1 or from 16 to 64. If `down` is 1, a tile has many rows.
    """

    chunks: int
    down: int
    across: int

    @staticmethod
    def of(width: int) -> "Factors":
        """The factors of a power of two."""
        across = 1 if width < 16 else min(width, 64) if width <= 256 else min(max(width // 64, 16), 64)
        down = 1 if width <= 256 else min(width // across, 64)
        return Factors(width // (down * across), down, across)


def terms_of(x: Array) -> int:
    """How many bfloat16 terms hold a sum between the two products."""
    return 2 if dtype_name(x) == "bfloat16" else 3


OPS = (hadamard_transform,)
