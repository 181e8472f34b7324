"""The expert layer: two products, with the activation inside the first."""

from jax import Array, ShapeDtypeStruct

from ..interop.contracts import moe as contracts
from ..interop.contracts.activation import Activation, Formula, Gate, formula
from ..interop.matmul_plan import experts_by_vectors
from . import rows, sorting
from .matmul import block_size, project_blocks, project_dense, vectors
from .matmul.projection import Blocks, Projection
from .targets import dispatch
from .targets.base import Target, output_buffer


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
    out: Array | None = None,
) -> Array:
    """Sum the experts' results for float `[tokens, hidden]`, by routes `[tokens, top_k]`. Overwrites only `out`."""
    results = contracts.fused_experts(**locals())
    return dispatch(
        _fused_experts,
        results,
        *(x, w1, w2, weights, ids, w1_bias, w2_bias, expert_map, shared_w1, shared_w2, out),
        formula=formula(activation, gate, limit, alpha, beta),
        weight_on_input=bool(weight_on_input),
        scale=float(scale),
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
    *,
    formula: Formula,
    weight_on_input: bool,
    scale: float,
) -> Array:
    (tokens, top_k), (experts, hidden, inner), routes = ids.shape, w2.shape, ids.size
    if tokens == 0:
        return x

    def scratch(count: int, width: int) -> ShapeDtypeStruct:
        return ShapeDtypeStruct((count, width), x.dtype)

    before, after = (weights, None) if weight_on_input else (None, weights)
    up = Projection(x, w1, scratch(routes, inner), w1_bias, before, formula=formula, divisor=top_k)
    down = Projection(up.out, w2, scratch(routes, hidden), w2_bias, after, scale=scale)
    routed_out = out if shared_w1 is None else None

    if target.is_gpu and experts_by_vectors(tokens, top_k, experts):
        activated = vectors.project(target, up, vectors.Routing(ids, expert_map, terms=1))
        down = down._replace(x=activated, out=output_buffer(routed_out, x.shape, x.dtype))
        routed = vectors.project(target, down, vectors.Routing(ids, expert_map, terms=top_k))
    else:
        size = block_size(target, routes, up, down)
        blocks = Blocks(size, *sorting.block_routes(target, ids, expert_map, experts=experts, block_size=size))
        results = project_blocks(target, down._replace(x=project_blocks(target, up, blocks)), blocks)
        routed = rows.sum_routes(
            target, results.reshape(tokens, top_k, hidden), ids, expert_map, routed_out, experts=experts
        )

    if shared_w1 is None or shared_w2 is None:
        return routed
    shared_up = Projection(x, shared_w1[None], scratch(tokens, shared_w2.shape[1]), formula=formula)
    activated = project_dense(target, shared_up)
    return project_dense(
        target, Projection(activated, shared_w2[None], output_buffer(out, x.shape, x.dtype), addend=routed)
    )
