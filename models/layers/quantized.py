"""Weights that stay quantized on the device, and their products."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from ...interop.contracts.activation import Formula
from ...interop.contracts.checks import Array, dtype_name

if TYPE_CHECKING:
    from .ops import ModelOps


@dataclass(frozen=True)
class Formats:
    """The formats of a product's operands, by their names in `interop.formats`.

    Attributes:
        x: None if the activations stay floats.
        float_rows: up to this many rows of them stay floats even so, unless results must not depend on the batch.
    """

    weight: str
    x: str | None = None
    float_rows: int = 0

    def of_x(self, x: Array, batch_invariant: bool) -> str | None:
        """What to quantize these activations to, if anything."""
        return self.x if batch_invariant or len(x) > self.float_rows else None


class Quantized(NamedTuple):
    """A matrix, or one for each expert, as `quantized_matmul` takes it."""

    formats: Formats
    codes: Array
    scales: Array
    zeros: Array | None = None
    output_scales: Array | None = None
    x_scale: Array | None = None  # [1, 1], if the activations' scale was fixed by calibration
    order: Array | None = None  # The input that each column multiplies, if they are reordered. Only under floats.

    def map(self, function: Callable[[Array], Array]) -> "Quantized":
        """A copy with `function` applied to each array."""
        return Quantized(self.formats, *(None if array is None else function(array) for array in self[1:]))


class SideBySide(NamedTuple):
    """Projections of one input that are quantized too differently to make one matrix."""

    parts: list[Quantized | Array]


def quantized_linear(
    ops: "ModelOps", x: Array, weight: Quantized, bias: Array | None, gated: Formula | None = None
) -> Array:
    """`x @ weight.T + bias`, in the dtype of `x`. With `gated`, `x` first goes through that `gated_activation`."""
    dtype, x_format, x_scales = dtype_name(x), weight.formats.of_x(x, ops.batch_invariant), None
    if x_format and gated:
        x, x_scales = ops.activate_and_quantize(x, weight.x_scale, format=x_format, **gated._asdict())
    elif x_format:
        x, x_scales, _ = ops.quantize(x, weight.x_scale, format=x_format)
    else:
        x = ops.gated_activation(x, **gated._asdict()) if gated else x
        x = x if weight.order is None else ops.gather_columns(x, weight.order)
    return ops.quantized_matmul(
        x,
        weight.codes,
        weight.scales,
        bias,
        weight_format=weight.formats.weight,
        weight_zeros=weight.zeros,
        output_scales=weight.output_scales,
        x_format=x_format,
        x_scales=x_scales,
        out_dtype=dtype,
    )


def quantized_experts(
    ops: "ModelOps", x: Array, up: Quantized, down: Quantized, weights: Array, ids: Array, **options: Any
) -> Array:
    """As `fused_experts`. The order of the inputs of `down` has been folded into the rows of `up`."""
    if up.order is not None:
        # Each expert wants the columns in an order of its own, so each route becomes a token.
        routed = ops.take_along_rows(x, up.order[ids].reshape(len(x), -1)).reshape(-1, x.shape[1])
        routes = weights.reshape(-1, 1), ids.reshape(-1, 1)
        results = quantized_experts(ops, routed, up._replace(order=None), down, *routes, **options)
        results = results.reshape(*ids.shape, -1)
        # A framework picks the order of a sum by its shape.
        return ops.combine_rows(results) if ops.batch_invariant else results.sum(1)
    return ops.fused_experts(
        x,
        up.codes,
        down.codes,
        weights,
        ids,
        weight_format=up.formats.weight,
        w1_scales=up.scales,
        w2_scales=down.scales,
        w1_zeros=up.zeros,
        w2_zeros=down.zeros,
        w1_output_scales=up.output_scales,
        w2_output_scales=down.output_scales,
        x_format=up.formats.of_x(x, ops.batch_invariant),
        x_scale=up.x_scale,
        inner_scale=down.x_scale,
        **options,
    )
