"""The heads of one token in registers: their load, norm, rotation and store."""

import triton
import triton.language as tl

from ..runtime import Strided
from ..tiles import at, padded_range


@triton.jit
def load_heads(
    array: Strided,
    rows: tl.tuple,
    inside: tl.tensor,
    OFFSET: tl.constexpr,
    PAIRS: tl.constexpr,
    REST: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tuple:
    """Three float32 tiles: the pairs' first elements, their second elements, and the `REST` that does not rotate."""
    if INTERLEAVED and inside.shape[0] == 1:
        # A lone head has too few elements for a thread to get both of a pair from one load.
        first = _load_columns(array, rows, inside, OFFSET, PAIRS, 2)
        second = _load_columns(array, rows, inside, OFFSET + 1, PAIRS, 2)
    elif INTERLEAVED:
        both = _load_columns(array, rows, inside, OFFSET, 2 * PAIRS)
        first, second = tl.split(tl.reshape(both, (both.shape[0], both.shape[1] // 2, 2)))
    else:
        first = _load_columns(array, rows, inside, OFFSET, PAIRS)
        second = _load_columns(array, rows, inside, OFFSET + PAIRS, PAIRS)
    rest = 0.0
    if REST:
        rest = _load_columns(array, rows, inside, 2 * PAIRS, REST)
    return first, second, rest


@triton.jit
def load_angles(
    table: Strided, position: tl.tensor, inside: tl.tensor, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tl.tuple:
    """The cosines and sines, once for each head.

    A thread's 16 bytes of an interleaved head are four pairs. If it read eight angles, the tiles would meet through
    shared memory.
    """
    pair = padded_range(PAIRS)[None, :]
    if INTERLEAVED and PAIRS >= 4:
        pair = tl.max_contiguous(pair, (1, 4))
    cos, mask = tl.broadcast(at(table, (position, pair)), inside & (pair < PAIRS))
    sin = tl.broadcast_to(at(table, (position, PAIRS + pair)), mask.shape)
    return tl.load(cos, mask, 0.0).to(tl.float32), tl.load(sin, mask, 0.0).to(tl.float32)


@triton.jit
def normalize(heads: tl.tuple, gains: tl.tuple, eps: float, PAIRS: tl.constexpr, REST: tl.constexpr) -> tl.tuple:
    """The RMS norm of each head, times `gains`."""
    first, second, rest = heads
    square = tl.sum(first * first + second * second, 1, keep_dims=True)
    if REST:
        square += tl.sum(rest * rest, 1, keep_dims=True)
    scale = tl.rsqrt(square * (1 / (2 * PAIRS + REST)) + eps)
    return first * scale * gains[0], second * scale * gains[1], rest * scale * gains[2]


@triton.jit
def rotate(heads: tl.tuple, angles: tl.tuple, INVERSE: tl.constexpr) -> tl.tuple:
    """Turn each pair by its cosine and sine in `angles`."""
    first, second, rest = heads
    cos, sin = angles
    if INVERSE:
        sin = -sin
    return first * cos - second * sin, second * cos + first * sin, rest


@triton.jit
def rotate_whole(
    array: Strided,
    weight: Strided | None,
    table: Strided,
    rows: tl.tuple,
    position: tl.tensor,
    inside: tl.tensor,
    eps: float,
    PAIRS: tl.constexpr,
    SIZE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    """Heads normed, rotated and rounded in one tile, as NVFP4's groups need. Each column reads its partner itself."""
    column = padded_range(SIZE)[None, :]
    pair = column // 2 if INTERLEAVED else column % PAIRS
    first = 2 * pair if INTERLEAVED else pair
    second = first + (1 if INTERLEAVED else PAIRS)
    turns = column < 2 * PAIRS
    own = _load_columns(array, rows, inside, 0, SIZE)
    x = tl.load(at(array, rows + (first,)), inside & turns, 0.0).to(tl.float32)
    y = tl.load(at(array, rows + (second,)), inside & turns, 0.0).to(tl.float32)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) * (1 / SIZE) + eps)
        own = own * scale * _load_columns(weight, (), inside, 0, SIZE)
        x = x * scale * tl.load(at(weight, (first,)), turns, 0.0).to(tl.float32)
        y = y * scale * tl.load(at(weight, (second,)), turns, 0.0).to(tl.float32)
    cos = tl.load(at(table, (position, pair)), turns, 0.0).to(tl.float32)
    sin = tl.load(at(table, (position, PAIRS + pair)), turns, 0.0).to(tl.float32)
    rotated = tl.where(column == first, x * cos - y * sin, y * cos + x * sin)
    return tl.where(turns, rotated, own).to(array.base.dtype.element_ty)


@triton.jit
def store_heads(
    array: Strided,
    rows: tl.tuple,
    heads: tl.tuple,
    inside: tl.tensor,
    OFFSET: tl.constexpr,
    PAIRS: tl.constexpr,
    REST: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    """Write tiles as `load_heads` gives them."""
    first, second = heads[0], heads[1]
    if INTERLEAVED and inside.shape[0] == 1:
        _store_columns(array, rows, first, inside, OFFSET, PAIRS, 2)
        _store_columns(array, rows, second, inside, OFFSET + 1, PAIRS, 2)
    elif INTERLEAVED:
        _store_columns(array, rows, tl.interleave(first, second), inside, OFFSET, 2 * PAIRS)
    else:
        _store_columns(array, rows, first, inside, OFFSET, PAIRS)
        _store_columns(array, rows, second, inside, OFFSET + PAIRS, PAIRS)
    if REST:
        _store_columns(array, rows, heads[2], inside, 2 * PAIRS, REST)


@triton.jit
def _load_columns(
    array: Strided, rows: tl.tuple, inside: tl.tensor, START: tl.constexpr, SIZE: tl.constexpr, STEP: tl.constexpr = 1
) -> tl.tensor:
    column = padded_range(SIZE)[None, :]
    pointers, mask = tl.broadcast(at(array, rows + (START + STEP * column,)), inside & (column < SIZE))
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def _store_columns(
    array: Strided,
    rows: tl.tuple,
    tile: tl.tensor,
    inside: tl.tensor,
    START: tl.constexpr,
    SIZE: tl.constexpr,
    STEP: tl.constexpr = 1,
) -> None:
    column = padded_range(SIZE)[None, :]
    tl.store(at(array, rows + (START + STEP * column,)), tile, inside & (column < SIZE))
