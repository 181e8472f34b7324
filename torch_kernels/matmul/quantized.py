"""Products of quantized weights, and their decoding."""

import triton
import triton.language as tl
from torch import Tensor

from ...interop.contracts import quantized_products as contracts
from ...interop.formats import parse
from ...interop.plans.decoding import Quantization, Scaling, decoding_in_full
from ...interop.replay import replayed
from ..runtime import Strided, allocate, device_of, launch, strided, torch_op
from ..sorting.groups import block_groups
from ..sorting.routes import block_routes
from ..tiles import at, await_inputs
from . import blocks, project_dense
from .decoding import code_range, decoded, loadable, scaling_argument
from .projection import Blocks, Projection

__all__ = ["dequantize", "quantized_matmul"]


@replayed
def quantized_matmul(
    x: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None = None,
    *,
    weight_format: str,
    weight_zeros: Tensor | None = None,
    output_scales: Tensor | None = None,
    x_format: str | None = None,
    x_scales: Tensor | None = None,
    x_zeros: Tensor | None = None,
    weight_sums: Tensor | None = None,
    offsets: Tensor | None = None,
    counts: Tensor | None = None,
    ids: Tensor | None = None,
    factors: Tensor | None = None,
    out_dtype: str | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Multiply `[rows, inputs]`, float or quantized, by the codes of `[outputs, inputs]`. Overwrites only `out`."""
    [product] = contracts.quantized_matmul(
        x,
        weight,
        weight_scales,
        bias,
        weight_format=weight_format,
        weight_zeros=weight_zeros,
        output_scales=output_scales,
        x_format=x_format,
        x_scales=x_scales,
        x_zeros=x_zeros,
        weight_sums=weight_sums,
        offsets=offsets,
        counts=counts,
        ids=ids,
        factors=factors,
        out_dtype=out_dtype,
        out=out,
    )
    result = allocate(product, out, x)
    if out is None and weight.ndim == 3:
        result.zero_()
    stack = (weight, bias, weight_scales, weight_zeros, output_scales, weight_sums)
    options = (weight_format, x_format, bool(batch_invariant))
    _quantized_matmul(x, x_scales, x_zeros, *stack, offsets, counts, ids, factors, *options, result)
    return result


@replayed
def dequantize(
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    format: str,
    out_dtype: str = "bfloat16",
    out: Tensor | None = None,
) -> Tensor:
    """Decode the codes of `[rows, columns]` to floats. Overwrites only `out`."""
    [values] = contracts.dequantize(codes, scales, zeros, format=format, out_dtype=out_dtype, out=out)
    out = allocate(values, out, codes)
    _dequantize(codes, scales, zeros, format, out)
    return out


@torch_op("out")
def _quantized_matmul(
    x: Tensor,
    x_scales: Tensor | None,
    x_zeros: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    weight_scales: Tensor,
    weight_zeros: Tensor | None,
    output_scales: Tensor | None,
    weight_sums: Tensor | None,
    offsets: Tensor | None,
    counts: Tensor | None,
    ids: Tensor | None,
    factors: Tensor | None,
    weight_format: str,
    x_format: str | None,
    batch_invariant: bool,
    out: Tensor,
) -> None:
    if len(x) == 0:
        return
    stack = (weight, bias, weight_scales, weight_zeros, output_scales, weight_sums)
    weights, biases, *scaling = (each if each is None or weight.ndim == 3 else each[None] for each in stack)
    assert weights is not None
    quantization = Quantization.of(weight_format, x_format, x, Scaling(*scaling), Scaling(x_scales, offsets=x_zeros))
    job = Projection(x, weights, out, biases, factors, divisor=len(out) // len(x), quantization=quantization)
    job = job._replace(batch_invariant=batch_invariant)
    size = blocks.sorted_block_size(job)
    if ids is not None:
        blocks.project(job, size, Blocks(*block_routes(ids, None, experts=len(weights), block_size=size)))
    elif offsets is not None:
        blocks.project(job, size, Blocks(*block_groups(offsets, rows=len(x), block_size=size, counts=counts)))
    else:
        project_dense(job)


@torch_op("out")
def _dequantize(codes: Tensor, scales: Tensor, zeros: Tensor | None, format: str, out: Tensor) -> None:
    (height, width), elements = out.shape, 4096 if device_of(out).capability else 2**17
    depth = min(max(triton.next_power_of_2(width), 16), 512)
    launch(
        _dequantize_kernel,
        (triton.cdiv(height, elements // depth) * triton.cdiv(width, depth),),
        warps=4,
        codes=strided(loadable(codes)),
        scaling=scaling_argument(Scaling(scales, zeros)),
        out=strided(out),
        height=height,
        HOW=decoding_in_full(parse(format)),
        WIDTH=width,
        ROWS=elements // depth,
        DEPTH=depth,
    )


@triton.jit(do_not_specialize=["height"])
def _dequantize_kernel(
    codes: Strided,
    scaling: Scaling,
    out: Strided,
    height: int,
    HOW: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    across = tl.cdiv(WIDTH, DEPTH)
    row, start = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(0) % across * DEPTH
    column, inside = code_range(start, DEPTH, WIDTH, HOW)
    await_inputs(PDL)

    source = tl.minimum(row, height - 1)
    values = decoded(tl.load(at(codes, (source, column)), inside, 0.0), scaling, (0, source, start), HOW, WIDTH)
    column, inside = code_range(start, DEPTH, WIDTH, None)
    tl.store(at(out, (row, column)), values, (row < height) & inside)
