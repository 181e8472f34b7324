"""Addressing the indexer's cache."""

import triton
import triton.language as tl

from ..runtime import Strided
from ..tiles import at


@triton.jit
def in_page(cache: Strided, page: tl.tensor, element: tl.tensor, PAGES: tl.constexpr) -> tl.tensor:
    """Pointers to elements of pages, counted as if a page's rows lay end to end."""
    if cache.strides[1] == PAGES.width * cache.strides[2]:
        pointers = at(cache, (page, 0, element))
    else:
        pointers = at(cache, (page, element // PAGES.width, element % PAGES.width))
    return pointers


@triton.jit
def find_keys(
    table: Strided, sequence: tl.tensor, key: tl.tensor, used: tl.tensor, pages: int, PAGES: tl.constexpr
) -> tl.tuple:
    """The pages and rows of a sequence's keys. A bad page id reads some other page, never other memory."""
    page = tl.load(at(table, (sequence, key // PAGES.page_size)), used, 0)
    return tl.minimum(tl.maximum(page, 0), pages - 1), key % PAGES.page_size


@triton.jit
def load_keys(
    cache: Strided, page: tl.tensor, row: tl.tensor, column: tl.tensor, used: tl.tensor, PAGES: tl.constexpr
) -> tl.tensor:
    """A row of floats or of codes' bytes for each key."""
    pointers = in_page(cache, page[:, None], row[:, None] * PAGES.size + column[None, :], PAGES)
    return tl.load(pointers, used[:, None] & (column < PAGES.size)[None, :], 0)


@triton.jit
def load_scales(
    cache: Strided, page: tl.tensor, row: tl.tensor, group: int, used: tl.tensor, PAGES: tl.constexpr
) -> tl.tensor:
    """The bits of one group's scale for each key. They are read as bytes, since a view may lie anywhere."""
    first, byte = PAGES.first_scale + 4 * (row * PAGES.groups + group), tl.arange(0, 4)[None, :]
    parts = tl.load(in_page(cache, page[:, None], first[:, None] + byte, PAGES), used[:, None], 0)
    return tl.sum(parts.to(tl.int32) << 8 * byte, 1)
