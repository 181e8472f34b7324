"""Pieces that are inlined into every kernel: addressing, and the start of a program."""

import math

import triton
import triton.language as tl
from torch import Tensor

from .runtime import Strided


@triton.jit
def await_inputs(PDL: tl.constexpr) -> None:
    """Wait for the previous kernel's writes, then let the next kernel set itself up while this one runs."""
    if PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.constexpr_function
def _padded(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


@triton.jit
def padded_range(SIZE: tl.constexpr) -> tl.tensor:
    """0, 1, ... up to the first power of two that holds `SIZE`."""
    return tl.arange(0, _padded(SIZE))


@triton.jit
def columns(SIZE: tl.constexpr) -> tl.tensor:
    """`padded_range`, as one row of a tile."""
    return padded_range(SIZE)[None, :]


@triton.jit
def at(array: Strided, index: tl.tuple) -> tl.tensor:
    """Pointers to `array[index]`, whose entries broadcast. Offsets are 64-bit: real caches pass 2**31 elements."""
    pointers = array.base
    for axis in tl.static_range(len(index)):
        pointers += tl.cast(index[axis], tl.int64) * array.strides[axis]
    return pointers


@triton.jit
def clipped(count: tl.tensor, most: tl.tensor) -> tl.tensor:
    """From 0 to `most`. A bound on one side only would let sums and products of a wild count wrap."""
    return tl.minimum(tl.maximum(count, 0), most)


@triton.jit
def widened(x: tl.tensor, HAS_PTX: tl.constexpr) -> tl.tensor:
    """As float32. Triton would spend three instructions on a pair of bfloat16, where two will do."""
    if HAS_PTX and x.dtype == tl.bfloat16:
        code: tl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xFFFF0000;"
        x = tl.inline_asm_elementwise(code, "=r,=r,r", [x], tl.float32, True, 2)
    return x.to(tl.float32)


@triton.jit
def unravel_rows(rows: tl.tensor, inner_sizes: tl.tuple) -> tl.tuple:
    """Split flat row numbers over the three leading axes that `as_rows` gives an array."""
    return rows // (inner_sizes[0] * inner_sizes[1]), rows // inner_sizes[1] % inner_sizes[0], rows % inner_sizes[1]


def as_rows(tensor: Tensor | None) -> Strided | None:
    """Give a tensor of up to four axes exactly four, keeping its first and last. Flattening could copy it."""
    if tensor is None:
        return None
    *leading, last = tensor.stride()
    return Strided(tensor, (*leading, *[0] * (3 - len(leading)), last))


def with_leading_axis(tensor: Tensor) -> Tensor:
    """`tensor[None]` with a stride of 0. The natural one grows with the batch, and Triton would compile for it anew."""
    return tensor.as_strided((1, *tensor.shape), (0, *tensor.stride()))


def row_counts(tensor: Tensor) -> tuple[int, tuple[int, ...]]:
    """The number of rows, and the `inner_sizes` for `unravel_rows`."""
    return math.prod(tensor.shape[:-1]), (*tensor.shape[1:-1], 1, 1)[:2]
