"""The gather from a latent cache. Bound by memory. A program takes some rows of the result, whoever owns them."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ...interop.contracts import latent_gather as contracts
from ...interop.contracts.checks import FLOATS, Result
from ...interop.records import record_named
from ..cache.codes import from_fp8
from ..targets import dispatch
from ..targets.base import Target, output_buffer
from ..targets.copying import copies_bits
from ..targets.exact import Exact
from ..targets.located import Located, Piece, Shape, Slot, Span, quotient_and_rest
from .records import Packing
from .tasks import Numbering, Refs, Task, each_tile, run_tasks, store

__all__ = ["gather_latent_cache"]

_INDICES = ("block_table", "starts", "first_positions", "host_rows", "resident_slots")


def gather_latent_cache(
    cache: Array,
    block_table: Array,
    starts: Array,
    first_positions: Array | None = None,
    *,
    rows: int | None = None,
    out_dtype: str | None = None,
    scale: Array | None = None,
    record: str | None = None,
    host_cache: Array | None = None,
    host_rows: Array | None = None,
    resident_slots: Array | None = None,
    out: Array | None = None,
) -> Array:
    """Decode or copy each sequence's rows of `cache` `[pages, page_size, width]` to `[rows, width]`, or over `out`."""
    results = contracts.gather_latent_cache(**locals())
    indices = dict(zip(_INDICES, (block_table, starts, first_positions, host_rows, resident_slots), strict=True))
    arrays = cache, host_cache, scale, out, indices
    return dispatch(_gather_latent_cache, results, *arrays, result=results[0], record=record)


@copies_bits
def _gather_latent_cache(
    target: Target,
    cache: Array,
    host_cache: Array | None,
    scale: Array | None,
    out: Array | None,
    indices: dict[str, Any],
    *,
    result: Result,
    record: str | None,
) -> Array:
    (length, width), (pages, page_size, _) = result.shape, cache.shape
    packing = Packing(record_named(record), page_size) if record else None
    decodes_fp8 = not packing and cache.dtype.name not in (*FLOATS, result.dtype)

    def body(rows: Located, refs: Refs) -> None:
        numbering, exact = Numbering(rows, length), Exact(target, rows.p)
        factor = None if scale is None else numbering.number(refs["scale"], rows.shape(width)[1])
        listed = _listed_slots(rows, refs, length, indices["block_table"].shape, page_size)

        @functools.cache
        def sources(shape: Shape) -> list[Slot]:
            """Where the rows lie in `cache`, and in `host_cache`."""
            page, row, valid = listed(shape)
            if host_cache is None:
                return [Slot(page, row, valid & (page < pages))]
            virtual, known = page * page_size + row, refs["host_rows"].shape[0]
            valid &= (page <= known // page_size) & (virtual < known)
            slot, host_row = (rows.look_up(refs[name], virtual, valid) for name in ("resident_slots", "host_rows"))
            page, row = quotient_and_rest(slot, page_size)
            spilled = (slot < 0) & (host_row >= 0) & (host_row < len(host_cache))
            return [Slot(page, row, (slot >= 0) & (page < pages)), Slot(host_row, 0, spilled)]

        def load(span: Span) -> Piece:
            piece = rows.load(refs["cache"], lambda shape: sources(shape)[0], span)
            if host_cache is None:
                return piece
            other = rows.load(refs["host_cache"], lambda shape: sources(shape)[1], span)
            # What is not read is 0.
            return Piece(span, [*map(_either, piece.tiles, other.tiles)])

        def destination(shape: Shape) -> Slot:
            own, found = numbering.own(shape), [source.valid for source in sources(shape)]
            return own if out is None else own._replace(valid=functools.reduce(jnp.logical_or, found))

        pieces = packing.decoded(exact, [*map(load, packing.spans())]) if packing else [load(Span(0, width))]
        if decodes_fp8:
            pieces = each_tile(lambda codes: exact.held(from_fp8(codes, cache.dtype.name)), pieces)
        if factor is not None:
            pieces = each_tile(lambda x: x * factor, pieces)
        if result.dtype in FLOATS:
            pieces = each_tile(lambda x: x if x.dtype == result.dtype else x.astype(jnp.float32), pieces)
        store(rows, refs["out"], destination, pieces)

    gathered = run_tasks(
        target,
        "gather_latent_cache_kernel",
        [Task(body, length, 1, 1 << width.bit_length() - 1)],
        scalars=indices,
        inputs={
            "cache": packing.operand(cache) if packing else cache,
            "host_cache": None if host_cache is None else host_cache[:, None],
            "scale": None if scale is None else scale.reshape(1, 1, 1),
        },
        outputs={"out": output_buffer(out, (length, 1, width), result.dtype)},
    )
    return gathered["out"].reshape(result.shape)


def _either(a: Array, b: Array) -> Array:
    bits = jnp.dtype(f"uint{8 * a.itemsize}")
    return lax.bitcast_convert_type(lax.bitcast_convert_type(a, bits) | lax.bitcast_convert_type(b, bits), a.dtype)


def _listed_slots(rows: Located, refs: Refs, length: int, table: Shape, page_size: int) -> Any:
    """Find each row's sequence and position, and return a locator of what the block table lists for them."""
    sequences, max_pages = table

    def owned(row: Array, sequence: Array) -> list[Array]:
        exists, is_bounded = sequence < sequences, sequence + 1 < refs["starts"].shape[0]
        start = rows.look_up(refs["starts"], sequence, exists)
        end = rows.look_up(refs["starts"], sequence + 1, is_bounded)
        position = row - start
        if refs["first_positions"] is not None:
            position += rows.look_up(refs["first_positions"], sequence, exists)
        owns = exists & (start <= row) & (row < jnp.where(is_bounded, end, length)) & (row < length)
        return [jnp.where(owns, sequence, -1), jnp.where(owns, position, -1)]

    owners = rows.largest(sequences, owned)

    def locate(shape: Shape) -> Slot:
        sequence, position = owners(shape)
        entry, row = quotient_and_rest(position, page_size)
        page = rows.look_up(refs["block_table"], sequence * max_pages + entry, (position >= 0) & (entry < max_pages))
        return Slot(page, row, page >= 0)

    return locate
