"""The gather from a latent cache. Bound by memory. A program takes some rows of the result, whoever owns them."""

import triton
import triton.language as tl
from torch import Tensor

from ...interop.contracts import latent_gather as contracts
from ...interop.records import record_named
from ...interop.replay import replayed
from ..cache.codes import Encoding, as_operand, from_fp8
from ..runtime import Strided, allocate, device_of, launch, strided, torch_op
from ..tiles import at, await_inputs, columns
from .records import Packing, decoded, load_record

__all__ = ["gather_latent_cache"]

_WARPS = 4
_SHORT_TILE, _LONG_TILE = 1024, 4096
_SHORT_TILES_PER_PROCESSOR = 8
# The sequences that a row is compared with at once.
_SEARCHED = 32


@replayed
def gather_latent_cache(
    cache: Tensor,
    block_table: Tensor,
    starts: Tensor,
    first_positions: Tensor | None = None,
    *,
    rows: int | None = None,
    out_dtype: str | None = None,
    scale: Tensor | None = None,
    record: str | None = None,
    host_cache: Tensor | None = None,
    host_rows: Tensor | None = None,
    resident_slots: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Decode or copy each sequence's rows of `cache` `[pages, page_size, width]` to `[rows, width]`, or over `out`."""
    [gathered] = contracts.gather_latent_cache(
        cache, block_table, starts, first_positions, rows=rows, out_dtype=out_dtype, scale=scale, record=record,
        host_cache=host_cache, host_rows=host_rows, resident_slots=resident_slots, out=out,
    )  # fmt: skip
    keeps, out = out is not None, allocate(gathered, out, cache)
    _gather_latent_cache(
        cache, block_table, starts, first_positions, scale, host_cache, host_rows, resident_slots, out, record, keeps
    )
    return out


@torch_op("out")
def _gather_latent_cache(
    cache: Tensor,
    block_table: Tensor,
    starts: Tensor,
    first_positions: Tensor | None,
    scale: Tensor | None,
    host_cache: Tensor | None,
    host_rows: Tensor | None,
    resident_slots: Tensor | None,
    out: Tensor,
    record: str | None,
    keeps: bool,
) -> None:
    (rows, width), (pages, page_size, _) = out.shape, cache.shape
    # Two tiles hold 576 columns with less padding than one would.
    first = record_named(record).coded if record else 1 << width.bit_length() - 1
    is_short = out.numel() <= _SHORT_TILE * _SHORT_TILES_PER_PROCESSOR * device_of(out).processors
    tile_rows = min(max((_SHORT_TILE if is_short else _LONG_TILE) // triton.next_power_of_2(first), 1), 32)
    launch(
        _gather_kernel,
        (triton.cdiv(rows, tile_rows),),
        warps=_WARPS,
        cache=strided(as_operand(cache)),
        block_table=strided(block_table),
        starts=strided(starts),
        first_positions=strided(first_positions),
        scale=scale,
        host_cache=None if host_cache is None else strided(as_operand(host_cache)[:, None]),
        host_rows=strided(host_rows),
        resident_slots=strided(resident_slots),
        out=strided(as_operand(out)),
        rows=rows,
        sequences=len(block_table),
        bounds=len(starts),
        max_pages=block_table.shape[1],
        pages=pages,
        host_size=0 if host_cache is None else len(host_cache),
        virtual_slots=0 if host_rows is None else len(host_rows),
        PAGE_SIZE=page_size,
        FIRST=first,
        REST=width - first,
        TILE_ROWS=tile_rows,
        SEARCHED=_SEARCHED,
        ENCODING=Encoding() if record or cache.dtype == out.dtype else Encoding.of(cache),
        PACKING=Packing.of(record_named(record), cache) if record else None,
        KEEPS=keeps,
    )


@triton.jit(do_not_specialize=["rows", "sequences", "bounds", "max_pages", "pages", "host_size", "virtual_slots"])
def _gather_kernel(
    cache: Strided,
    block_table: Strided,
    starts: Strided,
    first_positions: Strided | None,
    scale: tl.tensor | None,
    host_cache: Strided | None,
    host_rows: Strided | None,
    resident_slots: Strided | None,
    out: Strided,
    rows: int,
    sequences: int,
    bounds: int,
    max_pages: int,
    pages: int,
    host_size: int,
    virtual_slots: int,
    PAGE_SIZE: tl.constexpr,
    FIRST: tl.constexpr,
    REST: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    SEARCHED: tl.constexpr,
    ENCODING: tl.constexpr,
    PACKING: tl.constexpr,
    KEEPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    await_inputs(PDL)

    factor = 1.0 if scale is None else tl.load(scale)
    sequence, position = _locate(row, starts, first_positions, rows, sequences, bounds, SEARCHED)
    listed = (row < rows) & (sequence >= 0) & (position >= 0) & (position // PAGE_SIZE < max_pages)
    page, line = tl.load(at(block_table, (sequence, position // PAGE_SIZE)), listed, -1), position % PAGE_SIZE
    if host_cache is not None:
        virtual = page.to(tl.int64) * PAGE_SIZE + line
        known = (page >= 0) & (virtual < virtual_slots)
        slot = tl.load(at(resident_slots, (virtual,)), known, -1)
        host_row = tl.load(at(host_rows, (virtual,)), known, -1)
        spilled = (slot < 0) & (host_row >= 0) & (host_row < host_size)
        page, line = tl.where(slot < 0, -1, slot // PAGE_SIZE), slot % PAGE_SIZE
    found = (page >= 0) & (page < pages)
    pieces = _load_rows(cache, (page, line), found, FIRST, REST, PACKING)
    if host_cache is not None:
        others = _load_rows(host_cache, (host_row, 0), spilled, FIRST, REST, PACKING)
        chosen: tl.tuple = ()
        for i in tl.static_range(len(pieces)):
            chosen = chosen + (tl.where(spilled, others[i], pieces[i]),)
        pieces, found = chosen, found | spilled

    if PACKING is not None:
        pieces = decoded(pieces, PACKING)
    elif ENCODING.kind != "float":
        pieces = [from_fp8(piece, ENCODING) * factor for piece in pieces]
    wanted = found if KEEPS else row < rows
    column = columns(FIRST)
    tl.store(at(out, (row, column)), pieces[0], wanted & (column < FIRST))
    if REST:
        column = columns(REST)
        tl.store(at(out, (row, FIRST + column)), pieces[1], wanted & (column < REST))


@triton.jit
def _locate(
    row: tl.tensor,
    starts: Strided,
    first_positions: Strided | None,
    rows: int,
    sequences: int,
    bounds: int,
    SEARCHED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each row's sequence, or -1, and its position there."""
    owners = tl.full((row.shape[0], SEARCHED), -1, tl.int32)
    positions = tl.full((row.shape[0], SEARCHED), -1, tl.int32)
    for first in range(0, sequences, SEARCHED):
        sequence = first + columns(SEARCHED)
        exists = sequence < sequences
        start = tl.load(at(starts, (sequence,)), exists, rows)
        end = tl.load(at(starts, (sequence + 1,)), sequence + 1 < bounds, rows)
        position = row - start
        if first_positions is not None:
            position += tl.load(at(first_positions, (sequence,)), exists, 0)
        owns = (start <= row) & (row < end) & (position >= 0) & (position < 2**31 - 1)
        owners, positions = tl.where(owns, sequence, owners), tl.where(owns, position.to(tl.int32), positions)
    return tl.max(owners, 1, keep_dims=True), tl.max(positions, 1, keep_dims=True)


@triton.jit
def _load_rows(
    cache: Strided, slot: tl.tuple, wanted: tl.tensor, FIRST: tl.constexpr, REST: tl.constexpr, PACKING: tl.constexpr
) -> tl.tuple:
    """A record's fields, or else the first columns and any others. Rows that are not `wanted` are 0."""
    if PACKING is not None:
        pieces = load_record(cache, slot, wanted, PACKING)
    else:
        column = columns(FIRST)
        pieces = (tl.load(at(cache, slot + (column,)), wanted, 0),)
        if REST:
            column = columns(REST)
            pieces = pieces + (tl.load(at(cache, slot + (FIRST + column,)), wanted & (column < REST), 0),)
    return pieces
