"""The write into the paged KV cache."""

from collections.abc import Callable

from jax import Array, lax
from jax.experimental import pallas as pl

from ..interop.contracts import cache as contracts
from ..interop.contracts.cache import CacheShape, Layout, in_layout
from .targets import dispatch
from .targets.base import Block, Buffer, Program, Ref, Target, divide


def write_cache(
    k: Array,
    v: Array,
    k_cache: Array,
    v_cache: Array,
    slots: Array,
    *,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    k_scale_cache: Array | None = None,
    v_scale_cache: Array | None = None,
    layout: Layout = "NHD",
    swizzled_v_scales: bool = False,
    four_over_six: bool = False,
) -> tuple[Array, ...]:
    """Copy float `k` and `v` `[tokens, heads, head_size]` over the caches' rows at int `slots`; return the caches."""
    results = contracts.write_cache(k, v, k_cache, v_cache, slots, layout=layout)
    return dispatch(_write_cache, results, k, v, k_cache, v_cache, slots, layout=layout)


def token_block(array: Buffer) -> Block:
    """Give each program one token's heads."""
    return Block(array, (None, *array.shape[1:]), lambda token, *_: (token, 0, 0))


def fill_slot(p: Program, cache: Ref, slot: Array, layout: Layout, write: Callable[[Ref], None]) -> None:
    """Have `write` fill the `[heads, head_size]` at `slot`, if that is inside the cache."""
    shape = CacheShape.of(cache, layout)
    page, row = divide(slot, shape.page_size), lax.rem(slot, shape.page_size)

    @pl.when((slot >= 0) & (page < shape.pages))
    def _() -> None:
        p.fill(cache.at[in_layout(layout, page, row, slice(None))], write)


def _write_cache(
    target: Target, k: Array, v: Array, k_cache: Array, v_cache: Array, slots: Array, *, layout: Layout
) -> list[Array]:
    def write_cache_kernel(p: Program, slots: Ref, k: Ref, v: Ref, k_cache: Ref, v_cache: Ref) -> None:
        # The rows are loaded whatever the slot says, so that all three loads are in flight together.
        slot, keys, values = slots[p.ids[0]], p.load(k), p.load(v)
        fill_slot(p, k_cache, slot, layout, lambda row: p.store(row, keys))
        fill_slot(p, v_cache, slot, layout, lambda row: p.store(row, values))

    tokens, heads, head_size = k.shape
    return target.launch(
        write_cache_kernel,
        grid=(tokens,),
        tile=(heads, head_size),
        scalars=[slots],
        inputs=[token_block(k), token_block(v)],
        outputs=[Block(k_cache), Block(v_cache)],
    )
