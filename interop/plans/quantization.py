"""What both backends decide alike in a quantizer. `docs/kernels.md` has the reasons."""

from ..formats import Format, Rule

# The elements of a small tile, and the adjacent ones that a thread takes.
SMALL_TILE, SMALL_RUN = 512, 4
_MOST_ELEMENTS, _WIDEST_GROUP = 2**21, 128
# About what all running programs hold, and a row that is worth a request of its own.
_PREFETCHED_BYTES, _NARROWEST_PREFETCHED = 2**23, 4096


def prefetched_row(rows: int, row_bytes: int) -> int:
    """How many rows on lies the one that a norm's program calls into L2, or 0 for none."""
    return (
        _PREFETCHED_BYTES // row_bytes
        if row_bytes >= _NARROWEST_PREFETCHED and rows * row_bytes >= 4 * _PREFETCHED_BYTES
        else 0
    )


def has_tame_scales(rule: Rule) -> bool:
    """Whether every new scale but 0 and its inverse are normal numbers, so that no division needs a slow path."""
    return rule.max_code >= 16 and rule.min_scale <= 1


def in_small_tiles(form: Format, static: bool, elements: int) -> bool:
    """Whether the work is too little to hide a thread's arithmetic, and a warp still holds each new scale's group."""
    fits_a_warp = static or (form.columns is not None and form.columns <= _WIDEST_GROUP)
    return elements <= _MOST_ELEMENTS and form.element.bits == 8 and fits_a_warp
