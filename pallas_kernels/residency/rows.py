"""Fetching the host's rows, which is bound by the link to it, and forgetting those that it has rewritten."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ...interop.contracts import residency as contracts
from ..cache.codes import held_dtype
from ..cache.slots import at_slot
from ..targets import dispatch
from ..targets.base import LIST, Block, Listed, Program, Ref, Target, divide, iota, list_length, next_power_of_2
from ..targets.copying import copies_bits
from ..targets.gpu import Access, GpuProgram

__all__ = ["fetch_rows", "forget_rows"]

# What a GPU's program takes: bytes of rows, the most of one row, and cells.
_FETCHED_BYTES, _STRETCH_BYTES, _FORGOTTEN_CELLS = 2048, 2048, 1024


def forget_rows(rows: Array, requests: Array, held: Array, *, states: Array | None = None) -> Array:
    """Overwrite with -1 the cells of int32 `held` `[..., states, cells]` that hold a token's row for its request."""
    return dispatch(_forget_rows, contracts.forget_rows(**locals()), held, requests, rows, states)


def fetch_rows(
    rows: Array, slots: Array, source: Array, cache: Array, *, counts: Array | None = None, mask: Array | None = None
) -> Array:
    """Overwrite `slots` of `cache` `[pages, page_size, width]` with `rows` of `source`, which may lie on the host."""
    results = contracts.fetch_rows(**locals())
    if isinstance(source, Array) and jax.typeof(source).memory_space == jax.memory.Space.Host:
        raise ValueError("source must not be of memory kind pinned_host: pass gemel.interop.device_view of it")
    return dispatch(_fetch_rows, results, source, cache, rows, slots, counts, mask)


def state_of(request: Array, states: Ref | None, shape: tuple[int, ...] | None, count: int) -> Array:
    """A request's state, one of `count`, or else -1. `shape` is that of `states`."""
    if states is not None and shape is not None:
        listed = (request >= 0) & (request < shape[0])
        request = jnp.where(listed, states[jnp.where(listed, request, 0)], -1)
    return jnp.where((request >= 0) & (request < count), request, -1)


def _forget_rows(target: Target, held: Array, requests: Array, rows: Array, states: Array | None) -> Array:
    *_, count, cells = held.shape
    length, shape = min(list_length(cells), _FORGOTTEN_CELLS), None if states is None else states.shape

    def forget_rows_kernel(p: Program, requests: Ref, rows: Ref, states: Ref | None, held: Ref) -> None:
        token, layer, part = p.ids
        row, state = rows[token], state_of(requests[token], states, shape, count)

        @pl.when((row >= 0) & (state >= 0))
        def _() -> None:
            cell = part * length + iota((1, length), 1)
            index, inside = (layer * count + state) * cells + cell, cell < cells
            p.store_at(held, index, -1, inside & (p.load_at(held, index, inside) == row))

    [forgotten] = target.launch(
        forget_rows_kernel,
        grid=(len(rows), math.prod(held.shape[:-2]), pl.cdiv(cells, length) if count else 0),
        tile=LIST,
        scalars=[requests, rows, states],
        scalar_outputs=[held.reshape(-1)],
    )
    return forgotten.reshape(held.shape)


@copies_bits
def _fetch_rows(
    target: Target, source: Array, cache: Array, rows: Array, slots: Array, counts: Array | None, mask: Array | None
) -> Array:
    (tokens, k), (pages, page_size, width), itemsize = rows.shape, cache.shape, cache.dtype.itemsize
    shape = (1, width)
    if target.is_gpu:
        columns = min(next_power_of_2(width), _STRETCH_BYTES // itemsize)
        shape = (_FETCHED_BYTES // itemsize // max(columns, 16), max(columns, 16))
    turns = pl.cdiv(k, shape[0])

    def fetch_rows_kernel(p: Program, rows: Ref, slots: Ref, counts: Ref, mask: Ref, source: Ref, cache: Ref) -> None:
        token, first = divide(p.ids[0], turns), lax.rem(jnp.int32(p.ids[0]), turns) * shape[0]
        count = k if counts is None else jnp.minimum(counts[token], k)

        def by_threads(p: GpuProgram) -> None:
            place, column = first + iota(shape, 0), p.ids[1] * shape[1] + iota(shape, 1)

            def entries(ref: Ref) -> Array:
                return p.gather(Access(ref, shape, (token * k + jnp.minimum(place, k - 1),), None, 1, 1))[0]

            row, slot, run = entries(rows), entries(slots), math.gcd(width, 16 // itemsize)
            page = divide(slot, page_size)
            wanted = (place < count) & (row >= 0) & (slot >= 0) & (page < pages) & (column < width)
            wanted = wanted if mask is None else wanted & (entries(mask) != 0)
            copies = p.gather(
                Access(source.ref, shape, (row, column), wanted & (row < source.shape[0]), run, 1, remote=True)
            )
            p.scatter(Access(cache.ref, shape, (page, slot - page * page_size, column), wanted, run, 1), copies)

        def by_dma() -> None:
            def write(page: Array, row: Array) -> None:
                copy = p.load_listed(source, Listed(rows, entry, 1, source.shape[0]))
                p.fill(cache.at[page, pl.ds(row, 1)], lambda staged: p.store(staged, copy))

            entry = token * k + first
            wanted = rows[entry] >= 0 if mask is None else (rows[entry] >= 0) & (mask[entry] != 0)
            at_slot(jnp.where(wanted, slots[entry], -1), pages, page_size, write)

        pl.when(first < count)(lambda: by_threads(p) if isinstance(p, GpuProgram) else by_dma())

    held = held_dtype(target, cache.dtype)
    [fetched] = target.launch(
        fetch_rows_kernel,
        grid=(tokens * turns, pl.cdiv(width, shape[1])),
        tile=shape,
        scalars=[None if array is None else array.reshape(-1) for array in (rows, slots, counts, mask)],
        inputs=[Block(source.view(held))],
        outputs=[Block(cache.view(held))],
    )
    return fetched.view(cache.dtype)
