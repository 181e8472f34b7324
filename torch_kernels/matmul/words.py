"""The product of a few rows, whose words go straight from memory to the tensor cores. See `docs/kernels.md`."""

import torch
import triton
import triton.language as tl

from ...interop.plans.decoding import Scaling
from ...interop.plans.word import FETCH_BYTES, QUADS, Pair, Product, WordBits, choose_tiling
from ..runtime import Strided, device_of, fixed_strides, launch, strided
from ..tiles import at, await_inputs
from .decoding import as_scales, rescaled, scaling_argument
from .projection import Projection

_QUADS, _FETCH_BYTES = tl.constexpr(QUADS), tl.constexpr(FETCH_BYTES)


def supports(job: Projection) -> bool:
    """Only a bias may follow the sums, and the rows of weights are read as int32."""
    *outer, inner = job.weights.stride()
    offsets = [
        job.weights.data_ptr(),
        *(each * job.weights.itemsize for each in (job.weights.storage_offset(), *outer)),
    ]
    return inner == 1 and all(offset % 4 == 0 for offset in offsets) and job.formula is None and job.addend is None


def project(job: Projection, product: Product) -> None:
    """Run a `job` that `by_words` allows."""
    device, bits, plan = device_of(job.x), product.decoding, product.plan
    tiling = choose_tiling(product, device.processors, device.card, "triton.words")
    if device.capability == 0:
        # The interpreter's cost is by the operation, whatever its size.
        tiling = tiling._replace(columns=min(triton.next_power_of_2(max(job.width // 2, 16)), 128), warps=2)
    scaling, x_scaling = (job.quantization.scaling, job.quantization.x_scaling) if job.quantization else (None, None)
    launch(
        _words_kernel,
        (tiling.programs(product),),
        warps=tiling.warps,
        # Left to itself, the assembler saves registers by putting off loads, and a warp waits for memory several times.
        registers=tiling.registers,
        x=strided(job.x),
        weights=fixed_strides(job.weights[0].view(torch.int32) if bits else job.weights[0]),
        bias=strided(job.bias),
        out=strided(job.out),
        x_scaling=scaling_argument(x_scaling),
        scaling=scaling_argument(scaling, fixed=True),
        rows=product.rows,
        X_HOW=plan and plan.x,
        HOW=plan and plan.weights,
        BITS=bits,
        INPUTS=job.inputs,
        WIDTH=job.width,
        TILING=tiling,
        SLICES=tiling.slices,
        STEP=product.step,
        HELD=_held(job, product),
    )


def _held(job: Projection, product: Product) -> int:
    """How many adjacent inputs Triton gives a thread of a product, which depends on the narrowest load behind it."""
    if not (job.quantization and (bits := product.decoding)):
        return 4 // job.x.itemsize
    scales, zeros, *_ = job.quantization.scaling
    decoded_with = (zeros, scales if bits.run < product.step else None)
    return 8 if any(array is not None and array.itemsize == 1 for array in decoded_with) else 4


@triton.jit(do_not_specialize=["rows"])
def _words_kernel(
    x: Strided,
    weights: Strided,
    bias: Strided | None,
    out: Strided,
    x_scaling: Scaling,
    scaling: Scaling,
    rows: int,
    X_HOW: tl.constexpr,
    HOW: tl.constexpr,
    BITS: tl.constexpr,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILING: tl.constexpr,
    SLICES: tl.constexpr,
    STEP: tl.constexpr,
    HELD: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Loads are `[threads, a thread's rows, its part of a row]`, and products have a leading axis for the warps.

    Triton lays both out as they are named, so no reshaping between them moves anything between threads.
    """
    ROWS: tl.constexpr = TILING.rows
    COLUMNS: tl.constexpr = TILING.columns
    WARPS: tl.constexpr = TILING.warps
    DEPTH: tl.constexpr = TILING.depth
    STRIDE: tl.constexpr = WARPS * SLICES * STEP
    TURN: tl.constexpr = DEPTH * STRIDE
    LEFT: tl.constexpr = COLUMNS * SLICES
    RIGHT: tl.constexpr = ROWS * SLICES
    across = tl.cdiv(WIDTH, COLUMNS)
    first_row, first_column = tl.program_id(0) // across * ROWS, tl.program_id(0) % across * COLUMNS
    if PDL and first_row == 0:
        # Columns and rows past the end repeat the last, which spares the loop a mask.
        own = tl.minimum(first_column + tl.arange(0, 32 * WARPS) % COLUMNS, WIDTH - 1)
        _prefetch(at(weights, (own,)), 1, TILING.ahead * 8 // weights.base.dtype.element_ty.primitive_bitwidth, COLUMNS)
        if HOW is not None:
            GROUPS: tl.constexpr = (INPUTS - 1) // HOW.group + 1 if HOW.group else 1
            _prefetch(at(scaling.scales, (0, own // HOW.rows)), scaling.scales.strides[2], GROUPS, COLUMNS)
            if scaling.zeros is not None:
                _prefetch(at(scaling.zeros, (0, own // HOW.rows)), scaling.zeros.strides[2], GROUPS, COLUMNS)
        if bias is not None:
            _prefetch(at(bias, (0, own)), 0, 1, COLUMNS)
    await_inputs(PDL)

    thread = tl.arange(0, 32 * WARPS)[:, None, None]
    warp, quad, in_quad = thread // 32, thread // 4 % _QUADS, thread % 4
    first = (warp * SLICES + quad % SLICES) * STEP + in_quad * (STEP // 4)
    output = first_column + (_QUADS * tl.arange(0, LEFT // _QUADS)[:, None] + quad) // SLICES
    output = tl.minimum(output, WIDTH - 1) if WIDTH % COLUMNS else output
    row = tl.minimum(first_row + (_QUADS * tl.arange(0, RIGHT // _QUADS)[:, None] + quad) // SLICES, rows - 1)

    sums = tl.zeros([WARPS, LEFT, RIGHT], tl.int32 if x.base.dtype.element_ty == tl.int8 else tl.float32)
    for done in range(0, INPUTS, TURN):
        for run in tl.static_range(DEPTH):
            start, inside = first + (done + run * STRIDE), tl.full([1, 1, 1], True, tl.int1)
            if (run + 1) * STRIDE > (INPUTS - 1) % TURN + 1:
                inside = start < INPUTS
            if BITS is None:
                sums = _add_plain(sums, x, weights, (row, output, start, inside), STEP, HELD)
            else:
                sums = _add_decoded(sums, x, weights, scaling, (row, output, start, inside), HOW, BITS, STEP, HELD, PDL)

    matched = tl.where(tl.arange(0, LEFT)[:, None] % SLICES == tl.arange(0, RIGHT) % SLICES, sums, 0)
    of_warps = tl.sum(tl.sum(matched.reshape(WARPS, COLUMNS, SLICES, ROWS, SLICES), 4), 2)
    result = _sum_of_warps(of_warps.permute(1, 2, 0))
    row, column = first_row + tl.arange(0, ROWS)[None, :], first_column + tl.arange(0, COLUMNS)[:, None]
    stored, row, column = (row < rows) & (column < WIDTH), tl.minimum(row, rows - 1), tl.minimum(column, WIDTH - 1)
    if BITS is not None:
        result *= BITS.sum_factor
        if scaling.output_scales is not None:
            result *= tl.load(at(scaling.output_scales, (0, column)))
    elif HOW is not None:
        result = rescaled(result, x_scaling, scaling, (row, 0, column), X_HOW, HOW)
    if bias is not None:
        result += tl.load(at(bias, (0, column))).to(tl.float32)
    tl.store(at(out, (row, column)), result, stored)


@triton.jit
def _sum_of_warps(terms: tl.tensor) -> tl.tensor:
    """Over the last axis. Splitting it makes Triton bring each sum's terms to one thread, in one exchange."""
    if terms.shape[2] == 2:
        even, odd = tl.split(terms)
        total = even + odd
    else:
        even, odd = tl.split(terms.reshape(terms.shape[0], terms.shape[1], terms.shape[2] // 2, 2))
        total = _sum_of_warps(even + odd)
    return total


@triton.jit
def _add_plain(
    sums: tl.tensor, x: Strided, weights: Strided, where: tl.tuple, STEP: tl.constexpr, HELD: tl.constexpr
) -> tl.tensor:
    """Add the products of a step of weights that need no decoding."""
    row, output, start, inside = where
    depth = start + tl.arange(0, STEP // 4)
    a = _as_left(tl.load(at(weights, (output, depth)), inside, 0.0, eviction_policy="evict_first"), HELD)
    b = _as_right(tl.load(at(x, (row, depth)), inside, 0.0), HELD)
    if a.dtype == tl.float32:
        # The tensor cores read 11 bits of a float32, which is all of `x`. Three such terms hold a weight exactly.
        b, high = b.to(tl.float32), _as_tf32(a)
        middle = _as_tf32(a - high)
        rest = tl.dot(middle, b, tl.dot(a - high - middle, b, input_precision="tf32"), input_precision="tf32")
        # An infinite operand leaves NaN there. The tensor cores truncate, so the long sum is not left to them.
        sums += tl.dot(high, b, tl.where(tl.abs(rest) < float("inf"), rest, 0.0), input_precision="tf32")
    else:
        sums = tl.dot(a, b, sums, out_dtype=sums.dtype)
    return sums


@triton.jit
def _add_decoded(
    sums: tl.tensor,
    x: Strided,
    words: Strided,
    scaling: Scaling,
    where: tl.tuple,
    HOW: tl.constexpr,
    BITS: tl.constexpr,
    STEP: tl.constexpr,
    HELD: tl.constexpr,
    ON_HOPPER: tl.constexpr,
) -> tl.tensor:
    """Add the products of a step of codes."""
    OWN: tl.constexpr = STEP // 4
    WARPS: tl.constexpr = sums.shape[0]
    LEFT: tl.constexpr = sums.shape[1]
    RIGHT: tl.constexpr = sums.shape[2]
    row, output, start, inside = where
    codes = tl.load(at(words, (output, start // OWN * 4 + tl.arange(0, 4))), inside, 0, eviction_policy="evict_first")
    scales = as_scales(_entries(scaling.scales, output, start, inside, HOW, BITS, OWN))
    zeros = None if scaling.zeros is None else _entries(scaling.zeros, output, start, inside, HOW, BITS, OWN)
    depth = (start + 8 * tl.arange(0, OWN // 8))[:, :, :, None] + tl.arange(0, 8)
    tile = tl.load(at(x, (row[:, :, :, None], depth)), inside[:, :, :, None], 0.0)

    a = _as_left(_values(codes, scales, zeros, BITS, OWN, tile.dtype, ON_HOPPER), HELD)
    b = _as_right(tile.reshape(32 * WARPS, RIGHT // _QUADS, 4, 2, OWN // 8).permute(0, 1, 2, 4, 3), HELD)
    if BITS.run == STEP:
        scales = scales.reshape(WARPS, _QUADS, 4, LEFT // _QUADS).permute(0, 3, 1, 2).reshape(WARPS, LEFT, 1, 4, 1)
        sums += tl.dot(a, b) * scales.broadcast_to(WARPS, LEFT, RIGHT // _QUADS, 4, 2).reshape(sums.shape)
    else:
        sums = tl.dot(a, b, sums)
    return sums


@triton.jit
def _as_left(tile: tl.tensor, HELD: tl.constexpr) -> tl.tensor:
    """A sum may run in any order. In this one, what a thread holds is what the tensor cores want of it."""
    WARPS: tl.constexpr = tile.shape[0] // 32
    ROWS: tl.constexpr = tile.shape[1]
    OWN: tl.constexpr = tile.numel // (32 * WARPS * ROWS)
    ordered = tile.reshape(WARPS, _QUADS, 4, ROWS, OWN // HELD, HELD).permute(0, 3, 1, 4, 2, 5)
    return ordered.reshape(WARPS, _QUADS * ROWS, 4 * OWN)


@triton.jit
def _as_right(tile: tl.tensor, HELD: tl.constexpr) -> tl.tensor:
    return _as_left(tile, HELD).permute(0, 2, 1)


@triton.jit
def _as_tf32(values: tl.tensor) -> tl.tensor:
    return (values.to(tl.int32, bitcast=True) & -(2**13)).to(tl.float32, bitcast=True)


@triton.jit
def _values(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor | None,
    BITS: tl.constexpr,
    OWN: tl.constexpr,
    DTYPE: tl.constexpr,
    ON_HOPPER: tl.constexpr,
) -> tl.tensor:
    """`[threads, rows, runs, inputs of a run]`, with the scales of runs that are shorter than a step."""
    codes ^= BITS.flip
    even, odd = _pair(codes, _nth(BITS, 0), DTYPE), _pair(codes, _nth(BITS, 1), DTYPE)
    if OWN == 16:
        values = tl.join(even, odd).permute(0, 1, 2, 4, 3)
    else:
        even, odd = tl.join(even, _pair(codes, _nth(BITS, 2), DTYPE)), tl.join(odd, _pair(codes, _nth(BITS, 3), DTYPE))
        values = tl.join(even, odd).permute(0, 1, 2, 4, 5, 3)
    values = values.reshape(codes.shape[0], codes.shape[1], scales.shape[2], OWN // scales.shape[2])
    if zeros is not None:
        values += (zeros.to(tl.float32) * BITS.per_zero).to(DTYPE)[:, :, :, None]
    elif BITS.offset != 0:
        values += BITS.offset
    if BITS.code_factor != 1:
        values *= BITS.code_factor
    if BITS.run < 4 * OWN:
        scales = (scales * BITS.scale_factor).to(DTYPE)[:, :, :, None]
        if ON_HOPPER and tl.bfloat16 == DTYPE:
            # Left to pair these products itself, the assembler swaps the halves of each pair and swaps them back.
            values = tl.inline_asm_elementwise(
                "mul.rn.bf16x2 $0, $1, $2;", "=r,r,r", [values, scales], values.dtype, True, 2
            )
        else:
            values *= scales
    return values


@triton.jit
def _pair(codes: tl.tensor, PAIR: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    bits = _shifted(codes, PAIR.shift) & PAIR.mask | _shifted(codes, PAIR.sign_shift) & PAIR.sign_mask
    floats = tl.join(bits.to(tl.int16), (bits >> 16).to(tl.int16)).to(DTYPE, bitcast=True)
    return floats if PAIR.factor == 1 else floats * PAIR.factor


@triton.constexpr_function
def _nth(bits: WordBits, pair: int) -> Pair:
    return bits.pairs[pair]


@triton.jit
def _shifted(codes: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    return codes << SHIFT if SHIFT >= 0 else codes >> -SHIFT


@triton.jit
def _entries(
    array: Strided,
    output: tl.tensor,
    start: tl.tensor,
    inside: tl.tensor,
    HOW: tl.constexpr,
    BITS: tl.constexpr,
    OWN: tl.constexpr,
) -> tl.tensor:
    """The scale or zero point of each run of a thread's inputs."""
    if BITS.run < OWN:
        group = start // OWN * (OWN // BITS.run) + tl.arange(0, OWN // BITS.run)
    else:
        group = start // HOW.group if HOW.group else start * 0
    return tl.load(at(array, (0, output // HOW.rows, group)), inside, 0.0)


@triton.jit
def _prefetch(rows: tl.tensor, stride: int, COUNT: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    """Call the first `COUNT` entries of some rows into L2. Thread `t` points to row `t % COLUMNS`.

    Writes go to L2 too, so this may precede those that make the entries.
    """
    APART: tl.constexpr = 8 * _FETCH_BYTES // rows.dtype.element_ty.primitive_bitwidth
    for first in tl.static_range(0, COUNT, APART * rows.shape[0] // COLUMNS):
        entry = first + tl.arange(0, rows.shape[0]) // COLUMNS * APART
        operands = [entry < COUNT, rows + entry * stride]
        tl.inline_asm_elementwise("@$1 prefetch.global.L2 [$2];", "=r,b,l", operands, tl.int32, is_pure=False, pack=1)
