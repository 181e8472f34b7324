"""The Hadamard transform, as two small products on the tensor cores. Bound by memory: a row is read once."""

import triton
import triton.language as tl
from torch import Tensor

from ..interop.contracts import hadamard as contracts
from ..interop.replay import replayed
from .runtime import Strided, allocate, device_of, launch, torch_op
from .tiles import as_rows, at, await_inputs, row_counts, unravel_rows

__all__ = ["hadamard_transform"]

# The rows of a tile, when each is a row of `x`.
ROWS = 64
TURNS, STG, REG = 4, 1, None
_ODD_BITS = tl.constexpr(contracts.ODD_BITS)


@replayed
def hadamard_transform(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Multiply 16-bit `x` `[..., width]` by the orthonormal Hadamard matrix, in float32. Overwrites only `out`."""
    [result] = contracts.hadamard_transform(x, out=out)
    out = allocate(result, out, x)
    _hadamard_transform(x, out)
    return out


def _warps(width: int) -> int:
    return 1 if width == 512 else 8 if width > 8192 else 4


@torch_op("out")
def _hadamard_transform(x: Tensor, out: Tensor) -> None:
    (rows, inner_sizes), width = row_counts(x), x.shape[-1]
    chunks, down, across = contracts.Factors.of(width)
    tiles = triton.cdiv(rows, ROWS) if down == 1 else rows
    launch(
        _hadamard_transform_kernel,
        (max(triton.cdiv(tiles, TURNS), min(tiles, 4 * device_of(x).processors)),),
        warps=_warps(width),
        stages=STG,
        registers=REG,
        x=as_rows(x),
        out=as_rows(out),
        rows=rows,
        inner_sizes=inner_sizes,
        SCALE=width**-0.5,
        STAGES=chunks.bit_length() - 1,
        DOWN=down,
        ACROSS=across,
        TERMS=contracts.terms_of(x),
        ROWS=ROWS,
    )


@triton.jit
def _signs(SIZE: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """The Hadamard matrix, up to 64 by 64."""
    shared = tl.arange(0, SIZE)[:, None] & tl.arange(0, SIZE)[None, :]
    odd = tl.full((), _ODD_BITS, tl.int32) >> ((shared ^ shared >> 3) & 7) & 1
    return tl.where(odd == 1, -1.0, 1.0).to(dtype)


@triton.jit
def _transform(tile: tl.tensor, TERMS: tl.constexpr, DOWN: tl.constexpr, ACROSS: tl.constexpr) -> tl.tensor:
    if ACROSS == 1:
        total = tile.to(tl.float32)
    elif DOWN == 1:
        total = tl.dot(tile, _signs(ACROSS, tile.dtype))
    else:
        rest, total = tl.dot(_signs(DOWN, tile.dtype), tile), tl.zeros(tile.shape, tl.float32)
        for i in tl.static_range(TERMS):
            # A mask is cheaper than a conversion there and back. The last term is rounded.
            term = rest if i == TERMS - 1 else (rest.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)
            total = tl.dot(term.to(tl.bfloat16), _signs(ACROSS, tl.bfloat16), total)
            rest -= term
    return total


@triton.jit(do_not_specialize=["rows"])
def _hadamard_transform_kernel(
    x: Strided,
    out: Strided,
    rows: int,
    inner_sizes: tl.tuple,
    SCALE: tl.constexpr,
    STAGES: tl.constexpr,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
    TERMS: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    chunks: tl.constexpr = 1 << STAGES
    column = tl.arange(0, ACROSS)[None, :]
    if DOWN > 1:
        column += tl.arange(0, DOWN)[:, None] * ACROSS
    await_inputs(PDL)

    for turn in range(tl.program_id(0), tl.cdiv(rows, ROWS) if DOWN == 1 else rows, tl.num_programs(0)):
        row = turn * ROWS + tl.arange(0, ROWS)[:, None] if DOWN == 1 else turn
        leading = unravel_rows(row, inner_sizes)
        tiles = ()
        for chunk in tl.static_range(chunks):
            tile = tl.load(at(x, leading + (chunk * DOWN * ACROSS + column,)), row < rows, 0)
            tiles += (_transform(tile, TERMS, DOWN, ACROSS),)
        for _ in tl.static_range(STAGES):
            sums = ()
            differences = ()
            for pair in tl.static_range(chunks // 2):
                sums += (tiles[2 * pair] + tiles[2 * pair + 1],)
                differences += (tiles[2 * pair] - tiles[2 * pair + 1],)
            tiles = sums + differences
        for chunk in tl.static_range(chunks):
            tl.store(at(out, leading + (chunk * DOWN * ACROSS + column,)), tiles[chunk] * SCALE, row < rows)
