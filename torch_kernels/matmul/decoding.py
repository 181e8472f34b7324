"""Quantized operands on their way into a product, and their scales on the way out."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...interop.plans.decoding import Plan, Quantization, Scaling
from ..runtime import Strided, device_of
from ..tiles import at

DTYPES = {
    "float32": tl.float32,
    "bfloat16": tl.bfloat16,
    "float16": tl.float16,
    "float8_e4m3fn": tl.float8e4nv,
    "int8": tl.int8,
}


def plan_for_tensor_cores(quantization: Quantization) -> Plan:
    """How this device's tensor cores take the operands."""
    in_8_bits = quantization.x_dtype == "int8" or has_fp8(quantization.scaling.scales)
    return quantization.plan("8-bit" if in_8_bits else "bfloat16")


def has_fp8(tensor: Tensor) -> bool:
    """Whether Triton knows the type on this tensor's device."""
    return device_of(tensor).capability >= 89


def loadable(tensor: Tensor) -> Tensor:
    """The tensor, or its bytes as int8 if the device lacks its type."""
    return tensor.view(torch.int8) if tensor.dtype == torch.float8_e4m3fn and not has_fp8(tensor) else tensor


def scaling_argument(scaling: Scaling | None, *, fixed: bool = False) -> Scaling | None:
    """For a kernel: each array has three axes, and one of size 1 stands for all. `fixed` compiles strides in."""

    def broadcasting(tensor: Tensor) -> Strided:
        axes = zip((1, *tensor.shape)[-3:], (0, *tensor.stride())[-3:], strict=True)
        strides = tuple(tl.constexpr(0) if size == 1 else stride for size, stride in axes)
        return Strided(loadable(tensor), tuple(map(tl.constexpr, strides)) if fixed else strides)

    return scaling and Scaling(*(None if tensor is None else broadcasting(tensor) for tensor in scaling))


@triton.constexpr_function
def _gcd(a: int, b: int) -> int:
    return math.gcd(a, b)


@triton.jit
def code_range(start: tl.tensor, DEPTH: tl.constexpr, INPUTS: tl.constexpr, HOW: tl.constexpr) -> tl.tuple:
    """The columns of an operand's array that hold `DEPTH` inputs from `start`, and whether each exists."""
    PER_BYTE: tl.constexpr = 1 if HOW is None else 8 // HOW.bits
    column = start // DEPTH * (DEPTH // PER_BYTE) + tl.arange(0, DEPTH // PER_BYTE)[None, :]
    return column, tl.full(column.shape, True, tl.int1) if INPUTS % DEPTH == 0 else column < INPUTS // PER_BYTE


@triton.jit
def decoded(codes: tl.tensor, scaling: Scaling, where: tl.tuple, HOW: tl.constexpr, INPUTS: tl.constexpr) -> tl.tensor:
    """The values of a tile of codes, less the scales of a later stage. They are float32 unless decoded in pairs.

    `where` is the matrix and the row of each of the tile's rows, as columns, and its first input. A float operand
    has None for `scaling` and `HOW`.
    """
    if HOW is None:
        values = codes.to(tl.float32)
    else:
        values = _numbers(codes, HOW) if HOW.pairs is None else _numbers_in_pairs(codes, HOW)
        if HOW.stage == "code" or scaling.zeros is not None:
            matrix, row, start = where
            RUN: tl.constexpr = _gcd(HOW.group, values.shape[1])
            runs = values.reshape(values.shape[0], values.shape[1] // RUN, RUN)
            # Runs past the end take the last scale, and meet zeros in the other operand.
            first = tl.minimum(start + RUN * tl.arange(0, runs.shape[1])[None, :], INPUTS - 1)
            if scaling.zeros is not None:
                zeros = _block_entries(scaling.zeros, matrix, row, first, HOW).to(runs.dtype)[:, :, None]
                if not HOW.additive:
                    runs -= zeros
            if HOW.stage == "code":
                runs *= scales_at(scaling, matrix, row, first, HOW).to(runs.dtype)[:, :, None]
            if HOW.additive:
                runs += zeros
            values = runs.reshape(values.shape)
        if HOW.to_fp8:
            values = _rounded_to_fp8(values)
    return values


@triton.jit
def scales_at(scaling: Scaling, matrix: tl.tensor, row: tl.tensor, first: tl.tensor, HOW: tl.constexpr) -> tl.tensor:
    """The float32 scales of these rows and inputs, which broadcast."""
    return as_scales(_block_entries(scaling.scales, matrix, row, first, HOW))


@triton.jit
def as_scales(scales: tl.tensor) -> tl.tensor:
    """In float32, from however they are stored."""
    if scales.dtype == tl.uint8:
        scales = (scales.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif scales.dtype == tl.int8:
        scales = small_floats(scales.to(tl.int32) & 255, 8)
    return scales.to(tl.float32)


@triton.jit
def rescaled(
    sums: tl.tensor,
    x_scaling: Scaling,
    scaling: Scaling,
    where: tl.tuple,
    X_HOW: tl.constexpr,
    HOW: tl.constexpr,
) -> tl.tensor:
    """Whole sums in float32, with all that is still owed them. `where` is their row of `x`, expert and output."""
    row, expert, output = where
    if scaling.offsets is not None:
        excess = tl.load(at(scaling.offsets, (expert, output)))
        if x_scaling.offsets is not None:
            excess *= tl.load(at(x_scaling.offsets, (0, row, 0)))
        sums -= excess
    sums = sums.to(tl.float32)
    if HOW.stage == "sum":
        sums *= scales_at(scaling, expert, output, 0, HOW)
    if scaling.output_scales is not None:
        sums *= tl.load(at(scaling.output_scales, (expert, output)))
    if X_HOW is not None and X_HOW.stage == "sum":
        sums *= scales_at(x_scaling, 0, row, 0, X_HOW)
    if X_HOW is not None and x_scaling.divisor is not None:
        sums /= tl.load(x_scaling.divisor.base)
    return sums


@triton.jit
def _block_entries(array: Strided, matrix: tl.tensor, row: tl.tensor, first: tl.tensor, HOW: tl.constexpr) -> tl.tensor:
    return tl.load(at(array, (matrix, row // HOW.rows, first // HOW.group if HOW.group else first * 0)))


@triton.jit
def _numbers(codes: tl.tensor, HOW: tl.constexpr) -> tl.tensor:
    """What each code stands for before zero points and scales."""
    if codes.dtype.is_floating():
        numbers = codes.to(tl.float32)
    else:
        fields = codes.to(tl.uint8, bitcast=True).to(tl.int32)
        if HOW.bits <= 4:
            fields = tl.interleave(fields & 15, fields >> 4)
        if HOW.bits == 2:
            fields = tl.interleave(fields & 3, fields >> 2)
        if HOW.kind == "fp8" or HOW.kind == "fp4":
            numbers = small_floats(fields, HOW.bits)
        else:
            # In the mantissa of 2**23, an integer is a float already. The conversion instruction is far slower.
            SIGN: tl.constexpr = 1 << (HOW.bits - 1) if HOW.kind == "signed" else 0
            numbers = (fields ^ (0x4B000000 | SIGN)).to(tl.float32, bitcast=True) - (2.0**23 + SIGN + HOW.zero)
    return numbers


@triton.jit
def _numbers_in_pairs(codes: tl.tensor, HOW: tl.constexpr) -> tl.tensor:
    """`_numbers`, for both codes of a byte at once."""
    BITS: tl.constexpr = HOW.pairs
    both = codes.to(tl.int32) * 0x1001
    pairs = (both << BITS.shift & BITS.mask) ^ (both << 12 & BITS.signs) ^ BITS.base
    halves = tl.interleave(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
    numbers = halves.to(tl.bfloat16 if BITS.dtype == "bfloat16" else tl.float16, bitcast=True)
    return numbers - BITS.offset if BITS.offset != 0 else numbers * BITS.factor


@triton.jit
def small_floats(fields: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """e4m3 or E2M1, from int32 that hold nothing else."""
    MANTISSA: tl.constexpr = 3 if BITS == 8 else 1
    BIAS: tl.constexpr = 7 if BITS == 8 else 1
    # Under float32's sign and lowest exponents, a code is its value times a power of two, even if it is subnormal.
    magnitude = (fields << (23 - MANTISSA)) & (((1 << (BITS - 1)) - 1) << (23 - MANTISSA))
    return (magnitude | (fields >> (BITS - 1) << 31)).to(tl.float32, bitcast=True) * 2.0 ** (127 - BIAS)


@triton.jit
def _rounded_to_fp8(values: tl.tensor) -> tl.tensor:
    values = tl.minimum(tl.maximum(values, -448.0, tl.PropagateNan.ALL), 448.0, tl.PropagateNan.ALL)
    binade = tl.maximum((values.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True), 2.0**-6)
    # The last bit of this number is e4m3's last bit, so adding it rounds.
    large = binade * (1.5 * 2.0**20)
    return values + large - large
