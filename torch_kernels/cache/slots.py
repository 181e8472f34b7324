"""How one token's heads reach their slot, whatever the cache's format."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ...interop.contracts import cache as contracts
from ..runtime import Strided, strided
from ..tiles import at, padded_range
from .codes import GROUP, Encoding, as_operand, encoded

_SWIZZLE_ROWS = tl.constexpr(contracts.SWIZZLE_ROWS)


def token_major(cache: Tensor, layout: str) -> Tensor:
    """View a cache as `[pages, page_size, heads, head_size]`, so that only strides tell the layouts apart."""
    return cache if layout == "NHD" else cache.transpose(1, 2)


def by_head(scale: Tensor | None) -> Strided | None:
    """A scale for `load_scale`, with no axis if all heads share it."""
    return strided(scale) if scale is None or scale.numel() > 1 else Strided(scale, ())


def cache_arguments(
    k_cache: Tensor,
    v_cache: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    k_scale_cache: Tensor | None,
    v_scale_cache: Tensor | None,
    layout: str,
    swizzled_v_scales: bool,
    four_over_six: bool,
) -> dict[str, Any]:
    """The arguments by which a kernel knows a pair of caches."""
    caches = {"k_cache": k_cache, "v_cache": v_cache, "k_scale_cache": k_scale_cache, "v_scale_cache": v_scale_cache}
    pages, page_size, _, _ = token_major(k_cache, layout).shape
    return {
        **{name: None if c is None else strided(token_major(as_operand(c), layout)) for name, c in caches.items()},
        "k_scale": by_head(k_scale),
        "v_scale": by_head(v_scale),
        "pages": pages,
        "PAGE_SIZE": page_size,
        "ENCODING": Encoding.of(k_cache, k_scale_cache is not None, four_over_six),
        "SWIZZLED": swizzled_v_scales,
    }


@triton.jit
def locate_slot(slots: Strided, token: tl.tensor, pages: int, PAGE_SIZE: tl.constexpr) -> tl.tuple:
    """A token's `(page, row)`, and whether that is inside the cache."""
    slot = tl.load(at(slots, (token,)))
    return (slot // PAGE_SIZE, slot % PAGE_SIZE), (slot >= 0) & (slot // PAGE_SIZE < pages)


@triton.jit
def load_scale(scale: Strided, head: tl.tensor, HEADS: tl.constexpr) -> tl.tensor:
    """Each head's scale. One for all is read as a number, so that a thread inverts it only once."""
    return tl.load(scale.base if len(scale.strides) == 0 else at(scale, (tl.minimum(head, HEADS - 1),)))


@triton.jit
def load_token(x: Strided, index: tl.tuple, inside: tl.tensor, ENCODING: tl.constexpr) -> tl.tensor:
    """A token's heads. Where they are to be searched for their largest magnitudes, the padding is 0."""
    return tl.load(at(x, index), inside, 0.0 if ENCODING.by_token else None)


@triton.jit
def store_token(
    cache: Strided,
    scale_cache: Strided | None,
    rows: tl.tuple,
    heads: tl.tensor,
    scale: tl.tensor | None,
    wanted: tl.tensor,
    SIZE: tl.constexpr,
    ENCODING: tl.constexpr,
    SWIZZLED: tl.constexpr,
) -> None:
    """Encode whole heads of `SIZE` values, and store those that are `wanted` in `rows` of a cache."""
    WIDTH: tl.constexpr = SIZE // 2 if ENCODING.kind == "nvfp4" else SIZE
    codes, scales = encoded((heads,), scale, ENCODING)
    column = padded_range(WIDTH)[None, :]
    tl.store(at(cache, rows + (column,)), codes[0], wanted & (column < WIDTH))
    store_scales(scale_cache, rows, scales, wanted, SIZE, ENCODING, SWIZZLED)


@triton.jit
def store_scales(
    scale_cache: Strided | None,
    rows: tl.tuple,
    scales: tl.tensor,
    wanted: tl.tensor,
    SIZE: tl.constexpr,
    ENCODING: tl.constexpr,
    SWIZZLED: tl.constexpr,
) -> None:
    """Store the new scales of heads, if the cache has any."""
    if scale_cache is not None:
        GROUPS: tl.constexpr = SIZE // GROUP if ENCODING.kind == "nvfp4" else 1
        page, row, head = rows
        group = tl.arange(0, scales.shape[1])[None, :]
        wanted &= group < GROUPS
        if SWIZZLED:
            place = _SWIZZLE_ROWS * group + row % _SWIZZLE_ROWS
            row, group = row - row % _SWIZZLE_ROWS + place // GROUPS, place % GROUPS
        tl.store(at(scale_cache, (page, row, head, group)), scales, wanted)
