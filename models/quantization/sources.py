"""Where a quantized model's pieces come from: a checkpoint, or random numbers."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...interop.formats import parse
from ...interop.reference import dequantize
from ..files.store import Store
from ..layers.quantized import Quantized
from ..messages import blame
from ..runners.base import Device
from ..sharding import Span
from ..weights import NUMPY_DTYPES
from .cutting import around, cut
from .on_load import OnLoad
from .plan import Piece
from .scheme import Scheme

# Uncalibrated activations of a model with random weights stay within this.
_DUMMY_X_BOUND = 16
# That of random 4-bit floats, and the exponent byte that stands for 1.
_FP4_DEVIATION, _UNIT_EXPONENT = 2.93, 127
# So many codes of any width fill whole words.
_PACKED_RUN = 32


def read_piece(piece: Piece, checkpoint: Store, device: Device, dtype: str) -> Quantized | NDArray[Any]:
    """A rank's share of a piece of a checkpoint that has been checked, in host memory."""
    window = [slice(0, size) for size in piece.shape]
    if piece.span is None:
        return _read_window(piece, window, checkpoint, device, dtype)
    size, (start, stop, padding) = piece.shape[piece.axis], piece.span
    window[piece.axis] = read = around(piece.span, _smallest_read(piece), size)
    matrix = _read_window(piece, window, checkpoint, device, dtype)
    return cut(matrix, piece.axis, Span(start - read.start, stop - read.start, padding), size)


def largest_x_scale(pieces: Iterable[Piece], checkpoint: Store) -> NDArray[np.float32]:
    """The fixed scale of the activations that these pieces would share on one device."""
    names = {piece.tensor_name("input_scale") for piece in pieces}
    return np.full((1, 1), max(checkpoint.take(name).max() for name in names), np.float32)


def _smallest_read(piece: Piece) -> int:
    """The multiple of its outputs or inputs that can be decoded, or quantized, apart from the others."""
    if piece.scheme is None:
        return 1
    form = parse(piece.scheme.formats.weight)
    block = form.columns if piece.axis else form.rows
    if isinstance(piece.scheme, OnLoad):
        return block or piece.shape[piece.axis]
    return math.lcm(block or 1, _PACKED_RUN)


def _read_window(
    piece: Piece, window: list[slice], checkpoint: Store, device: Device, dtype: str
) -> Quantized | NDArray[Any]:
    """However a tensor is laid out, the window lies between its shapes for two matrices: up to either corner."""
    outputs, inputs = window
    corners = (0, 0), (outputs.start, inputs.start), (outputs.stop, inputs.stop)
    empty, first, last = (piece._replace(shape=corner, stack=()).tensors() for corner in corners)
    tensors = {}
    for field, stored in piece.tensors().items():
        if (name := piece.tensor_name(field)) in checkpoint:
            index = map(slice, np.subtract(first[field].shape, empty[field].shape).tolist(), last[field].shape)
            tensors[field] = checkpoint.take(name, stored.shape, (*piece.place, *index))

    def floats(start: int = 0, stop: int | None = None) -> NDArray[Any]:
        rows = tensors["weight"].T if piece.is_transposed else tensors["weight"]
        return rows[start:stop].astype(NUMPY_DTYPES[dtype], order="C")

    def repack(*arrays: NDArray[Any] | None, **options: Any) -> NDArray[Any]:
        on_device = (None if array is None else device.put(array.copy()) for array in arrays)
        return device.get(device.kernels.repack(*on_device, **options))

    if piece.scheme is None:
        return floats()
    if isinstance(piece.scheme, OnLoad):
        shape = (outputs.stop - outputs.start, inputs.stop - inputs.start)
        return piece.scheme.quantize(lambda *span: device.put(floats(*span)), shape, device)
    with blame(checkpoint.place, piece.module):
        for field, tensor in tensors.items():
            if "scale" in field and not np.isfinite(tensor).all():
                raise ValueError(f"{field} must be finite")
        if "g_idx" in tensors and piece.scheme.form.columns:  # It counts from the first group of the whole matrix.
            tensors["g_idx"] = tensors["g_idx"] - inputs.start // piece.scheme.form.columns
        return piece.scheme.convert(tensors, repack)


def dummy_piece(piece: Piece, seeds: Iterator[int], device: Device, dtype: str) -> Quantized | NDArray[Any]:
    """A rank's share of a random piece in host memory. The whole keeps the size of its input."""
    outputs, inputs = piece.own_shape

    def floats(start: int, stop: int) -> Any:
        return device.uniform((stop - start, inputs), dtype, math.sqrt(3 / piece.shape[1]), next(seeds))

    if piece.scheme is None:
        return device.get(floats(0, outputs))
    if isinstance(piece.scheme, OnLoad):
        return piece.scheme.quantize(floats, piece.own_shape, device)
    return _random_codes(piece.scheme, piece, np.random.default_rng(next(seeds)), dtype)


def decoded(matrix: Any, dtype: str) -> NDArray[Any]:
    """The values of a `Quantized` matrix in host memory."""
    values = dequantize(matrix.codes, matrix.scales, matrix.zeros, format=matrix.formats.weight, out_dtype="float32")
    if matrix.output_scales is not None:
        values *= matrix.output_scales[:, None]
    return (values if matrix.order is None else values[:, np.argsort(matrix.order)]).astype(NUMPY_DTYPES[dtype])


def _random_codes(scheme: Scheme, piece: Piece, generator: np.random.Generator, dtype: str) -> Quantized:
    form, x_format, (outputs, inputs) = scheme.form, scheme.formats.x or "", piece.own_shape
    element, blocks = form.element, form.scales_shape(outputs, inputs)
    codes = generator.integers(256, size=form.codes_shape(outputs, inputs), dtype=np.uint8)
    # An even fp8 code is never NaN.
    codes = (codes & 0xFE if element.kind == "fp8" else codes).view(element.dtype)
    zeros = np.full(blocks, element.zero, np.uint8) if form.has_zeros else None
    if element.scale_dtype == "uint8":
        exponent = _UNIT_EXPONENT - round(math.log2(_FP4_DEVIATION * math.sqrt(piece.shape[1])))
        return Quantized(scheme.formats, codes, np.full(blocks, exponent, np.uint8))
    # Integer codes have a mean below 0. Scales of either sign keep that from adding up.
    signs = generator.choice([-1.0, 1.0], blocks).astype(element.scale_dtype or NUMPY_DTYPES[dtype])
    first_row = (None if array is None else array[:1] for array in (codes, signs, zeros))
    norm = float(np.linalg.norm(dequantize(*first_row, format=scheme.formats.weight, out_dtype="float32")))  # type: ignore[arg-type]
    factor = math.sqrt(inputs / piece.shape[1]) / norm
    if element.scale_dtype:
        return Quantized(scheme.formats, codes, signs, output_scales=np.full(outputs, factor, np.float32))
    x_scale = np.full((1, 1), _DUMMY_X_BOUND / 127) if x_format.endswith(":tensor") else None
    return Quantized(scheme.formats, codes, (signs * factor).astype(signs.dtype), zeros, x_scale=x_scale)
