"""The product of a few rows and 4- or 8-bit weights, decoded a word at a time. See `docs/kernels.md`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...interop.decoding_plan import Plan, Scaling
from ...interop.word_plan import QUADS, Pair, WordBits, choose_tiling, step_of
from ..runtime import Strided, device_of, fixed_strides, launch, strided
from ..tiles import at, await_inputs, padded_range
from .decoding import as_scales, scaling_argument
from .projection import Projection

_QUADS = tl.constexpr(QUADS)


def in_words(codes: Tensor) -> bool:
    """Whether the rows of these codes can be read as int32."""
    *outer, inner = codes.stride()
    return inner == 1 and all(offset % 4 == 0 for offset in (codes.storage_offset(), codes.data_ptr(), *outer))


def project(job: Projection, plan: Plan) -> None:
    """Run a `job` that `by_words` allows. It may have a bias, but nothing else follows its sums."""
    assert job.quantization
    device, bits, scaling = device_of(job.x), WordBits.of(plan), job.quantization.scaling
    tiling = choose_tiling(len(job.x), job.width, job.inputs, step_of(plan), device.processors)
    if device.capability == 0:
        # The interpreter's cost is by the operation, whatever its size.
        tiling = tiling._replace(columns=min(triton.next_power_of_2(max(job.width // 2, 16)), 128), warps=2)
    decoded_with = (scaling.zeros, scaling.scales if bits.run < tiling.step else None)
    launch(
        _words_kernel,
        (triton.cdiv(job.width, tiling.columns),),
        warps=tiling.warps,
        # Left to itself, the assembler saves registers by putting off loads, and a warp waits for memory several times.
        registers=min(16 * tiling.columns, 128),
        x=strided(job.x),
        words=fixed_strides(job.weights[0].view(torch.int32)),
        bias=strided(job.bias),
        out=strided(job.out),
        scaling=scaling_argument(scaling, fixed=True),
        rows=len(job.x),
        HOW=plan.weights,
        BITS=bits,
        INPUTS=job.inputs,
        WIDTH=job.width,
        ROWS=triton.next_power_of_2(len(job.x)),
        COLUMNS=tiling.columns,
        SLICES=tiling.slices,
        WARPS=tiling.warps,
        STEP=tiling.step,
        # How many adjacent inputs Triton gives a thread of a product depends on the narrowest load behind it.
        HELD=8 if any(array is not None and array.itemsize == 1 for array in decoded_with) else 4,
    )


@triton.jit(do_not_specialize=["rows"])
def _words_kernel(
    x: Strided,
    words: Strided,
    bias: Strided | None,
    out: Strided,
    scaling: Scaling,
    rows: int,
    HOW: tl.constexpr,
    BITS: tl.constexpr,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SLICES: tl.constexpr,
    WARPS: tl.constexpr,
    STEP: tl.constexpr,
    HELD: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Loads are `[threads, a thread's rows, its part of a row]`, and products have a leading axis for the warps.

    Triton lays both out as they are named, so no reshaping between them moves anything between threads.
    """
    OWN: tl.constexpr = STEP // 4
    TURN: tl.constexpr = WARPS * SLICES * STEP
    LEFT: tl.constexpr = COLUMNS * SLICES
    RIGHT: tl.constexpr = ROWS * SLICES
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    if PDL:
        _prefetch(scaling.scales, tl.minimum(column, WIDTH - 1), HOW, INPUTS)
        if scaling.zeros is not None:
            _prefetch(scaling.zeros, tl.minimum(column, WIDTH - 1), HOW, INPUTS)
    await_inputs(PDL)

    thread = tl.arange(0, 32 * WARPS)[:, None, None]
    warp, quad, in_quad = thread // 32, thread // 4 % _QUADS, thread % 4
    first = (warp * SLICES + quad % SLICES) * STEP + in_quad * OWN
    # Columns and rows past the end repeat the last, which spares the loop a mask.
    output = tl.program_id(0) * COLUMNS + (_QUADS * tl.arange(0, LEFT // _QUADS)[:, None] + quad) // SLICES
    output = tl.minimum(output, WIDTH - 1) if WIDTH % COLUMNS else output
    row = tl.minimum((_QUADS * tl.arange(0, RIGHT // _QUADS)[:, None] + quad) // SLICES, rows - 1)

    sums = tl.zeros([WARPS, LEFT, RIGHT], tl.float32)
    for done in range(0, INPUTS, TURN):
        start = first + done
        inside = start < INPUTS if INPUTS % TURN else tl.full([1, 1, 1], True, tl.int1)
        word = start // OWN * 4 + tl.arange(0, 4)
        codes = tl.load(at(words, (output, word)), inside, 0, eviction_policy="evict_first")
        scales = as_scales(_entries(scaling.scales, output, start, inside, HOW, BITS, OWN))
        zeros = None if scaling.zeros is None else _entries(scaling.zeros, output, start, inside, HOW, BITS, OWN)
        depth = (start + 8 * tl.arange(0, OWN // 8))[:, :, :, None] + tl.arange(0, 8)
        tile = tl.load(at(x, (row[:, :, :, None], depth)), inside[:, :, :, None], 0.0)

        # A sum may run in any order. In this one, what a thread decodes is what the tensor cores want of it.
        a = _values(codes, scales, zeros, BITS, OWN, tile.dtype, PDL)
        a = a.reshape(WARPS, _QUADS, 4, LEFT // _QUADS, OWN // HELD, HELD).permute(0, 3, 1, 4, 2, 5)
        b = tile.reshape(32 * WARPS, RIGHT // _QUADS, 4, 2, OWN // 8).permute(0, 1, 2, 4, 3)
        b = b.reshape(WARPS, _QUADS, 4, RIGHT // _QUADS, OWN // HELD, HELD).permute(0, 4, 2, 5, 3, 1)
        a, b = a.reshape(WARPS, LEFT, STEP), b.reshape(WARPS, STEP, RIGHT)
        if BITS.run == STEP:
            scales = scales.reshape(WARPS, _QUADS, 4, LEFT // _QUADS).permute(0, 3, 1, 2).reshape(WARPS, LEFT, 1, 4, 1)
            sums += tl.dot(a, b) * scales.broadcast_to(WARPS, LEFT, RIGHT // _QUADS, 4, 2).reshape(sums.shape)
        else:
            sums = tl.dot(a, b, sums)

    matched = tl.where(tl.arange(0, LEFT)[:, None] % SLICES == tl.arange(0, RIGHT) % SLICES, sums, 0.0)
    result = tl.sum(tl.sum(tl.sum(matched.reshape(WARPS, COLUMNS, SLICES, ROWS, SLICES), 4), 2), 0) * BITS.sum_factor
    if scaling.output_scales is not None:
        result *= tl.load(at(scaling.output_scales, (0, column)), column < WIDTH)
    if bias is not None:
        result += tl.load(at(bias, (0, column)), column < WIDTH).to(tl.float32)
    own_row = tl.arange(0, ROWS)[None, :]
    tl.store(at(out, (own_row, column)), result, (own_row < rows) & (column < WIDTH))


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
def _prefetch(array: Strided, output: tl.tensor, HOW: tl.constexpr, INPUTS: tl.constexpr) -> None:
    """Call some rows' scales or zero points into L2. Writes go there too, so this may precede those that make them."""
    GROUPS: tl.constexpr = (INPUTS - 1) // HOW.group + 1 if HOW.group else 1
    PER_FETCH: tl.constexpr = 512 // array.base.dtype.element_ty.primitive_bitwidth
    group = tl.minimum(padded_range((GROUPS - 1) // PER_FETCH + 1) * PER_FETCH, GROUPS - 1)
    address = at(array, (0, output // HOW.rows, group)).to(tl.int64)
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [address], tl.int32, is_pure=False, pack=1)
