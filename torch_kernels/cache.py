"""The write into the paged KV cache."""

import triton
import triton.language as tl
from torch import Tensor

from ..interop.contracts import cache as contracts
from ..interop.contracts.cache import Layout
from .runtime import Strided, launch, strided, torch_op, warps_for
from .tiles import at, await_inputs, padded_range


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
    """Copy float `k` and `v` `[tokens, heads, head_size]` over the caches' rows at int `slots`; return the caches."""
    contracts.write_cache(k, v, k_cache, v_cache, slots, layout=layout)
    _write_cache(k, v, k_cache, v_cache, slots, layout)
    return k_cache, v_cache


def token_major(cache: Tensor, layout: str) -> Tensor:
    """View a cache as `[pages, page_size, heads, head_size]`, so that only strides tell the layouts apart."""
    return cache if layout == "NHD" else cache.transpose(1, 2)


@triton.jit
def locate_slot(slots: Strided, token: tl.tensor, pages: int, PAGE_SIZE: tl.constexpr) -> tl.tuple:
    """A token's `(page, row)`, and whether that is inside the cache."""
    slot = tl.load(at(slots, (token,)))
    return (slot // PAGE_SIZE, slot % PAGE_SIZE), (slot >= 0) & (slot // PAGE_SIZE < pages)


@torch_op("k_cache", "v_cache")
def _write_cache(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, layout: str) -> None:
    k_cache, v_cache = token_major(k_cache, layout), token_major(v_cache, layout)
    pages, page_size, heads, head_size = k_cache.shape
    launch(
        _write_cache_kernel,
        (len(slots),),
        warps=warps_for(heads * head_size, per_thread=8),
        k=strided(k),
        v=strided(v),
        k_cache=strided(k_cache),
        v_cache=strided(v_cache),
        slots=strided(slots),
        pages=pages,
        PAGE_SIZE=page_size,
        HEADS=heads,
        HEAD_SIZE=head_size,
    )


@triton.jit(do_not_specialize=["pages"])
def _write_cache_kernel(
    k: Strided,
    v: Strided,
    k_cache: Strided,
    v_cache: Strided,
    slots: Strided,
    pages: int,
    PAGE_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    head, column = padded_range(HEADS)[:, None], padded_range(HEAD_SIZE)[None, :]
    inside = (head < HEADS) & (column < HEAD_SIZE)
    await_inputs(PDL)

    # The rows are loaded whatever the slot says, so that all three loads are in flight together.
    keys = tl.load(at(k, (token, head, column)), inside)
    values = tl.load(at(v, (token, head, column)), inside)
    slot, cached = locate_slot(slots, token, pages, PAGE_SIZE)
    tl.store(at(k_cache, slot + (head, column)), keys, inside & cached)
    tl.store(at(v_cache, slot + (head, column)), values, inside & cached)
