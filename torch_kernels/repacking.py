"""Changes of layout. Bound by memory: each element of a result fetches its own bits, and the caches serve repeats."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interop.contracts import repacking as contracts
from ..interop.formats import SWIZZLE_ROWS
from ..interop.plans.repacking import Moves, stages_rows
from ..interop.replay import replayed
from .runtime import Strided, allocate, launch, strided, torch_op, warps_for
from .tiles import at, await_inputs, padded_range

__all__ = ["gather_columns", "repack", "unswizzle_scales"]

WARPS = 4
# A program's outputs and words. In the transposition, it reads and writes runs of at least 64 bytes.
REPACKED_TILE = (64, 16)
# Its rows and columns in `gather_columns`. The rows share their indices.
GATHERED_TILE = (4, 512)
# A thread's columns of rows that pass through shared memory.
STAGED_PER_THREAD = 16
# Its columns of scales.
UNSWIZZLED_COLUMNS = 32


@replayed
def repack(
    packed: Tensor, order: Tensor | None = None, *, layout: str, bits: int, to: str = "codes", out: Tensor | None = None
) -> Tensor:
    """Move the codes of int32 `packed` from `layout` to uint8 `[outputs, bytes]`, or as `to` says. Overwrites `out`."""
    [result] = contracts.repack(packed, order, layout=layout, bits=bits, to=to, out=out)
    out = allocate(result, out, packed)
    _repack(packed, order, out, layout, bits, to)
    return out


@replayed
def gather_columns(x: Tensor, indices: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Copy the columns of `x` `[rows, width]` at int `indices`, or zeros where there is none. Overwrites only `out`."""
    [result] = contracts.gather_columns(x, indices, out=out)
    out = allocate(result, out, x)
    _gather_columns(x, indices, out)
    return out


@replayed
def unswizzle_scales(
    scales: Tensor,
    *,
    rows: int,
    offsets: Tensor | None = None,
    counts: Tensor | None = None,
    scale_offsets: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Turn fp8 or uint8 `scales` in 128x4 tiles into a plain `[rows, columns]`. Overwrites only `out`."""
    groups = {"offsets": offsets, "counts": counts, "scale_offsets": scale_offsets}
    [result] = contracts.unswizzle_scales(scales, rows=rows, out=out, **groups)
    if out is None and offsets is not None:
        out = scales.new_zeros(rows, scales.shape[1])
    out = allocate(result, out, scales)
    _unswizzle_scales(scales, offsets, counts, scale_offsets, out)
    return out


@torch_op("out")
def _repack(packed: Tensor, order: Tensor | None, out: Tensor, layout: str, bits: int, to: str) -> None:
    if not out.numel():
        return
    source = contracts.packing(layout, bits)
    _, inputs = source.matrix_shape(packed, bits)
    packed, out = (array if array.ndim == 3 else array[None] for array in (packed, out))
    out = out.mT if to == "exllama" else _as_words(out)
    moves = Moves.of(source, packed, bits, to, 8 * out.itemsize, ordered=order is not None)
    stack, outputs, words = out.shape
    launch(
        _repack_kernel,
        (stack * triton.cdiv(outputs, REPACKED_TILE[0]) * triton.cdiv(words, REPACKED_TILE[1]),),
        warps=WARPS,
        streams=strided(packed if source.packed_axis else packed.mT),
        order=strided(order),
        out=strided(out),
        OUTPUTS=outputs,
        INPUTS=inputs,
        WORDS=words,
        BITS=bits,
        PACKS_INPUTS=source.packs_inputs,
        INTERLEAVED=source.interleaved,
        INCREMENT=source.increment,
        FIELD=moves.field,
        COUNT=moves.count,
        INTERLEAVES=moves.interleaves,
        FROM_ONE_WORD=moves.from_one_word,
        TILE_OUTPUTS=REPACKED_TILE[0],
        TILE_WORDS=REPACKED_TILE[1],
    )


def _as_words(array: Tensor) -> Tensor:
    """Bytes as int32, where they lie so."""
    lengths = (*array.stride()[:-1], array.shape[-1], array.storage_offset(), array.data_ptr())
    return array.view(torch.int32) if array.stride(-1) == 1 and all(length % 4 == 0 for length in lengths) else array


@triton.jit
def _bit_of(index: tl.tensor, PIECE: tl.constexpr, BITS: tl.constexpr, INTERLEAVED: tl.constexpr) -> tl.tensor:
    """Where a code starts in its stream. Codes of 3 bits may straddle words, so they are read a bit at a time."""
    if not INTERLEAVED:
        bit = index * BITS + PIECE
    elif BITS != 3:
        bit = index // (32 // BITS) * 32 + index % (32 // BITS) // 2 * BITS + index % 2 * 16
    else:
        place = index % 32
        in_half = tl.where(place < 30, place // 10 * 32 + place % 10 // 2 * 3 + PIECE, 32 * PIECE + 15)
        bit = index // 32 * 96 + in_half + index % 2 * 16
    return bit


@triton.jit
def _repack_kernel(
    streams: Strided,
    order: Strided | None,
    out: Strided,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    WORDS: tl.constexpr,
    BITS: tl.constexpr,
    PACKS_INPUTS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    INCREMENT: tl.constexpr,
    FIELD: tl.constexpr,
    COUNT: tl.constexpr,
    INTERLEAVES: tl.constexpr,
    FROM_ONE_WORD: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_WORDS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    down: tl.constexpr = (OUTPUTS + TILE_OUTPUTS - 1) // TILE_OUTPUTS
    across: tl.constexpr = (WORDS + TILE_WORDS - 1) // TILE_WORDS
    word: tl.constexpr = streams.base.dtype.element_ty.primitive_bitwidth
    is_split: tl.constexpr = INTERLEAVES and BITS == 3
    matrix = tl.program_id(0) // (down * across)
    output = tl.program_id(0) // across % down * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)[:, None]
    index = tl.program_id(0) % across * TILE_WORDS + tl.arange(0, TILE_WORDS)[None, :]
    inside = (output < OUTPUTS) & (index < WORDS)
    first = index // 3 * 32 + index % 3 * 10 if is_split else index * COUNT
    await_inputs(PDL)

    filled = tl.zeros((TILE_OUTPUTS, TILE_WORDS), tl.int32)
    for i in tl.static_range(COUNT + (2 if is_split else 0)):
        column = first + i if i < COUNT else index // 3 * 32 + (30 + i - COUNT)
        if order is not None:
            column = tl.minimum(tl.maximum(tl.load(at(order, (column,)), index < WORDS, 0), 0), INPUTS - 1).to(tl.int32)
        code = tl.full(filled.shape, INCREMENT, tl.int32)
        for piece in tl.static_range(3 if BITS == 3 else 1):
            bit = _bit_of(column if PACKS_INPUTS else output, piece, BITS, INTERLEAVED)
            # Loads that are spelled alike become one.
            held_in = (_bit_of(first, 0, BITS, INTERLEAVED) if FROM_ONE_WORD else bit) // word
            held = tl.load(at(streams, (matrix, output if PACKS_INPUTS else column, held_in)), inside, 0).to(tl.int32)
            code += (held >> bit % word & (1 if BITS == 3 else (1 << BITS) - 1)) << piece
        if i < COUNT:
            filled |= code << (i // 2 * BITS + i % 2 * 16 if INTERLEAVES else i * FIELD)
        else:
            filled |= (code >> index % 3 & 1) << 15 + 16 * (i - COUNT)
    tl.store(at(out, (matrix, output, index)), filled, inside)


@torch_op("out")
def _gather_columns(x: Tensor, indices: Tensor, out: Tensor) -> None:
    (rows, count), integer = out.shape, getattr(torch, f"int{8 * x.itemsize}")
    if stages_rows(rows, x.shape[1], count):
        return launch(
            _gather_staged_columns_kernel,
            (triton.cdiv(rows, 4 // x.itemsize),),
            warps=warps_for(max(x.shape[1], count), STAGED_PER_THREAD),
            x=strided(x.view(integer)),
            indices=strided(indices),
            out=strided(out.view(integer)),
            rows=rows,
            WIDTH=x.shape[1],
            COUNT=count,
        )
    return launch(
        _gather_columns_kernel,
        (triton.cdiv(rows, GATHERED_TILE[0]) * triton.cdiv(count, GATHERED_TILE[1]),),
        warps=WARPS,
        x=strided(x.view(integer)),
        indices=strided(indices),
        out=strided(out.view(integer)),
        rows=rows,
        WIDTH=x.shape[1],
        COUNT=count,
        ROWS=GATHERED_TILE[0],
        COLUMNS=GATHERED_TILE[1],
    )


@triton.jit(do_not_specialize=["rows"])
def _gather_columns_kernel(
    x: Strided,
    indices: Strided,
    out: Strided,
    rows: int,
    WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    across: tl.constexpr = (COUNT + COLUMNS - 1) // COLUMNS
    row = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    await_inputs(PDL)

    source = tl.load(at(indices, (column,)), column < COUNT, -1)
    values = tl.load(at(x, (row, source)), (row < rows) & (source >= 0) & (source < WIDTH), 0)
    tl.store(at(out, (row, column)), values, (row < rows) & (column < COUNT))


@triton.jit(do_not_specialize=["rows"])
def _gather_staged_columns_kernel(
    x: Strided, indices: Strided, out: Strided, rows: int, WIDTH: tl.constexpr, COUNT: tl.constexpr, PDL: tl.constexpr
) -> None:
    """The rows that fill a word pass through shared memory together, so that one look-up serves them all."""
    BITS: tl.constexpr = x.base.dtype.element_ty.primitive_bitwidth
    first, column, place = tl.program_id(0) * (32 // BITS), padded_range(WIDTH), padded_range(COUNT)
    await_inputs(PDL)

    source, words = tl.load(at(indices, (place,)), place < COUNT, -1), tl.zeros(column.shape, tl.int32)
    for i in tl.static_range(32 // BITS):
        row = tl.load(at(x, (first + i, column)), (first + i < rows) & (column < WIDTH), 0).to(tl.int32)
        words |= (row if i == 32 // BITS - 1 else row & (1 << BITS) - 1) << i * BITS
    named = (source >= 0) & (source < WIDTH)
    words = tl.where(named, tl.gather(words, tl.where(named, source, 0).to(tl.int32), 0), 0)
    for i in tl.static_range(32 // BITS):
        tl.store(at(out, (first + i, place)), words >> i * BITS, (first + i < rows) & (place < COUNT))


@torch_op("out")
def _unswizzle_scales(
    scales: Tensor, offsets: Tensor | None, counts: Tensor | None, scale_offsets: Tensor | None, out: Tensor
) -> None:
    """A band is 128 rows of `scales`."""
    (rows, columns), groups = out.shape, 1 if offsets is None else len(offsets)
    bands = triton.cdiv(rows if offsets is None else len(scales), SWIZZLE_ROWS)
    launch(
        _unswizzle_scales_kernel,
        (bands * triton.cdiv(columns, UNSWIZZLED_COLUMNS) if rows and groups else 0,),
        warps=WARPS,
        scales=strided(scales.view(torch.uint8)),
        offsets=strided(offsets),
        counts=strided(counts),
        scale_offsets=strided(scale_offsets),
        out=strided(out.view(torch.uint8)),
        rows=rows,
        GROUPS=groups,
        WIDTH=columns,
        COLUMNS=UNSWIZZLED_COLUMNS,
    )


@triton.jit(do_not_specialize=["rows"])
def _unswizzle_scales_kernel(
    scales: Strided,
    offsets: Strided | None,
    counts: Strided | None,
    scale_offsets: Strided | None,
    out: Strided,
    rows: int,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    band, first_column = (tl.program_id(0) // across).to(tl.int64), tl.program_id(0) % across * COLUMNS
    row, column = tl.arange(0, 128)[:, None], first_column + tl.arange(0, COLUMNS)[None, :]
    await_inputs(PDL)

    if offsets is None:
        values = _load_band(scales, band, first_column, WIDTH, COLUMNS)
        _store_band(out, values, band * 128 + row, column, True, rows, WIDTH)
    else:
        group = padded_range(GROUPS)
        skipped = (band - (tl.load(at(scale_offsets, (group,)), group < GROUPS, 0) >> 7)) * 128
        left = tl.load(at(counts, (group,)), group < GROUPS, 0) - skipped
        firsts = tl.load(at(offsets, (group,)), group < GROUPS, 0) + skipped
        # One group, unless several share their scales.
        readers = (skipped >= 0) & (left > 0)
        for _ in range(tl.sum(readers.to(tl.int32))):
            chosen = group == tl.min(tl.where(readers, group, GROUPS))
            first, count = tl.sum(tl.where(chosen, firsts, 0)), tl.sum(tl.where(chosen, left, 0))
            values = _load_band(scales, band, first_column, WIDTH, COLUMNS)
            _store_band(out, values, first + row, column, row < count, rows, WIDTH)
            readers &= ~chosen


@triton.jit
def _load_band(
    scales: Strided, band: tl.tensor, first_column: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """Read neighbouring tiles in the order of memory, and rearrange them on the chip."""
    byte = first_column * 128 + tl.arange(0, 128 * COLUMNS)
    tiles = tl.load(at(scales, (band * 128 + byte // WIDTH, byte % WIDTH)), byte < 128 * WIDTH)
    return tiles.reshape(COLUMNS // 4, 32, 4, 4).permute(2, 1, 0, 3).reshape(128, COLUMNS)


@triton.jit
def _store_band(
    out: Strided, values: tl.tensor, row: tl.tensor, column: tl.tensor, kept: tl.tensor, rows: int, WIDTH: tl.constexpr
) -> None:
    tl.store(at(out, (row, column)), values, (row >= 0) & (row < rows) & (column < WIDTH) & kept)
