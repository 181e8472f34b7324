"""In which order both backends gather rows. `docs/kernels.md` has the reason."""

# The bytes of a source that stay in L2 while a result streams through it, and the least that memory writes well.
_CACHED_BYTES, _NARROWEST, _WIDEST = 2**22, 512, 2048


def band_bytes(rows: int, row_bytes: int, count: int) -> int | None:
    """How much of every row to gather before any of the rest, or None to finish each row first."""
    if count <= rows or rows * row_bytes <= 4 * _CACHED_BYTES or rows * _NARROWEST > 4 * _CACHED_BYTES:
        return None
    return min(max(_CACHED_BYTES >> (rows - 1).bit_length(), _NARROWEST), _WIDEST)
