"""The writes into the paged KV cache. A program takes one token, except in `bands`."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ...interop.contracts import cache as contracts
from ...interop.contracts.cache import Layout
from ...interop.plans.cache import band_of
from ...interop.replay import replayed
from ..runtime import Strided, fixed_strides, launch, strided, torch_op, warps_for
from ..tiles import at, await_inputs, padded_range
from .bands import write_bands
from .codes import Encoding, as_operand, encoded
from .slots import by_head, cache_arguments, load_scale, load_token, locate_slot, store_token

__all__ = ["write_cache", "write_transposed_cache"]


@replayed
def write_cache(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    k_scale_cache: Tensor | None = None,
    v_scale_cache: Tensor | None = None,
    layout: Layout = "NHD",
    swizzled_v_scales: bool = False,
    four_over_six: bool = False,
) -> tuple[Tensor, ...]:
    """Store float `k` and `v` `[tokens, heads, size]`, or their codes, over the caches' rows at int `slots`."""
    contracts.write_cache(
        k, v, k_cache, v_cache, slots, k_scale=k_scale, v_scale=v_scale, k_scale_cache=k_scale_cache,
        v_scale_cache=v_scale_cache, layout=layout, swizzled_v_scales=swizzled_v_scales, four_over_six=four_over_six,
    )  # fmt: skip
    caches = (k_cache, v_cache, k_scale, v_scale, k_scale_cache, v_scale_cache)
    _write_cache(k, v, slots, *caches, layout, swizzled_v_scales, four_over_six)
    return tuple([cache for cache in (k_cache, v_cache, k_scale_cache, v_scale_cache) if cache is not None])


@replayed
def write_transposed_cache(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """As `write_cache`, overwriting caches of five axes in which a page's tokens lie side by side."""
    contracts.write_transposed_cache(k, v, k_cache, v_cache, slots, k_scale=k_scale, v_scale=v_scale)
    _write_transposed_cache(k, v, k_cache, v_cache, slots, k_scale, v_scale)
    return k_cache, v_cache


@torch_op("k_cache", "v_cache", "k_scale_cache", "v_scale_cache")
def _write_cache(
    k: Tensor,
    v: Tensor,
    slots: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    k_scale_cache: Tensor | None,
    v_scale_cache: Tensor | None,
    layout: str,
    swizzled_v_scales: bool,
    four_over_six: bool,
) -> None:
    tokens, heads, head_size = k.shape
    caches = (k_cache, v_cache, k_scale, v_scale, k_scale_cache, v_scale_cache)
    launch(
        _write_cache_kernel,
        (tokens,),
        warps=warps_for(heads * max(head_size, v.shape[2]), per_thread=8),
        k=strided(k),
        v=strided(v),
        slots=strided(slots),
        HEADS=heads,
        HEAD_SIZE=head_size,
        VALUE_SIZE=v.shape[2],
        **cache_arguments(*caches, layout, swizzled_v_scales, four_over_six),
    )


@triton.jit(do_not_specialize=["pages"])
def _write_cache_kernel(
    k: Strided,
    v: Strided,
    k_cache: Strided,
    v_cache: Strided,
    slots: Strided,
    k_scale: Strided | None,
    v_scale: Strided | None,
    k_scale_cache: Strided | None,
    v_scale_cache: Strided | None,
    pages: int,
    PAGE_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    ENCODING: tl.constexpr,
    SWIZZLED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token, head = tl.program_id(0), padded_range(HEADS)[:, None]
    k_column, v_column = padded_range(HEAD_SIZE)[None, :], padded_range(VALUE_SIZE)[None, :]
    k_inside, v_inside = (head < HEADS) & (k_column < HEAD_SIZE), (head < HEADS) & (v_column < VALUE_SIZE)
    await_inputs(PDL)

    # The rows are loaded whatever the slot says, so that all the loads are in flight together.
    keys = load_token(k, (token, head, k_column), k_inside, ENCODING)
    values = load_token(v, (token, head, v_column), v_inside, ENCODING)
    slot, cached = locate_slot(slots, token, pages, PAGE_SIZE)
    key_scale = None if k_scale is None else load_scale(k_scale, head, HEADS)
    value_scale = None if v_scale is None else load_scale(v_scale, head, HEADS)

    rows, wanted = slot + (head,), (head < HEADS) & cached
    store_token(k_cache, k_scale_cache, rows, keys, key_scale, wanted, HEAD_SIZE, ENCODING, False)
    store_token(v_cache, v_scale_cache, rows, values, value_scale, wanted, VALUE_SIZE, ENCODING, SWIZZLED)


@torch_op("k_cache", "v_cache")
def _write_transposed_cache(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
) -> None:
    (tokens, heads, head_size), (pages, _, _, page_size, run) = k.shape, k_cache.shape
    arguments: dict[str, Any] = {
        "k": strided(k),
        "v": strided(v),
        "k_cache": fixed_strides(as_operand(k_cache)),
        "v_cache": fixed_strides(as_operand(v_cache)),
        "slots": strided(slots),
        "k_scale": by_head(k_scale),
        "v_scale": by_head(v_scale),
        "pages": pages,
        "PAGE_SIZE": page_size,
        "HEADS": heads,
        "HEAD_SIZE": head_size,
        "VALUE_SIZE": v.shape[2],
        "RUN": run,
        "ROWS": v_cache.shape[4],
        "ENCODING": Encoding.of(k_cache),
    }
    if band := band_of(tokens, page_size):
        write_bands(slots, band, arguments)
    else:
        warps = warps_for(heads * max(head_size, v.shape[2]), per_thread=8)
        launch(_write_transposed_cache_kernel, (tokens,), warps=warps, **arguments)


@triton.jit(do_not_specialize=["pages"])
def _write_transposed_cache_kernel(
    k: Strided,
    v: Strided,
    k_cache: Strided,
    v_cache: Strided,
    slots: Strided,
    k_scale: Strided | None,
    v_scale: Strided | None,
    pages: int,
    PAGE_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
    ENCODING: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    # A key is stored as rows of one run each, and a value one element at a time.
    RUNS: tl.constexpr = HEAD_SIZE // RUN
    runs, place = padded_range(HEADS * RUNS)[:, None], padded_range(RUN)[None, :]
    k_head, run, k_inside = runs // RUNS, runs % RUNS, (runs < HEADS * RUNS) & (place < RUN)
    # Told that it is not contiguous, Triton gives adjacent elements to adjacent threads, and so to few lines of memory.
    element = tl.max_contiguous(padded_range(HEADS * VALUE_SIZE), 1)
    v_head, column, v_inside = element // VALUE_SIZE, element % VALUE_SIZE, element < HEADS * VALUE_SIZE
    await_inputs(PDL)

    keys = tl.load(at(k, (token, k_head, run * RUN + place)), k_inside)
    values = tl.load(at(v, (token, v_head, column)), v_inside)
    slot, cached = locate_slot(slots, token, pages, PAGE_SIZE)
    key_scale = None if k_scale is None else load_scale(k_scale, k_head, HEADS)
    value_scale = None if v_scale is None else load_scale(v_scale, v_head, HEADS)

    page, row = slot
    k_codes, _ = encoded((keys,), key_scale, ENCODING)
    v_codes, _ = encoded((values,), value_scale, ENCODING)
    tl.store(at(k_cache, (page, k_head, run, row, place)), k_codes[0], k_inside & cached)
    tl.store(at(v_cache, (page, v_head, row // ROWS, column, row % ROWS)), v_codes[0], v_inside & cached)
