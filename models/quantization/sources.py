"""Where a quantized model's pieces come from: a checkpoint, or random numbers."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...interop.reference import dequantize
from ..checkpoint import NUMPY_DTYPES, Checkpoint
from ..quantized import Quantized
from ..runner import Device
from .on_load import OnLoad
from .plan import Piece
from .scheme import Scheme

# Uncalibrated activations of a model with random weights stay within this.
_DUMMY_X_BOUND = 16
# That of random 4-bit floats, and the exponent byte that stands for 1.
_FP4_DEVIATION, _UNIT_EXPONENT = 2.93, 127


def read_piece(piece: Piece, checkpoint: Checkpoint, device: Device, dtype: str) -> Quantized | NDArray[Any]:
    """A piece of a checkpoint that has been checked, in host memory."""
    tensors = {
        field: checkpoint.mapped(name).reshape(stored.shape)[piece.place]
        for field, stored in piece.tensors().items()
        if (name := piece.tensor_name(field)) in checkpoint
    }

    def floats(start: int = 0, stop: int | None = None) -> NDArray[Any]:
        rows = tensors["weight"].T if piece.is_transposed else tensors["weight"]
        return rows[start:stop].astype(NUMPY_DTYPES[dtype], order="C")

    def repack(*arrays: NDArray[Any] | None, **options: Any) -> NDArray[Any]:
        on_device = (None if array is None else device.put(array.copy()) for array in arrays)
        return device.get(device.kernels.repack(*on_device, **options))

    if piece.scheme is None:
        return floats()
    if isinstance(piece.scheme, OnLoad):
        return piece.scheme.quantize(lambda *span: device.put(floats(*span)), piece.shape, device)
    with checkpoint.blame(piece.module):
        for field, tensor in tensors.items():
            if "scale" in field and not np.isfinite(tensor).all():
                raise ValueError(f"{field} must be finite")
        return piece.scheme.convert(tensors, repack)


def dummy_piece(piece: Piece, seeds: Iterator[int], device: Device, dtype: str) -> Quantized | NDArray[Any]:
    """A random piece in host memory, which keeps the size of its input."""
    outputs, inputs = piece.shape

    def floats(start: int, stop: int) -> Any:
        return device.uniform((stop - start, inputs), dtype, math.sqrt(3 / inputs), next(seeds))

    if piece.scheme is None:
        return device.get(floats(0, outputs))
    if isinstance(piece.scheme, OnLoad):
        return piece.scheme.quantize(floats, piece.shape, device)
    return _random_codes(piece.scheme, outputs, inputs, np.random.default_rng(next(seeds)), dtype)


def decoded(matrix: Any, dtype: str) -> NDArray[Any]:
    """The values of a `Quantized` matrix in host memory."""
    values = dequantize(matrix.codes, matrix.scales, matrix.zeros, format=matrix.formats.weight, out_dtype="float32")
    if matrix.output_scales is not None:
        values *= matrix.output_scales[:, None]
    return (values if matrix.order is None else values[:, np.argsort(matrix.order)]).astype(NUMPY_DTYPES[dtype])


def _random_codes(scheme: Scheme, outputs: int, inputs: int, generator: np.random.Generator, dtype: str) -> Quantized:
    form, x_format = scheme.form, scheme.formats.x or ""
    element, blocks = form.element, form.scales_shape(outputs, inputs)
    codes = generator.integers(256, size=form.codes_shape(outputs, inputs), dtype=np.uint8)
    # An even fp8 code is never NaN.
    codes = (codes & 0xFE if element.kind == "fp8" else codes).view(element.dtype)
    zeros = np.full(blocks, element.zero, np.uint8) if form.has_zeros else None
    if element.scale_dtype == "uint8":
        exponent = _UNIT_EXPONENT - round(math.log2(_FP4_DEVIATION * math.sqrt(inputs)))
        return Quantized(scheme.formats, codes, np.full(blocks, exponent, np.uint8))
    # Integer codes have a mean below 0. Scales of either sign keep that from adding up.
    signs = generator.choice([-1.0, 1.0], blocks).astype(element.scale_dtype or NUMPY_DTYPES[dtype])
    first_row = (None if array is None else array[:1] for array in (codes, signs, zeros))
    factor = 1 / float(np.linalg.norm(dequantize(*first_row, format=scheme.formats.weight, out_dtype="float32")))  # type: ignore[arg-type]
    if element.scale_dtype:
        return Quantized(scheme.formats, codes, signs, output_scales=np.full(outputs, factor, np.float32))
    x_scale = np.full((1, 1), _DUMMY_X_BOUND / 127) if x_format.endswith(":tensor") else None
    return Quantized(scheme.formats, codes, (signs * factor).astype(signs.dtype), zeros, x_scale=x_scale)
