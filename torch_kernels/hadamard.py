"""The Hadamard transform, by small products on the tensor cores. Bound by memory: a row is read once."""

import triton
import triton.language as tl
from torch import Tensor

from ..interop.contracts import hadamard as contracts
from ..interop.contracts.checks import dtype_name
from ..interop.plans.hadamard import NARROWEST, RUN, Runs, chunk_code
from ..interop.replay import replayed
from .runtime import Strided, allocate, device_of, launch, torch_op
from .threads import lies_in_runs, load_four, load_shared, shared_words, store_four, store_shared
from .tiles import as_rows, at, await_inputs, row_counts, unravel_rows

__all__ = ["hadamard_transform"]

# The rows of a tile, when each is a row of `x`.
ROWS = 64
# The widest row whose sums fit the shared memory that PTX can declare.
_WIDEST_IN_RUNS = 8192
_ODD_BITS, _RUN = tl.constexpr(contracts.ODD_BITS), tl.constexpr(RUN)
_LETTERS, _SUMS = tl.constexpr("=r," * RUN + "r,r,r,r"), tl.constexpr((tl.float32,) * RUN)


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
    arguments = {"x": as_rows(x), "out": as_rows(out), "rows": rows, "inner_sizes": inner_sizes, "SCALE": width**-0.5}
    if device_of(x).capability >= 80 and NARROWEST <= width <= _WIDEST_IN_RUNS and all(map(lies_in_runs, (x, out))):
        plan = Runs.of(width)
        return launch(
            _in_runs_kernel,
            (triton.cdiv(rows, plan.rows),),
            warps=plan.threads // 32,
            CODE=chunk_code(dtype_name(x), plan.lanes, contracts.terms_of(x)),
            **{name.upper(): size for name, size in plan._asdict().items()},
            **arguments,
        )
    chunks, down, across = contracts.Factors.of(width)
    return launch(
        _in_squares_kernel,
        (triton.cdiv(rows, ROWS) if down == 1 else rows,),
        warps=_warps(width),
        CHUNKS=chunks,
        DOWN=down,
        ACROSS=across,
        TERMS=contracts.terms_of(x),
        ROWS=ROWS,
        **arguments,
    )


@triton.constexpr_function
def _log2(size: int) -> int:
    return size.bit_length() - 1


@triton.jit
def _butterflies(tiles: tl.tuple, STRIDE: tl.constexpr, COUNT: tl.constexpr) -> tl.tuple:
    """The transform along each `COUNT` of the tiles that lie `STRIDE` apart."""
    for bit in tl.static_range(_log2(STRIDE), _log2(STRIDE * COUNT)):
        mixed: tl.tuple = ()
        for i in tl.static_range(len(tiles)):
            other = tiles[i ^ (1 << bit)]
            mixed += (other - tiles[i] if i >> bit & 1 else tiles[i] + other,)
        tiles = mixed
    return tiles


@triton.jit(do_not_specialize=["rows"])
def _in_runs_kernel(
    x: Strided,
    out: Strided,
    rows: int,
    inner_sizes: tl.tuple,
    SCALE: tl.constexpr,
    CODE: tl.constexpr,
    LANES: tl.constexpr,
    WARPS: tl.constexpr,
    CHUNKS: tl.constexpr,
    THREADS: tl.constexpr,
    TURNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    TOGETHER: tl.constexpr = THREADS // (LANES * WARPS)
    thread = tl.arange(0, THREADS)
    first_row = tl.program_id(0) * (TURNS * TOGETHER) + thread // (LANES * WARPS)
    lane, warp = thread % LANES, thread // LANES % WARPS
    await_inputs(PDL)

    runs: tl.tuple = ()
    for turn in tl.static_range(TURNS):
        leading = unravel_rows(tl.minimum(first_row + turn * TOGETHER, rows - 1), inner_sizes)
        first = at(x, leading + ((warp * CHUNKS * LANES + lane) * _RUN,))
        for i in tl.static_range(CHUNKS):
            runs += (load_four(first + i * LANES * _RUN),)
    for turn in tl.static_range(TURNS):
        sums: tl.tuple = ()
        for i in tl.static_range(CHUNKS):
            sums += tl.inline_asm_elementwise(CODE, _LETTERS, runs[turn * CHUNKS + i], _SUMS, False, 1)
        sums = _butterflies(sums, _RUN, CHUNKS)
        if WARPS > 1:
            sums = _butterflies(_swap_with_warps(sums, thread, warp, WARPS), _RUN, WARPS)
        row = first_row + turn * TOGETHER
        first = at(out, unravel_rows(row, inner_sizes) + ((warp * LANES + lane) * _RUN,))
        for i in tl.static_range(CHUNKS):
            words: tl.tuple = ()
            for low in tl.static_range(i * _RUN, (i + 1) * _RUN, 2):
                words += (_pair(sums[low] * SCALE, sums[low + 1] * SCALE, out.base.dtype.element_ty),)
            store_four(first + (i % WARPS * CHUNKS + i - i % WARPS) * LANES * _RUN, words, row < rows)


@triton.jit
def _swap_with_warps(sums: tl.tuple, thread: tl.tensor, warp: tl.tensor, WARPS: tl.constexpr) -> tl.tuple:
    """Within aligned sets of `WARPS` runs and of as many warps, warp `w`'s run `r` becomes warp `r`'s run `w`."""
    THREADS: tl.constexpr = thread.shape[0]
    shared = shared_words(None, len(sums) * THREADS)
    swapped: tl.tuple = ()
    # The threads' same halves of a run lie together, so that no access has a bank conflict.
    for half in tl.static_range(len(sums) // 4):
        words = [value.to(tl.int32, bitcast=True) for value in sums[4 * half : 4 * half + 4]]
        store_shared(shared, 4 * (half * THREADS + thread), words, thread >= 0)
    tl.debug_barrier()
    for half in tl.static_range(len(sums) // 4):
        source = half // 2 % WARPS
        words = load_shared(shared, 4 * ((half + 2 * (warp - source)) * THREADS + thread + 32 * (source - warp)), 4)
        swapped += [word.to(tl.float32, bitcast=True) for word in words]
    return swapped


@triton.jit
def _pair(low: tl.tensor, high: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    CODE: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if tl.bfloat16 == DTYPE else "cvt.rn.f16x2.f32 $0, $2, $1;"
    return tl.inline_asm_elementwise(CODE, "=r,r,r", [low, high], tl.int32, True, 1)


@triton.jit
def _signs(SIZE: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """The Hadamard matrix, up to 64 by 64."""
    shared = tl.arange(0, SIZE)[:, None] & tl.arange(0, SIZE)[None, :]
    odd = tl.full((), _ODD_BITS, tl.int32) >> ((shared ^ shared >> 3) & 7) & 1
    return tl.where(odd == 1, -1.0, 1.0).to(dtype)


@triton.jit
def _transform(tile: tl.tensor, DOWN: tl.constexpr, ACROSS: tl.constexpr, TERMS: tl.constexpr) -> tl.tensor:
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
def _in_squares_kernel(
    x: Strided,
    out: Strided,
    rows: int,
    inner_sizes: tl.tuple,
    SCALE: tl.constexpr,
    CHUNKS: tl.constexpr,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
    TERMS: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, column = tl.program_id(0), tl.arange(0, ACROSS)[None, :]
    if DOWN == 1:
        row = row * ROWS + tl.arange(0, ROWS)[:, None]
    else:
        column += tl.arange(0, DOWN)[:, None] * ACROSS
    leading = unravel_rows(row, inner_sizes)
    await_inputs(PDL)

    tiles: tl.tuple = ()
    for chunk in tl.static_range(CHUNKS):
        tile = tl.load(at(x, leading + (chunk * DOWN * ACROSS + column,)), row < rows, 0)
        tiles += (_transform(tile, DOWN, ACROSS, TERMS),)
    tiles = _butterflies(tiles, 1, CHUNKS)
    for chunk in tl.static_range(CHUNKS):
        tl.store(at(out, leading + (chunk * DOWN * ACROSS + column,)), tiles[chunk] * SCALE, row < rows)
