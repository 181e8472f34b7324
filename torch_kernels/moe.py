"""The expert layer: two products, with the activation inside the first."""

from torch import Tensor

from ..interop.contracts import moe as contracts
from ..interop.contracts.activation import Activation, Gate, formula
from ..interop.matmul_plan import experts_by_vectors
from .matmul import blocks, project_dense, vectors
from .matmul.projection import Projection
from .rows import sum_routes
from .runtime import allocate, torch_op
from .sorting import block_routes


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
        out=out,
    )
    out = allocate(total, out, x)
    arrays = (x, w1, w2, weights, ids, w1_bias, w2_bias, expert_map, shared_w1, shared_w2)
    _fused_experts(*arrays, activation, gate, limit, alpha, beta, bool(weight_on_input), scale, out)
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
    activation: str,
    gate: str | None,
    limit: float | None,
    alpha: float,
    beta: float,
    weight_on_input: bool,
    scale: float,
    out: Tensor,
) -> None:
    (tokens, top_k), (experts, hidden, inner), routes = ids.shape, w2.shape, ids.numel()
    if tokens == 0:
        return
    function = formula(activation, gate, limit, alpha, beta)  # type: ignore[arg-type]
    before, after = (weights, None) if weight_on_input else (None, weights)
    routed = out if shared_w1 is None else x.new_empty(tokens, hidden)
    up = Projection(x, w1, x.new_empty(routes, inner), w1_bias, before, formula=function, divisor=top_k)
    down = Projection(up.out, w2, routed, w2_bias, after, scale=scale)

    if experts_by_vectors(tokens, top_k, experts):
        vectors.project(up, vectors.Routing(ids, expert_map, terms=1))
        vectors.project(down, vectors.Routing(ids, expert_map, terms=top_k))
    else:
        size = blocks.sorted_block_size(up)
        sorted_routes = blocks.Blocks(*block_routes(ids, expert_map, experts=experts, block_size=size))
        down = down._replace(out=x.new_empty(routes, hidden))
        blocks.project(up, size, sorted_routes)
        blocks.project(down, size, sorted_routes)
        sum_routes(down.out.view(tokens, top_k, hidden), ids, expert_map, routed, experts=experts)

    if shared_w1 is not None and shared_w2 is not None:
        shared_up = Projection(x, shared_w1[None], x.new_empty(tokens, shared_w2.shape[1]), formula=function)
        project_dense(shared_up)
        project_dense(Projection(shared_up.out, shared_w2[None], out, addend=routed))
