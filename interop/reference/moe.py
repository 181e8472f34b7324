"""The expert layer, in NumPy."""

import numpy as np

from ..contracts import moe as contract
from ..contracts.activation import Activation, Gate, formula
from ..formats import parse
from .activation import activated
from .matmul import linear
from .precision import Array, rounded, widened
from .quantization import quantize
from .quantized_products import Quantized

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
    """See `contracts.moe.fused_experts`."""
    contract.fused_experts(**locals())

    def activate(rows: Array) -> Array:
        return rounded(activated(formula(activation, gate, limit, alpha, beta), rows), x.dtype)

    x_form = None if x_format is None else parse(x_format)

    def matrix(expert: int, codes: Array, scales: Array | None, *others: Array | None) -> Array:
        if weight_format is None or scales is None:
            return codes[expert]
        return Quantized(codes, parse(weight_format), scales, *others).matrix(expert).values(x_form)

    routes = []
    for expert in range(len(w1)):
        its_ids = [expert] if expert_map is None else np.flatnonzero(expert_map == expert)
        tokens, choices = np.nonzero(np.isin(ids, its_ids))
        if len(tokens):
            routes.append((expert, tokens, choices, widened(weights[tokens, choices, None])))

    given, inner = _as_quantized(x, x_format, x_scale), None
    for expert, tokens, choices, weight in routes:
        up = matrix(expert, w1, w1_scales, w1_zeros, w1_output_scales)
        sums = linear(given[tokens], up, None if w1_bias is None else w1_bias[expert])
        rows = activate(sums * weight if weight_on_input else sums)
        inner = np.zeros((ids.size, rows.shape[1]), x.dtype) if inner is None else inner
        inner[tokens * ids.shape[1] + choices] = rows

    total, given = np.zeros(x.shape), x if inner is None else _as_quantized(inner, x_format, inner_scale)
    for expert, tokens, choices, weight in routes:
        down = matrix(expert, w2, w2_scales, w2_zeros, w2_output_scales)
        result = linear(given[tokens * ids.shape[1] + choices], down, None if w2_bias is None else w2_bias[expert])
        np.add.at(total, tokens, scale * (result if weight_on_input else weight * result))
    if shared_w1 is not None and shared_w2 is not None:
        total += linear(activate(linear(x, shared_w1)), shared_w2)
    return rounded(total, x.dtype)


def _as_quantized(x: Array, x_format: str | None, scale: Array | None) -> Array:
    """The values that `x` has once it is quantized."""
    if x_format is None:
        return x
    if parse(x_format).element.kind == "fp4":
        codes, scales, _ = quantize(x, format=x_format, global_scale=None if scale is None else scale[0])
        return Quantized(codes, parse(x_format), scales).values() / (1 if scale is None else scale)
    codes, scales, _ = quantize(x, scale, format=x_format)
    return Quantized(codes, parse(x_format), scales).values()
