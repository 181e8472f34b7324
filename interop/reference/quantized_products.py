"""The products of quantized weights, in NumPy."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from ..contracts import quantized_products as contract
from ..formats import FP8, Format, parse
from .precision import Array, rounded, widened

__all__ = ["dequantize", "quantized_matmul"]


class Quantized(NamedTuple):
    """One matrix, or a stack of them."""

    codes: Array
    form: Format
    scales: Array
    zeros: Array | None = None
    output_scales: Array | None = None

    def matrix(self, index: int) -> "Quantized":
        """One of a stack."""
        codes, form, *others = self
        return Quantized(codes[index], form, *(None if each is None else each[index] for each in others))  # type: ignore[arg-type]

    def values(self, x_form: Format | None = None) -> Array:
        """One matrix in float64, as it meets activations of `x_form`."""
        element, codes = self.form.element, self.codes
        if element.per_byte > 1:
            fields = codes[..., None] >> np.arange(0, 8, element.bits, dtype=np.uint8) & 2**element.bits - 1
            codes = fields.reshape(len(codes), codes.shape[1] * element.per_byte)
            if element.kind != "unsigned":
                codes = codes.view(ml_dtypes.float4_e2m1fn if element.kind == "fp4" else ml_dtypes.int4)

        def for_each_code(blocks: Array) -> Array:
            sizes = zip(codes.shape, (self.form.rows, self.form.columns), strict=True)
            return widened(blocks)[np.ix_(*(np.arange(length) // (size or length or 1) for length, size in sizes))]

        scales = for_each_code(self.scales)
        scales = 2 ** (scales - 127) if self.scales.dtype == np.uint8 else scales
        zeros = element.zero if self.zeros is None else for_each_code(self.zeros)
        with np.errstate(invalid="ignore"):
            additive = "additive" in self.form.modifiers
            values = widened(codes) * scales + zeros if additive else (widened(codes) - zeros) * scales
        is_int4 = (element.kind, element.bits) == ("signed", 4)
        if x_form and x_form.element.kind == "fp8" and is_int4 and self.scales.dtype.name == FP8:
            values = widened(values.clip(-448, 448).astype(FP8))
        return values if self.output_scales is None else values * self.output_scales[:, None]


def quantized_matmul(
    x: Array,
    weight: Array,
    weight_scales: Array,
    bias: Array | None = None,
    *,
    weight_format: str,
    weight_zeros: Array | None = None,
    output_scales: Array | None = None,
    x_format: str | None = None,
    x_scales: Array | None = None,
    x_zeros: Array | None = None,
    weight_sums: Array | None = None,
    offsets: Array | None = None,
    counts: Array | None = None,
    ids: Array | None = None,
    factors: Array | None = None,
    out_dtype: str | None = None,
    batch_invariant: bool = False,
    out: Array | None = None,
) -> Array:
    """See `contracts.quantized_products.quantized_matmul`."""
    [product] = contract.quantized_matmul(**locals())
    assert product
    form, x_form = contract.product_formats(weight_format, x_format)
    weights = Quantized(weight, form, weight_scales, weight_zeros, output_scales)
    values = widened(x) if x_form is None or x_scales is None else Quantized(x, x_form, x_scales).values()

    members: dict[int | tuple[()], Array] = {(): np.arange(len(x))}
    if ids is not None:
        members = {group: np.flatnonzero(ids == group) for group in range(len(weight))}
    elif offsets is not None:
        ends = offsets[1:] if counts is None else offsets.astype(np.int64) + counts
        spans = zip(offsets.clip(0, len(x)), ends.clip(0, len(x)), strict=False)
        members = {group: np.arange(*span) for group, span in enumerate(spans)}

    result = np.zeros(product.shape, product.dtype) if out is None else out.copy()
    for group, routes in members.items():
        rows, own = routes if ids is None else routes // ids.shape[1], weights.matrix(group)  # type: ignore[arg-type]
        with np.errstate(invalid="ignore"):
            sums = values[rows] @ own.values(x_form).T
        if weight_sums is not None and x_scales is not None:
            steps = np.broadcast_to(widened(x_scales) * (1 if x_zeros is None else x_zeros), (len(x), 1))
            unit = own._replace(codes=np.ones_like(own.codes[:, :1])).values()
            sums -= steps[rows] * (unit[:, 0] * weight_sums[group])
        sums += 0 if bias is None else widened(bias[group])
        result[routes] = rounded(sums if factors is None else sums * factors.reshape(-1, 1)[routes], product.dtype)
    return result


def dequantize(
    codes: Array,
    scales: Array,
    zeros: Array | None = None,
    *,
    format: str,
    out_dtype: str = "bfloat16",
    out: Array | None = None,
) -> Array:
    """See `contracts.quantized_products.dequantize`."""
    contract.dequantize(**locals())
    return rounded(Quantized(codes, parse(format), scales, zeros).values(), out_dtype)
