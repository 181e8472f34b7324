"""The writes into the paged KV cache. A program takes one token, except in `bands`."""

from collections.abc import Sequence

from jax import Array, lax
from jax.experimental import pallas as pl

from ...interop.contracts import cache as contracts
from ...interop.contracts.cache import Layout
from ...interop.plans.cache import band_of
from ..targets import dispatch
from ..targets.base import Program, Ref, Scalar, Target, divide, iota
from ..targets.gpu import Access, GpuProgram
from .bands import write_bands
from .slots import Caches, Encoding, at_slot, token_block

__all__ = ["write_cache", "write_transposed_cache"]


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
    """Store float `k` and `v` `[tokens, heads, size]`, or their codes, over the caches' rows at int `slots`."""
    results = contracts.write_cache(**locals())
    caches = Caches(k_scale, v_scale, k_cache, v_cache, k_scale_cache, v_scale_cache)
    encoding = Encoding(k_cache.dtype.name, layout, swizzled_v_scales, four_over_six)
    return dispatch(_write_cache, results, k, v, slots, caches, encoding=encoding)


def write_transposed_cache(
    k: Array,
    v: Array,
    k_cache: Array,
    v_cache: Array,
    slots: Array,
    *,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
) -> tuple[Array, Array]:
    """As `write_cache`, overwriting caches of five axes in which a page's tokens lie side by side."""
    results = contracts.write_transposed_cache(**locals())
    return dispatch(_write_transposed_cache, results, k, v, slots, Caches(k_scale, v_scale, k_cache, v_cache))


def _write_cache(
    target: Target, k: Array, v: Array, slots: Array, caches: Caches, *, encoding: Encoding
) -> list[Array]:
    def write_cache_kernel(p: Program, slots: Ref, k: Ref, v: Ref, *refs: Ref) -> None:
        k_writer, v_writer = Caches(*refs).writers(target, p, encoding)
        # The rows are loaded whatever the slot says, so that all the loads are in flight together.
        slot, keys, values = slots[p.ids[0]], k_writer.load(k), v_writer.load(v)
        k_codes, v_codes = k_writer.encode(keys), v_writer.encode(values)
        k_writer.store(slot, k_codes)
        v_writer.store(slot, v_codes)

    tokens, heads, head_size = k.shape
    results = target.launch(
        write_cache_kernel,
        grid=(tokens,),
        tile=encoding.tile(heads, min(head_size, v.shape[2])),
        scalars=[slots],
        inputs=[token_block(k), token_block(v), *caches.inputs()],
        outputs=caches.outputs(target),
    )
    return caches.restored(results)


def _write_transposed_cache(target: Target, k: Array, v: Array, slots: Array, caches: Caches) -> list[Array]:
    (tokens, heads, head_size), encoding = k.shape, Encoding(caches.k_cache.dtype.name)
    (pages, _, _, page_size, run), rows = caches.k_cache.shape, caches.v_cache.shape[4]
    if target.is_gpu and (band := band_of(tokens, page_size)):
        return write_bands(target, k, v, slots, caches, band)

    def write_transposed_cache_kernel(p: Program, slots: Ref, k: Ref, v: Ref, *refs: Ref) -> None:
        k_writer, v_writer = Caches(*refs).writers(target, p, encoding)
        slot, loaded_keys, loaded_values = slots[p.ids[0]], k_writer.load(k), v_writer.load(v)
        [keys], [values] = k_writer.encode(loaded_keys).codes, v_writer.encode(loaded_values).codes

        def scatter(p: GpuProgram, page: Array, row: Array) -> None:
            def store(cache: Ref, tile: Array, size: int, index: Sequence[Scalar]) -> None:
                head, column = iota(tile.shape, 0), iota(tile.shape, 1)
                inside = (head < heads) & (column < size)
                p.scatter(Access(cache.ref, p.padded(tile.shape), (page, head, *index), inside, 1, 1), [tile])

            column = iota(keys.shape, 1)
            place = (divide(column, run), row, lax.rem(column, run)) if run > 1 else (column, row, 0)
            store(k_writer.cache, keys, head_size, place)
            store(v_writer.cache, values, v.shape[1], (divide(row, rows), iota(values.shape, 1), lax.rem(row, rows)))

        def write(page: Array, row: Array) -> None:
            if isinstance(p, GpuProgram):
                return scatter(p, page, row)
            p.fill(k_writer.cache.at[page, :, :, row], lambda ref: ref.set(keys.reshape(ref.shape)))
            column = v_writer.cache.at[page, :, divide(row, rows), :, pl.ds(lax.rem(row, rows), 1)]
            return p.fill(column, lambda ref: ref.set(values.reshape(ref.shape)))

        at_slot(slot, pages, page_size, write)

    results = target.launch(
        write_transposed_cache_kernel,
        grid=(tokens,),
        # One element a thread, so that a warp's scattered values fall in few lines of memory.
        tile=(1, min(head_size, 128)),
        scalars=[slots],
        inputs=[token_block(k), token_block(v), *caches.inputs()],
        outputs=caches.outputs(target),
    )
    return caches.restored(results)
