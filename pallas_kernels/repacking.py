"""Changes of layout. Bound by memory: each element of a result fetches its own bits, and the caches serve repeats."""

import functools
import math
import operator

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ..interop.contracts import repacking as contracts
from ..interop.formats import SWIZZLE_ROWS
from ..interop.plans.repacking import Moves, stages_rows
from .targets import dispatch
from .targets.base import Block, Program, Ref, Scalar, Target, divide, iota, output_buffer
from .targets.mosaic import MosaicGpu, MosaicProgram
from .targets.picking import pick, pick_staged

__all__ = ["gather_columns", "repack", "unswizzle_scales"]

# A GPU program's outputs and words. In the transposition, it reads and writes runs of at least 64 bytes.
REPACKED_TILE = (64, 16)
# Its rows and columns in `gather_columns`. The rows share their indices.
GATHERED_TILE = (4, 512)
# Its words of four scales.
UNSWIZZLED_WORDS = 8
_TPU_LANES = 128


def repack(
    packed: Array, order: Array | None = None, *, layout: str, bits: int, to: str = "codes", out: Array | None = None
) -> Array:
    """Move the codes of int32 `packed` from `layout` to uint8 `[outputs, bytes]`, or as `to` says. Overwrites `out`."""
    results = contracts.repack(packed, order, layout=layout, bits=bits, to=to, out=out)
    return dispatch(_repack, results, packed, order, layout=layout, bits=bits, to=to)


def gather_columns(x: Array, indices: Array, *, out: Array | None = None) -> Array:
    """Copy the columns of `x` `[rows, width]` at int `indices`, or zeros where there is none. Overwrites only `out`."""
    return dispatch(_gather_columns, contracts.gather_columns(x, indices, out=out), x, indices)


def unswizzle_scales(
    scales: Array,
    *,
    rows: int,
    offsets: Array | None = None,
    counts: Array | None = None,
    scale_offsets: Array | None = None,
    out: Array | None = None,
) -> Array:
    """Turn fp8 or uint8 `scales` in 128x4 tiles into a plain `[rows, columns]`. Overwrites only `out`."""
    groups = {"offsets": offsets, "counts": counts, "scale_offsets": scale_offsets}
    results = contracts.unswizzle_scales(scales, rows=rows, out=out, **groups)
    return dispatch(_unswizzle_scales, results, scales, *groups.values(), out, rows=rows)


def _repack(target: Target, packed: Array, order: Array | None, *, layout: str, bits: int, to: str) -> Array:
    [result] = contracts.repack(packed, order, layout=layout, bits=bits, to=to)
    assert result
    if 0 in result.shape:
        return jnp.zeros(result.shape, result.dtype)
    source = contracts.packing(layout, bits)
    stack, (outputs, inputs) = math.prod(packed.shape[:-2]), source.matrix_shape(packed, bits)
    output_axis = int(to == "exllama")
    row_bytes = result.shape[-1 - output_axis] * jnp.dtype(result.dtype).itemsize
    word = jnp.dtype(jnp.uint8 if row_bytes % 4 else jnp.int32)
    moves = Moves.of(source, packed, bits, to, 8 * word.itemsize, ordered=order is not None)
    words = row_bytes // word.itemsize

    # A block of the source has all the inputs of some outputs, which are `stride` words. A TPU wants whole registers.
    per_word = 1 if source.packs_inputs else moves.word // math.gcd(moves.word, bits)
    tile_outputs, tile_words = REPACKED_TILE
    if not target.is_gpu:
        tile_outputs, tile_words = min(outputs, _TPU_LANES * per_word), min(words, _TPU_LANES)
    stride = tile_outputs if source.packs_inputs else tile_outputs * bits // moves.word
    down, across = pl.cdiv(outputs, tile_outputs), pl.cdiv(words, tile_words)

    def place(program: Scalar) -> tuple[Scalar, Scalar, Scalar]:
        return divide(program, down * across), lax.rem(divide(program, across), down), lax.rem(program, across)

    def repack_kernel(p: Program, packed: Ref, order: Ref | None, out: Ref) -> None:
        output = iota(out.shape, output_axis)
        index = place(p.ids[0])[2] * tile_words + iota(out.shape, 1 - output_axis)
        is_split = moves.interleaves and bits == 3
        first = divide(index, 3) * 32 + lax.rem(index, 3) * 10 if is_split else index * moves.count

        def code(column: Array) -> Array:
            if order is not None:
                column = pick(p, order, jnp.zeros_like(column), column, transposed=bool(output_axis))
                column = jnp.clip(column, 0, inputs - 1)
            along, other = (column, output) if source.packs_inputs else (output, column)
            pieces = []
            for piece in range(3 if bits == 3 else 1):
                bit = _bit_of(moves, along, piece)
                held_in = divide(_bit_of(moves, first, 0) if moves.from_one_word else bit, moves.word)
                where = (other, held_in) if source.packed_axis else (held_in, other)
                held = pick(p, packed, *where, transposed=source.input_axis == output_axis)
                pieces.append((held >> (bit & moves.word - 1) & (1 if bits == 3 else 2**bits - 1)) << piece)
            return sum(pieces[1:], pieces[0])

        filled = code(first) + source.increment
        for i in range(1, moves.count):
            shift = i // 2 * bits + i % 2 * 16 if moves.interleaves else i * moves.field
            filled |= code(first + i) + source.increment << shift
        for i in range(2 if is_split else 0):
            filled |= (code(divide(index, 3) * 32 + 30 + i) >> lax.rem(index, 3) & 1) << 15 + 16 * i
        p.store(out, filled)

    def source_place(program: Scalar) -> tuple[Scalar, ...]:
        matrix, block, _ = place(program)
        return matrix, *_pair(block, 0, swapped=not source.input_axis)

    def result_place(program: Scalar) -> tuple[Scalar, ...]:
        matrix, *blocks = place(program)
        return matrix, *_pair(*blocks, swapped=output_axis)

    source_block = _pair(stride, packed.shape[source.input_axis - 2], swapped=not source.input_axis)
    tile = _pair(tile_outputs, tile_words, swapped=output_axis)
    buffer = output_buffer(None, (stack, *_pair(outputs, words, swapped=output_axis)), word)
    [repacked] = target.launch(
        repack_kernel,
        grid=(stack * down * across,),
        tile=tile,
        inputs=[
            Block(packed.reshape(stack, *packed.shape[-2:]), (None, *source_block), source_place),
            None if order is None else Block(order[None], (1, len(order)), lambda _: (0, 0)),
        ],
        outputs=[Block(buffer, (None, *tile), result_place)],
    )
    return repacked.view(result.dtype).reshape(result.shape)


def _pair[T](first: T, second: T, *, swapped: int) -> tuple[T, T]:
    return (second, first) if swapped else (first, second)


def _bit_of(moves: Moves, index: Array, piece: int) -> Array:
    """Where a code starts in its stream. Codes of 3 bits may straddle words, so they are read a bit at a time."""
    if not moves.source.interleaved:
        return index * moves.bits + piece
    if moves.bits != 3:
        per_word = 32 // moves.bits
        return (index & -per_word) * moves.bits + ((index & per_word - 1) >> 1) * moves.bits + (index & 1) * 16
    place = index & 31
    in_half = jnp.where(place < 30, divide(place, 10) * 32 + (lax.rem(place, 10) >> 1) * 3 + piece, 32 * piece + 15)
    return (index >> 5) * 96 + in_half + (index & 1) * 16


def _gather_columns(target: Target, x: Array, indices: Array) -> Array:
    (rows, width), (count,) = x.shape, indices.shape
    if not (x.size and count):
        return jnp.zeros((rows, count), x.dtype)
    source = x.view(f"int{8 * x.dtype.itemsize}")
    if isinstance(target, MosaicGpu) and stages_rows(rows, width, count):
        return _gather_staged_columns(target, source, indices).view(x.dtype)
    tile = GATHERED_TILE if target.is_gpu else (min(rows, _TPU_LANES), min(count, _TPU_LANES))
    across = pl.cdiv(count, tile[1])

    def gather_columns_kernel(p: Program, x: Ref, indices: Ref, out: Ref) -> None:
        column = p.load(indices, out.shape)
        picked = pick(p, x, iota(column.shape, 0), column)
        p.store(out, jnp.where((column >= 0) & (column < width), picked, 0))

    [gathered] = target.launch(
        gather_columns_kernel,
        grid=(pl.cdiv(rows, tile[0]) * across,),
        tile=(1, tile[1]),
        inputs=[
            Block(source, (tile[0], width), lambda i: (divide(i, across), 0)),
            Block(indices[None], (1, tile[1]), lambda i: (0, lax.rem(i, across))),
        ],
        outputs=[
            Block(
                output_buffer(None, (rows, count), source.dtype),
                tile,
                lambda i: (divide(i, across), lax.rem(i, across)),
            )
        ],
    )
    return gathered.view(x.dtype)


def _gather_staged_columns(target: MosaicGpu, x: Array, indices: Array) -> Array:
    """The rows that fill a word pass through shared memory together, so that one look-up serves them all."""
    (rows, width), (count,), bits = x.shape, indices.shape, 8 * x.dtype.itemsize
    together = 32 // bits

    def gather_staged_columns_kernel(p: MosaicProgram, x: Ref, indices: Ref, out: Ref) -> None:
        column = p.load(indices)
        fields = [p.load(x.at[i : i + 1]).astype(jnp.int32) << i * bits for i in range(together)]
        words = functools.reduce(operator.or_, fields)
        words = jnp.where((column >= 0) & (column < width), pick_staged(p, words, column), 0)
        for i in range(together):
            p.store(out.at[i : i + 1], words >> i * bits)

    [gathered] = target.launch(
        gather_staged_columns_kernel,
        grid=(pl.cdiv(rows, together),),
        tile=(1, 128 * min(16 // x.dtype.itemsize, 8)),
        inputs=[Block(x.view(f"uint{bits}"), (together, width), lambda i: (i, 0)), Block(indices[None])],
        outputs=[Block(output_buffer(None, (rows, count), x.dtype), (together, count), lambda i: (i, 0))],
    )
    return gathered


def _unswizzle_scales(
    target: Target,
    scales: Array,
    offsets: Array | None,
    counts: Array | None,
    scale_offsets: Array | None,
    out: Array | None,
    *,
    rows: int,
) -> Array:
    """A band is 128 rows of `scales`. Its tiles are 128 words, one for each row."""
    bands, words = len(scales) // SWIZZLE_ROWS, scales.shape[1] // 4
    if out is None and (offsets is not None or not (rows and words)):
        out = jnp.zeros((rows, 4 * words), scales.dtype)
    if not (scales.size and rows and (offsets is None or len(offsets))):
        assert out is not None
        return out
    tile_words = UNSWIZZLED_WORDS if target.is_gpu else words
    across = pl.cdiv(words, tile_words)

    def unswizzle_scales_kernel(p: Program, *refs: Ref) -> None:
        offsets, counts, scale_offsets, tiles, out = refs
        band = jnp.int32(divide(p.ids[0], across))
        own = out.at[:, :, pl.ds(lax.rem(p.ids[0], across) * tile_words, tile_words)] if target.is_gpu else out

        def move(first: Scalar, begin: Scalar, end: Scalar) -> None:
            """Write the rows from `begin` to `end` of the result, given that the band starts at its row `first`."""
            row = iota((SWIZZLE_ROWS, tile_words), 0) + (begin - first)
            moved = pick(p, tiles, iota(row.shape, 1), (row & 31) * 4 + (row >> 5), transposed=True)
            p.store_rows(own, begin, end, moved)

        if offsets is None:
            move(band * SWIZZLE_ROWS, band * SWIZZLE_ROWS, rows)
            return

        @pl.loop(0, offsets.shape[0])
        def _(group: Array) -> None:
            # Ordered and clamped so that nothing that counts can overflow.
            within = band - jnp.maximum(scale_offsets[group] >> 7, -(2**23))
            left = jnp.maximum(counts[group], 0) - within * SWIZZLE_ROWS
            first = jnp.minimum(offsets[group], rows) + within * SWIZZLE_ROWS
            begin, end = jnp.maximum(first, 0), jnp.minimum(first + jnp.minimum(left, SWIZZLE_ROWS), rows)
            pl.when((within >= 0) & (left > 0) & (begin < end))(lambda: move(first, begin, end))

    source = scales.view(jnp.int32).reshape(bands, words, SWIZZLE_ROWS)
    [plain] = target.launch(
        unswizzle_scales_kernel,
        grid=((pl.cdiv(rows, SWIZZLE_ROWS) if offsets is None else bands) * across,),
        tile=(SWIZZLE_ROWS, tile_words),
        scalars=[offsets, counts, scale_offsets],
        inputs=[
            Block(source, (None, tile_words, SWIZZLE_ROWS), lambda i, *_: (divide(i, across), lax.rem(i, across), 0))
        ],
        outputs=[Block(output_buffer(None if out is None else out.view(jnp.int32), (rows, 1, words), jnp.int32))],
    )
    return plain.reshape(rows, words).view(scales.dtype)
