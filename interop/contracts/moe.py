"""The contract of the expert layer."""

from .activation import Activation, Gate, formula
from .checks import FLOATS, INDICES, Array, Results, dtype_name, expect, expect_number, output
from .matmul import expect_weights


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
) -> Results:
    """Run each token through its experts and sum the results: a whole mixture-of-experts layer after its router.

    An expert computes `activation(x @ w1.T + w1_bias) @ w2.T + w2_bias`. The result is `scale` times the weighted sum
    over a token's routes, plus the shared expert. Scratch memory is `tokens * top_k * (inner + hidden)` elements.

    Args:
        x: float `[tokens, hidden]`.
        w1: `[experts, 2 * inner, hidden]` in the dtype of `x`, or `[experts, inner, hidden]` without a gate. At most
            1024 experts.
        w2: `[experts, hidden, inner]` in the dtype of `x`.
        weights: float32 `[tokens, top_k]`, from the router.
        ids: int `[tokens, top_k]`. A route whose id names no expert here, as -1 does, adds exactly 0. A repeated id
            counts each time.
        w1_bias: float, shaped as the first two axes of `w1`.
        w2_bias: float `[experts, hidden]`.
        expert_map: int `[all experts]`, from an id to its place in `w1` and `w2`, or -1 for an expert held elsewhere.
        shared_w1: as one expert of `w1`, of any inner size, for an expert that takes every token with weight 1.
        shared_w2: as one expert of `w2`. It comes with `shared_w1`.
        activation: as in `gated_activation`, or as in `activate` without a gate.
        gate: which rows of `w1` make the gate: the "first" or "second" half, the even ones ("interleaved"), or None.
        limit: as in `gated_activation`.
        alpha: as in `gated_activation`.
        beta: as in `gated_activation`.
        weight_on_input: apply a route's weight before the activation, and not to the expert's result.
        scale: multiplies the routed experts' sum, and not the shared expert.
        out: overwritten with the result. It may be `x`.

    Returns:
        `[tokens, hidden]` in the dtype of `x`. Sums are float32. The activation's result is rounded to that dtype, and
        each expert's may be.
    """
    tokens, hidden = expect("x", x, ("tokens", "hidden"), FLOATS)
    dtype, parts = dtype_name(x), 1 if formula(activation, gate, limit, alpha, beta).gate is None else 2
    experts, _, inner = expect_weights("w2", w2, ("experts", hidden, "inner"), dtype)
    expect("w1", w1, (experts, parts * inner, hidden), (dtype,))
    _, top_k = expect("weights", weights, (tokens, "top_k"), ("float32",))
    if top_k == 0:
        raise ValueError(f"weights must have at least one route for each token, got shape {[tokens, top_k]}")
    expect("ids", ids, (tokens, top_k), INDICES)
    for name, bias, width in (("w1_bias", w1_bias, parts * inner), ("w2_bias", w2_bias, hidden)):
        if bias is not None:
            expect(name, bias, (experts, width), FLOATS)
    if expert_map is not None and expect("expert_map", expert_map, ("all experts",), INDICES) == (0,):
        raise ValueError("expert_map must not be empty")
    if (shared_w1 is None) != (shared_w2 is None):
        raise ValueError("shared_w1 and shared_w2 must be given together")
    if shared_w2 is not None:
        _, shared_inner = expect_weights("shared_w2", shared_w2, (hidden, "inner"), dtype)
        expect("shared_w1", shared_w1, (parts * shared_inner, hidden), (dtype,))
    expect_number("scale", scale)
    return (output(out, (tokens, hidden), dtype),)
