"""The copies of a cache: into another dtype, and into another array. Bound by memory."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl

from ...interop.contracts import copies as contracts
from ...interop.contracts.checks import FLOATS
from ..rows import STRETCH_BYTES, Stretches
from ..targets import dispatch
from ..targets.base import Block, Listed, Program, Ref, Target, divide, output_buffer
from ..targets.exact import Exact
from .codes import as_stored, fp8, from_fp8, held_dtype

__all__ = ["convert_cache", "copy_pages"]

_CONVERTED_COLUMNS = 1024
# With `counts`, this many programs for each processor share the runs, however few those are.
_COUNTED_PROGRAMS = 8


def convert_cache(cache: Array, *, out_dtype: str, scale: float = 1.0, out: Array | None = None) -> Array:
    """Turn a float `cache` into the fp8 codes of `cache / scale`, or codes into floats. Overwrites only `out`."""
    results = contracts.convert_cache(**locals())
    return dispatch(_convert_cache, results, cache, out, dtype=out_dtype, scale=float(np.float32(scale)))


def copy_pages(
    source: Array, destination: Array, source_offsets: Array, destination_offsets: Array, counts: Array | None = None
) -> Array:
    """Copy runs of `counts` pages over `destination`. From another device, that is donated: use only the result."""
    results = contracts.copy_pages(**locals())
    arrays = source, destination, source_offsets, destination_offsets, counts
    is_concrete = all(isinstance(a, Array) and not isinstance(a, jax.core.Tracer) for a in (source, destination))
    if is_concrete and source.devices() != destination.devices():
        return _transfer(source, destination, contracts.runs_inside(*arrays))
    return dispatch(_copy_pages, results, *arrays)


_copy_in_place = jax.jit(copy_pages, donate_argnums=1)


def _transfer(source: Array, destination: Array, runs: Sequence[tuple[int, int, int]]) -> Array:
    """Gather the runs beside `source`, send them as one array, and spread them over `destination`."""
    if not runs:
        return destination
    starts, places, counts = np.array(runs, np.int32).T
    packed = np.cumsum(counts, dtype=np.int32) - counts
    staged = jnp.empty((counts.sum(), *source.shape[1:]), source.dtype, device=source.sharding)
    staged = jax.device_put(_copy_in_place(source, staged, starts, packed, counts), destination.sharding)
    return _copy_in_place(staged, destination, packed, places, counts)


def _convert_cache(target: Target, cache: Array, out: Array | None, *, dtype: str, scale: float) -> Array:
    width = math.gcd(cache.size, _CONVERTED_COLUMNS)
    shape = (cache.size // width, width)
    tile = (target.rows_per_program(*shape), width)

    def convert_cache_kernel(p: Program, x: Ref, out: Ref) -> None:
        exact, loaded = Exact(target, p), p.load(x)
        if dtype in FLOATS:
            p.store(out, exact.held(from_fp8(loaded, cache.dtype.name)) * scale)
        else:
            p.store(out, as_stored(fp8(exact, loaded.astype(jnp.float32), scale, dtype), out.dtype))

    held = held_dtype(target, dtype)
    [converted] = target.launch(
        convert_cache_kernel,
        grid=(pl.cdiv(shape[0], tile[0]),),
        tile=tile,
        inputs=[Block(cache.reshape(shape).view(held_dtype(target, cache.dtype)), tile, lambda i: (i, 0))],
        outputs=[Block(output_buffer(None if out is None else out.view(held), shape, held), tile, lambda i: (i, 0))],
    )
    return converted.view(dtype).reshape(cache.shape)


def _copy_pages(
    target: Target, source: Array, destination: Array, starts: Array, places: Array, counts: Array | None
) -> Array:
    if 0 in (source.size, destination.size):
        return destination
    source_pages, pages = (a.reshape(len(a), -1).view(held_dtype(target, a.dtype)) for a in (source, destination))
    stretches = Stretches.of(target, pages)
    programs, rows, shares = len(starts) * stretches.per_row, 1, 1
    if counts is not None:
        rows = max(STRETCH_BYTES // (stretches.columns * pages.dtype.itemsize), 1)
        shares = pl.cdiv(_COUNTED_PROGRAMS * target.processors, programs or 1) if target.is_gpu else 1

    def copy_pages_kernel(p: Program, starts: Ref, places: Ref, counts: Ref | None, source: Ref, out: Ref) -> None:
        run = stretches.place(p.ids[0])[0]
        start, place, count = starts[run], places[run], 1 if counts is None else jnp.maximum(counts[run], 0)
        inside = (start >= 0) & (place >= 0) & (start <= len(source_pages) - count) & (place <= len(pages) - count)
        steps = divide(count - p.ids[1] * rows + (shares * rows - 1), shares * rows)

        @pl.loop(0, jnp.where(inside, steps, 0))
        def _(step: Array) -> None:
            done = (step * shares + p.ids[1]) * rows
            tile = p.load_listed(stretches.narrow(p, source), Listed(None, start + done, rows, start + count))
            p.store_listed(stretches.narrow(p, out), Listed(None, place + done, rows, place + count), tile)

    [copied] = target.launch(
        copy_pages_kernel,
        grid=(programs, shares),
        tile=(rows, stretches.columns),
        scalars=[starts, places, counts],
        inputs=[Block(source_pages)],
        outputs=[Block(pages)],
    )
    return copied.view(destination.dtype).reshape(destination.shape)
