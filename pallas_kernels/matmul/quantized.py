"""Products of quantized weights, and their decoding."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from ...interop.contracts import quantized_products as contracts
from ...interop.formats import Format, parse
from ...interop.plans.decoding import Quantization, Scaling, decoding_in_full
from ..sorting.groups import block_groups
from ..sorting.routes import block_routes
from ..targets import dispatch
from ..targets.base import Block, Program, Ref, Target, iota, next_power_of_2, output_buffer
from . import block_size, project_blocks, project_dense
from .decoding import IndexedRows, Operand, Rows, WholeRows, decoded, loadable
from .projection import Blocks, Projection, for_each_row

__all__ = ["dequantize", "quantized_matmul"]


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
    """Multiply `[rows, inputs]`, float or quantized, by the codes of `[outputs, inputs]`. Overwrites only `out`."""
    [product] = results = contracts.quantized_matmul(**locals())
    assert product
    return dispatch(
        _quantized_matmul,
        results,
        *(
            x,
            Scaling(x_scales, offsets=x_zeros),
            weight,
            bias,
            Scaling(weight_scales, weight_zeros, output_scales, weight_sums),
        ),
        *(offsets, counts, ids, factors, out),
        formats=(weight_format, x_format),
        product=jax.ShapeDtypeStruct(product.shape, product.dtype),
        batch_invariant=batch_invariant,
    )


def dequantize(
    codes: Array,
    scales: Array,
    zeros: Array | None = None,
    *,
    format: str,
    out_dtype: str = "bfloat16",
    out: Array | None = None,
) -> Array:
    """Decode the codes of `[rows, columns]` to floats. Overwrites only `out`."""
    results = contracts.dequantize(**locals())
    return dispatch(_dequantize, results, codes, scales, zeros, out, form=parse(format), out_dtype=out_dtype)


def _quantized_matmul(
    target: Target,
    x: Array,
    x_scaling: Scaling,
    weight: Array,
    bias: Array | None,
    scaling: Scaling,
    offsets: Array | None,
    counts: Array | None,
    ids: Array | None,
    factors: Array | None,
    out: Array | None,
    *,
    formats: tuple[str, str | None],
    product: jax.ShapeDtypeStruct,
    batch_invariant: bool,
) -> Array:
    if len(x) == 0:
        return jnp.zeros_like(product)
    is_dense = weight.ndim == 2
    if is_dense:
        weight, bias, scaling = jax.tree.map(lambda array: array[None], (weight, bias, scaling))
    buffer = out if out is not None else product if is_dense else jnp.zeros_like(product)
    quantization = Quantization.of(*formats, x, scaling, x_scaling)
    job = Projection(x, weight, buffer, bias, factors, divisor=product.shape[0] // len(x), quantization=quantization)
    job = job._replace(batch_invariant=batch_invariant)
    if is_dense:
        return project_dense(target, job)
    size = block_size(target, product.shape[0], job)
    if offsets is not None:
        listed = block_groups(target, offsets, rows=len(x), block_size=size, counts=counts)
    else:
        assert ids is not None
        listed = block_routes(target, ids, None, experts=len(weight), block_size=size)
    return project_blocks(target, job, Blocks(size, *listed))


def _dequantize(
    target: Target, codes: Array, scales: Array, zeros: Array | None, out: Array | None, *, form: Format, out_dtype: str
) -> Array:
    height, width, how = len(codes), codes.shape[1] * form.element.per_byte, decoding_in_full(form)
    depth = min(max(next_power_of_2(width), 16), 512) if target.is_gpu else width
    shape = rows, _ = (4096 // depth if target.is_gpu else target.rows_per_program(height, width)), depth

    def dequantize_kernel(p: Program, codes: Ref, scales: Ref, zeros: Ref, out: Ref) -> None:
        own: Rows = WholeRows(p.load, across_sums=False)
        if target.is_gpu:
            own = IndexedRows(p, width, jnp.minimum(p.ids[0] * rows + iota(shape, 0), height - 1))
        p.store(out, decoded(Operand(codes, Scaling(scales, zeros), how), own, p.ids[1] * depth, shape))

    def as_input(array: Array) -> Block:
        if target.is_gpu:
            return Block(loadable(target, array))
        return Block(for_each_row(array, how.rows, height), (rows, array.shape[1]), lambda i, _: (i, 0))

    [out] = target.launch(
        dequantize_kernel,
        grid=(pl.cdiv(height, rows), pl.cdiv(width, depth)),
        tile=shape,
        inputs=[None if array is None else as_input(array) for array in (codes, scales, zeros)],
        outputs=[Block(output_buffer(out, (height, width), out_dtype), shape, lambda i, j: (i, j))],
    )
    return out
