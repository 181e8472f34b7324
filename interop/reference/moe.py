"""The expert layer, in NumPy."""

import numpy as np

from ..contracts import moe as contract
from ..contracts.activation import Activation, Gate, formula
from .activation import activated
from .matmul import linear
from .precision import Array, rounded, widened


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
    """See `contracts.moe.fused_experts`."""
    contract.fused_experts(**locals())

    def activate(rows: Array) -> Array:
        return rounded(activated(formula(activation, gate, limit, alpha, beta), rows), x.dtype)

    total = np.zeros(x.shape)
    for expert in range(len(w1)):
        its_ids = [expert] if expert_map is None else np.flatnonzero(expert_map == expert)
        tokens, choices = np.nonzero(np.isin(ids, its_ids))
        if len(tokens):
            weight = widened(weights[tokens, choices, None])
            before, after = (weight, 1) if weight_on_input else (1, weight)
            inner = activate(before * linear(x[tokens], w1[expert], None if w1_bias is None else w1_bias[expert]))
            result = linear(inner, w2[expert], None if w2_bias is None else w2_bias[expert])
            np.add.at(total, tokens, scale * after * result)
    if shared_w1 is not None and shared_w2 is not None:
        total += linear(activate(linear(x, shared_w1)), shared_w2)
    return rounded(total, x.dtype)
