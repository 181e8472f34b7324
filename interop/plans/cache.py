"""When both backends write a transposed cache by bands of adjacent slots. `docs/kernels.md` has the reason."""

import math

# Fewer tokens do not repay a second launch. A sector holds 16 values of 16 bits.
_FEWEST_TOKENS, _NARROWEST_BAND, _WIDEST_BAND = 512, 4, 16


def band_of(tokens: int, page_size: int) -> int | None:
    """How many slots are written together, or None if each token is written alone."""
    band = math.gcd(page_size, _WIDEST_BAND)
    return band if tokens >= _FEWEST_TOKENS and band >= _NARROWEST_BAND else None
