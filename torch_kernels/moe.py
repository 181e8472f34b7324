"""The expert layer: two products, with the activation inside the first."""

import functools

from torch import Tensor

from ..interop.contracts import moe as contracts
from ..interop.contracts.activation import Activation, Gate, formula
from ..interop.formats import parse
from ..interop.plans.decoding import Quantization, Scaling
from ..interop.plans.matmul import experts_by_vectors
from ..interop.replay import replayed
from .matmul import blocks, project_dense, vectors
from .matmul.projection import Blocks, Projection
from .quantization import quantize
from .rows import sum_routes
from .runtime import allocate, torch_op
from .sorting.routes import block_routes

__all__ = ["fused_experts"]


@replayed
def fused_experts(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    weights: Tensor,
    ids: Tensor,
    *,
    w1_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    expert_map: Tensor | None = None,
    shared_w1: Tensor | None = None,
    shared_w2: Tensor | None = None,
    activation: Activation = "silu",
    gate: Gate | None = "first",
    limit: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    weight_on_input: bool = False,
    scale: float = 1.0,
    weight_format: str | None = None,
    w1_scales: Tensor | None = None,
    w2_scales: Tensor | None = None,
    w1_zeros: Tensor | None = None,
    w2_zeros: Tensor | None = None,
    w1_output_scales: Tensor | None = None,
    w2_output_scales: Tensor | None = None,
    x_format: str | None = None,
    x_scale: Tensor | None = None,
    inner_scale: Tensor | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Sum the experts' results for float `[tokens, hidden]`, by routes `[tokens, top_k]`. Overwrites only `out`."""
    [total] = contracts.fused_experts(
        x,
        w1,
        w2,
        weights,
        ids,
        w1_bias=w1_bias,
        w2_bias=w2_bias,
        expert_map=expert_map,
        shared_w1=shared_w1,
        shared_w2=shared_w2,
        activation=activation,
        gate=gate,
        limit=limit,
        alpha=alpha,
        beta=beta,
        weight_on_input=weight_on_input,
        scale=scale,
        weight_format=weight_format,
        w1_scales=w1_scales,
        w2_scales=w2_scales,
        w1_zeros=w1_zeros,
        w2_zeros=w2_zeros,
        w1_output_scales=w1_output_scales,
        w2_output_scales=w2_output_scales,
        x_format=x_format,
        x_scale=x_scale,
        inner_scale=inner_scale,
        batch_invariant=batch_invariant,
        out=out,
    )
    out = allocate(total, out, x)
    arrays = (x, w1, w2, weights, ids, w1_bias, w2_bias, expert_map, shared_w1, shared_w2)
    scaling = (w1_scales, w2_scales, w1_zeros, w2_zeros, w1_output_scales, w2_output_scales, x_scale, inner_scale)
    options = (activation, gate, limit, alpha, beta, bool(weight_on_input), scale, bool(batch_invariant))
    _fused_experts(*arrays, *scaling, weight_format, x_format, *options, out)
    return out


@torch_op("out")
def _fused_experts(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    weights: Tensor,
    ids: Tensor,
    w1_bias: Tensor | None,
    w2_bias: Tensor | None,
    expert_map: Tensor | None,
    shared_w1: Tensor | None,
    shared_w2: Tensor | None,
    w1_scales: Tensor | None,
    w2_scales: Tensor | None,
    w1_zeros: Tensor | None,
    w2_zeros: Tensor | None,
    w1_output_scales: Tensor | None,
    w2_output_scales: Tensor | None,
    x_scale: Tensor | None,
    inner_scale: Tensor | None,
    weight_format: str | None,
    x_format: str | None,
    activation: str,
    gate: str | None,
    limit: float | None,
    alpha: float,
    beta: float,
    weight_on_input: bool,
    scale: float,
    batch_invariant: bool,
    out: Tensor,
) -> None:
    (tokens, top_k), (experts, hidden, _), routes = ids.shape, w2.shape, ids.numel()
    if tokens == 0:
        return
    function = formula(activation, gate, limit, alpha, beta)  # type: ignore[arg-type]
    before, after = (weights, None) if weight_on_input else (None, weights)
    routed = out if shared_w1 is None else x.new_empty(tokens, hidden)
    inner = x.new_empty(routes, w1.shape[1] // (2 if gate else 1))
    if x_format and inner_scale is None and parse(x_format).rows is None:
        inner.zero_()  # The rows of dropped routes are not written, and must not enter the scale.
    projection = functools.partial(Projection, batch_invariant=batch_invariant)
    up = projection(x, w1, inner, w1_bias, before, formula=function, divisor=top_k)
    down = projection(up.out, w2, routed, w2_bias, after, scale=scale)

    def encoded(job: Projection, scaling: Scaling, x_scale: Tensor | None) -> Projection:
        return job if weight_format is None else _quantize_input(job, weight_format, scaling, x_format, x_scale)

    up = encoded(up, Scaling(w1_scales, w1_zeros, w1_output_scales), x_scale)
    down_scaling = Scaling(w2_scales, w2_zeros, w2_output_scales)
    if not batch_invariant and experts_by_vectors(tokens, top_k, experts):
        vectors.project(up, vectors.Routing(ids, expert_map, terms=1))
        vectors.project(encoded(down, down_scaling, inner_scale), vectors.Routing(ids, expert_map, terms=top_k))
    else:
        size = blocks.sorted_block_size(up)
        sorted_routes = Blocks(*block_routes(ids, expert_map, experts=experts, block_size=size))
        down = down._replace(out=x.new_empty(routes, hidden))
        blocks.project(up, size, sorted_routes)
        blocks.project(encoded(down, down_scaling, inner_scale), size, sorted_routes)
        sum_routes(down.out.view(tokens, top_k, hidden), ids, expert_map, routed, experts=experts)

    if shared_w1 is not None and shared_w2 is not None:
        shared_up = projection(x, shared_w1[None], x.new_empty(tokens, shared_w2.shape[1]), formula=function)
        project_dense(shared_up)
        project_dense(projection(shared_up.out, shared_w2[None], out, addend=routed))


def _quantize_input(
    job: Projection, weight_format: str, scaling: Scaling, x_format: str | None, x_scale: Tensor | None
) -> Projection:
    """`job` on quantized weights, and on its input's codes if there is an `x_format`."""
    x, x_scaling = job.x, Scaling(None)
    if x_format is not None and x_scale is not None and parse(x_format).element.kind == "fp4":
        x, scales, _ = quantize(x, format=x_format, global_scale=x_scale[0])
        x_scaling = Scaling(scales, divisor=x_scale)
    elif x_format is not None:
        x, scales, _ = quantize(x, x_scale, format=x_format)
        x_scaling = Scaling(scales)
    return job._replace(x=x, quantization=Quantization.of(weight_format, x_format, x, scaling, x_scaling))
