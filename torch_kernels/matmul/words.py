"""The product of a few rows and 4-bit weights, decoded a word at a time. `docs/kernels.md` has the schedule."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...interop.decoding_plan import Plan, Scaling
from ...interop.word_plan import STEP, Pair, WordBits, early_steps
from ..runtime import Strided, device_of, fixed_strides, launch, strided
from ..tiles import at, await_inputs, padded_range
from .decoding import as_scales, scaling_argument
from .projection import Projection

_STEP, _WORDS = tl.constexpr(STEP), tl.constexpr(STEP // 8)


class Tiling(NamedTuple):
    """Launch settings. A program has `columns` rows of weights, and each warp takes `unroll` steps of them a turn."""

    columns: int
    warps: int
    unroll: int
    stages: int


def choose_tiling(job: Projection) -> Tiling:
    """The fewest warps that give each processor about 16, since a warp's start and end cost as much as two steps."""
    device, rows, steps = device_of(job.x), triton.next_power_of_2(len(job.x)), job.inputs // STEP
    if device.capability == 0:
        # The interpreter's cost is by the operation, whatever its size.
        return Tiling(min(triton.next_power_of_2(max(job.width // 2, 16)), 512), warps=4, unroll=1, stages=1)
    # Every program reads all of `x`, which from 4 rows on outweighs 16 rows of codes.
    columns = 16 if rows < 4 else 32
    programs = triton.cdiv(job.width, columns)
    warps = min(triton.next_power_of_2(triton.cdiv(15 * device.processors, programs)), 8)
    warps = min(max(warps, 2), triton.next_power_of_2(steps))
    unroll = 2 if columns == 16 and steps % (2 * warps) == 0 else 1
    # A processor's programs share its memory.
    room = (200 if device.capability == 90 else 90) * 1024 // min(triton.cdiv(programs, device.processors), 32 // warps)
    step_bytes = STEP * (columns // 2 + 2 * rows)
    if room < 2 * warps * step_bytes and device.capability != 90:
        warps = min(warps, 4)
    return Tiling(columns, warps, unroll, stages=1 + min(max(room // (warps * unroll * step_bytes), 2), 4))


def in_words(codes: Tensor) -> bool:
    """Whether the rows of these codes can be read as int32."""
    *outer, inner = codes.stride()
    return inner == 1 and all(offset % 4 == 0 for offset in (codes.storage_offset(), codes.data_ptr(), *outer))


def project(job: Projection, plan: Plan) -> None:
    """Run a `job` that `by_words` allows. It may have a bias, but nothing else follows its sums."""
    assert job.quantization
    tiling, bits, scaling = choose_tiling(job), WordBits.of(plan), job.quantization.scaling
    decoded_with = (scaling.zeros, scaling.scales if bits.run < STEP else None)
    launch(
        _words_kernel,
        (triton.cdiv(job.width, tiling.columns),),
        warps=tiling.warps,
        stages=tiling.stages,
        x=strided(job.x),
        words=fixed_strides(job.weights[0].view(torch.int32)),
        bias=strided(job.bias),
        out=strided(job.out),
        scaling=scaling_argument(scaling),
        rows=len(job.x),
        HOW=plan.weights,
        BITS=bits,
        INPUTS=job.inputs,
        WIDTH=job.width,
        ROWS=triton.next_power_of_2(len(job.x)),
        COLUMNS=tiling.columns,
        STEPS=tiling.warps,
        UNROLL=tiling.unroll,
        EARLY=early_steps(job.width, job.inputs),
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
    STEPS: tl.constexpr,
    UNROLL: tl.constexpr,
    EARLY: tl.constexpr,
    HELD: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Tiles have an axis for `STEPS` steps. Triton gives each warp one of them, so warps meet only at the end."""
    ALL_STEPS: tl.constexpr = INPUTS // _STEP
    SUMS: tl.constexpr = max(ROWS, 8)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :, None]
    # Columns and rows past the end repeat the last, which spares the loop a mask.
    output, row = tl.minimum(column, WIDTH - 1), tl.minimum(tl.arange(0, ROWS), rows - 1)[None, :, None]
    # Thread `t` of a quad decodes words `4 * t` on. Staged word by word, their inputs fall in different banks.
    in_quad = tl.arange(0, 32)
    in_quad = tl.max_contiguous(tl.multiple_of(in_quad // 8 * 32 + in_quad % 8, 8), 8)
    place = 8 * tl.arange(0, 4)[:, None, None, None] + in_quad[None, None, None, :]
    if PDL and EARLY > 0:
        _prefetch(words, (output,), EARLY * _WORDS)
    if PDL:
        GROUPS: tl.constexpr = (INPUTS - 1) // HOW.group + 1 if HOW.group else 1
        _prefetch(scaling.scales, (0, output // HOW.rows), GROUPS if BITS.run == _STEP else 1)
        if scaling.zeros is not None:
            _prefetch(scaling.zeros, (0, output // HOW.rows), GROUPS if BITS.run == _STEP else 1)
    await_inputs(PDL)

    sums = tl.zeros([STEPS, COLUMNS, SUMS], tl.float32)
    for first in tl.range(0, ALL_STEPS, STEPS, loop_unroll_factor=UNROLL):
        step, inside = first + tl.arange(0, STEPS)[:, None, None], tl.full([1, 1, 1], True, tl.int1)
        if ALL_STEPS % STEPS:
            step, inside = tl.minimum(step, ALL_STEPS - 1), step < ALL_STEPS
        codes = tl.load(at(words, (output, step * _WORDS + tl.arange(0, _WORDS)[None, None, :])))
        tile = tl.load(at(x, (row[None], step[None] * _STEP + place)), inside[None], 0.0)

        # A sum may run in any order. In this one, what a thread decodes is what the tensor cores want of it.
        a = _values(codes, scaling, output, step, HOW, BITS, tile.dtype, PDL)
        a = a.reshape(STEPS, COLUMNS, 4, 32 // HELD, HELD).permute(0, 1, 3, 2, 4).reshape(STEPS, COLUMNS, _STEP)
        b = tile.reshape(4, STEPS, ROWS, 4, 2, 8 // HELD, HELD // 2).permute(1, 0, 5, 3, 6, 4, 2)
        b = b.reshape(STEPS, _STEP, 1, ROWS).broadcast_to(STEPS, _STEP, SUMS // ROWS, ROWS).reshape(STEPS, _STEP, SUMS)
        if BITS.run == _STEP:
            sums += tl.dot(a, b) * as_scales(_entries(scaling.scales, output, step, HOW, BITS))
        else:
            sums = tl.dot(a, b, sums)

    result = tl.sum(sums, 0, keep_dims=True) * BITS.sum_factor
    if scaling.output_scales is not None:
        result *= tl.load(at(scaling.output_scales, (0, output)))
    if bias is not None:
        result += tl.load(at(bias, (0, output))).to(tl.float32)
    own_row = tl.arange(0, SUMS)[None, None, :]
    tl.store(at(out, (own_row, column)), result, (own_row < rows) & (column < WIDTH))


@triton.jit
def _values(
    codes: tl.tensor,
    scaling: Scaling,
    output: tl.tensor,
    step: tl.tensor,
    HOW: tl.constexpr,
    BITS: tl.constexpr,
    DTYPE: tl.constexpr,
    ON_HOPPER: tl.constexpr,
) -> tl.tensor:
    """`[steps, columns, runs, inputs of a run]`, with the scales of runs that are shorter than a step."""
    codes ^= BITS.flip
    even = tl.join(_pair(codes, _nth(BITS, 0), DTYPE), _pair(codes, _nth(BITS, 2), DTYPE))
    odd = tl.join(_pair(codes, _nth(BITS, 1), DTYPE), _pair(codes, _nth(BITS, 3), DTYPE))
    values = tl.join(even, odd).permute(0, 1, 2, 4, 5, 3)
    values = values.reshape(codes.shape[0], codes.shape[1], _STEP // BITS.run, BITS.run)
    if scaling.zeros is not None:
        zeros = _entries(scaling.zeros, output, step, HOW, BITS).to(tl.float32)
        values += (zeros * BITS.per_zero).to(DTYPE)[:, :, :, None]
    elif BITS.offset != 0:
        values += BITS.offset
    if BITS.code_factor != 1:
        values *= BITS.code_factor
    if BITS.run < _STEP:
        scales = as_scales(_entries(scaling.scales, output, step, HOW, BITS))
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
def _entries(array: Strided, output: tl.tensor, step: tl.tensor, HOW: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """The scale or zero point of each run. Triton loads them ahead with the codes if it sees that they are adjacent."""
    RUNS: tl.constexpr = _STEP // BITS.run
    run = step * RUNS + tl.arange(0, RUNS)[None, None, :]
    return tl.load(at(array, (0, output // HOW.rows, run // (HOW.group // BITS.run) if HOW.group else run * 0)))


@triton.jit
def _prefetch(array: Strided, rows: tl.tuple, LENGTH: tl.constexpr) -> None:
    """Call the first `LENGTH` entries of some rows into L2. Writes go there too, so this may precede them."""
    PER_FETCH: tl.constexpr = 512 // array.base.dtype.element_ty.primitive_bitwidth
    entry = tl.minimum(padded_range((LENGTH - 1) // PER_FETCH + 1) * PER_FETCH, LENGTH - 1)[None, None, :]
    address = at(array, rows + (entry,)).to(tl.int64)
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [address], tl.int32, is_pure=False, pack=1)
