"""The expert layer: two products, with the activation inside the first."""

import functools

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from ..interop.contracts import moe as contracts
from ..interop.contracts.activation import Activation, Formula, Gate, formula
from ..interop.formats import parse
from ..interop.plans.decoding import Quantization, Scaling
from ..interop.plans.matmul import experts_by_vectors
from . import rows
from .matmul import block_size, project_blocks, project_dense, vectors
from .matmul.projection import Blocks, Projection
from .quantization import quantize
from .sorting.routes import block_routes
from .targets import dispatch
from .targets.base import Buffer, Target, output_buffer

__all__ = ["fused_experts"]


def fused_experts(
    x: Array,
    w1: Array,
    w2: Array,
    weights: Array,
    ids: Array,
    *,
    w1_bias: Array | None = None,
    w2_bias: Array | None = None,
    expert_map: Array | None = None,
    shared_w1: Array | None = None,
    shared_w2: Array | None = None,
    activation: Activation = "silu",
    gate: Gate | None = "first",
    limit: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    weight_on_input: bool = False,
    scale: float = 1.0,
    weight_format: str | None = None,
    w1_scales: Array | None = None,
    w2_scales: Array | None = None,
    w1_zeros: Array | None = None,
    w2_zeros: Array | None = None,
    w1_output_scales: Array | None = None,
    w2_output_scales: Array | None = None,
    x_format: str | None = None,
    x_scale: Array | None = None,
    inner_scale: Array | None = None,
    batch_invariant: bool = False,
    out: Array | None = None,
) -> Array:
    """Sum the experts' results for float `[tokens, hidden]`, by routes `[tokens, top_k]`. Overwrites only `out`."""
    results = contracts.fused_experts(**locals())
    return dispatch(
        _fused_experts,
        results,
        *(x, w1, w2, weights, ids, w1_bias, w2_bias, expert_map, shared_w1, shared_w2, out),
        (Scaling(w1_scales, w1_zeros, w1_output_scales), x_scale),
        (Scaling(w2_scales, w2_zeros, w2_output_scales), inner_scale),
        weight_format=weight_format,
        x_format=x_format,
        formula=formula(activation, gate, limit, alpha, beta),
        weight_on_input=bool(weight_on_input),
        scale=float(scale),
        batch_invariant=batch_invariant,
    )


def _fused_experts(
    target: Target,
    x: Array,
    w1: Array,
    w2: Array,
    weights: Array,
    ids: Array,
    w1_bias: Array | None,
    w2_bias: Array | None,
    expert_map: Array | None,
    shared_w1: Array | None,
    shared_w2: Array | None,
    out: Array | None,
    up_scales: tuple[Scaling, Array | None],
    down_scales: tuple[Scaling, Array | None],
    *,
    weight_format: str | None,
    x_format: str | None,
    formula: Formula,
    weight_on_input: bool,
    scale: float,
    batch_invariant: bool,
) -> Array:
    (tokens, top_k), (experts, hidden, _), routes = ids.shape, w2.shape, ids.size
    if tokens == 0:
        return x

    def scratch(count: int, width: int) -> ShapeDtypeStruct:
        return ShapeDtypeStruct((count, width), x.dtype)

    def encoded(job: Projection, scaling: Scaling, x_scale: Array | None) -> Projection:
        return job if weight_format is None else _quantize_input(job, weight_format, scaling, x_format, x_scale)

    inner: Buffer = scratch(routes, w1.shape[1] // (2 if formula.gate else 1))
    if x_format and down_scales[1] is None and parse(x_format).rows is None:
        inner = jnp.zeros_like(inner)  # The rows of dropped routes are not written, and must not enter the scale.
    projection = functools.partial(Projection, batch_invariant=batch_invariant)
    before, after = (weights, None) if weight_on_input else (None, weights)
    up = encoded(projection(x, w1, inner, w1_bias, before, formula=formula, divisor=top_k), *up_scales)
    down = projection(up.out, w2, scratch(routes, hidden), w2_bias, after, scale=scale)
    routed_out = out if shared_w1 is None else None

    if target.is_gpu and not batch_invariant and experts_by_vectors(tokens, top_k, experts):
        activated = vectors.project(target, up, vectors.Routing(ids, expert_map, terms=1))
        down = down._replace(x=activated, out=output_buffer(routed_out, x.shape, x.dtype))
        routed = vectors.project(target, encoded(down, *down_scales), vectors.Routing(ids, expert_map, terms=top_k))
    else:
        size = block_size(target, routes, up) if weight_format else block_size(target, routes, up, down)
        blocks = Blocks(size, *block_routes(target, ids, expert_map, experts=experts, block_size=size))
        results = project_blocks(
            target, encoded(down._replace(x=project_blocks(target, up, blocks)), *down_scales), blocks
        )
        routed = rows.sum_routes(
            target, results.reshape(tokens, top_k, hidden), ids, expert_map, routed_out, experts=experts
        )

    if shared_w1 is None or shared_w2 is None:
        return routed
    shared_up = projection(x, shared_w1[None], scratch(tokens, shared_w2.shape[1]), formula=formula)
    activated = project_dense(target, shared_up)
    return project_dense(
        target, projection(activated, shared_w2[None], output_buffer(out, x.shape, x.dtype), addend=routed)
    )


def _quantize_input(
    job: Projection, weight_format: str, scaling: Scaling, x_format: str | None, x_scale: Array | None
) -> Projection:
    """`job` on quantized weights, and on its input's codes if there is an `x_format`."""
    x, x_scaling = jnp.asarray(job.x), Scaling(None)
    if x_format is not None and x_scale is not None and parse(x_format).element.kind == "fp4":
        x, scales, _ = quantize(x, format=x_format, global_scale=x_scale[0])
        x_scaling = Scaling(scales, divisor=x_scale)
    elif x_format is not None:
        x, scales, _ = quantize(x, x_scale, format=x_format)
        x_scaling = Scaling(scales)
    return job._replace(x=x, quantization=Quantization.of(weight_format, x_format, x, scaling, x_scaling))
