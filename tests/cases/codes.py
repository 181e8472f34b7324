"""Random quantized matrices, for the cases of the products."""

import numpy as np

from gemel.interop.formats import FP8, parse

from .data import F32, normal


def encoded(rng, shape, format, *, size=1.0, scales_dtype=F32, zeros_dtype="uint8"):
    """The `(codes, scales, zeros)` of values of about `size`. Neighbouring scales differ by up to four times."""
    form, (*stack, rows, columns) = parse(format), shape
    element, blocks = form.element, (*stack, *form.scales_shape(rows, columns))
    if element.kind == "fp8":
        # Of every size, subnormals too.
        codes, spread = (normal(rng, shape, F32) * 2.0 ** rng.integers(-8, 7, shape)).clip(-448, 448).astype(FP8), 20
    else:
        codes = rng.integers(0, 256, (*stack, *form.codes_shape(rows, columns)), np.uint8).view(element.dtype)
        spread = 3 if element.kind == "fp4" else 0.3 * 2**element.bits
    scales, scales_dtype = 2 ** rng.uniform(-1, 1, blocks) * size / spread, element.scale_dtype or scales_dtype
    zeros = None
    if form.has_zeros:
        zeros = rng.uniform(0, 2**element.bits + 1, blocks)
        zeros = -zeros * scales if "additive" in form.modifiers else zeros.clip(max=256 - (zeros_dtype == "uint8"))
    if scales_dtype == "uint8":
        scales = 127.5 + np.log2(scales)
    elif scales_dtype == FP8:
        scales = np.maximum(scales, 2**-9)
    return codes, scales.astype(scales_dtype), None if zeros is None else zeros.astype(zeros_dtype)
