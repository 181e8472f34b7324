"""The contract of the expert layer."""

from ..formats import ELEMENTS, Format
from .activation import Activation, Gate, formula
from .checks import FLOATS, INDICES, Array, Results, dtype_name, expect, expect_number, output
from .matmul import expect_weights
from .quantized_products import expect_codes, expect_scales, product_formats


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
) -> Results:
    """Run each token through its experts and sum the results: a whole mixture-of-experts layer after its router.

    An expert computes `activation(x @ w1.T + w1_bias) @ w2.T + w2_bias`. The result is `scale` times the weighted sum
    over a token's routes, plus the shared expert. Scratch memory is `tokens * top_k * (inner + hidden)` elements.

    Args:
        x: float `[tokens, hidden]`.
        w1: `[experts, 2 * inner, hidden]` in the dtype of `x`, or `[experts, inner, hidden]` without a gate. At most
            1024 experts. With `weight_format`, its codes.
        w2: `[experts, hidden, inner]`, likewise.
        weights: float32 `[tokens, top_k]`, from the router.
        ids: int `[tokens, top_k]`. A route whose id names no expert here, as -1 does, adds exactly 0. A repeated id
            counts each time.
        w1_bias: float, shaped as the first two axes of `w1`.
        w2_bias: float `[experts, hidden]`.
        expert_map: int `[all experts]`, from an id to its place in `w1` and `w2`, or -1 for an expert held elsewhere.
        shared_w1: as one expert of `w1`, of any inner size, for an expert that takes every token with weight 1. It
            is never quantized: pass a quantized one as one more expert, with a route from every token.
        shared_w2: as one expert of `w2`. It comes with `shared_w1`.
        activation: as in `gated_activation`, or as in `activate` without a gate.
        gate: which rows of `w1` make the gate: the "first" or "second" half, the even ones ("interleaved"), or None.
        limit: as in `gated_activation`.
        alpha: as in `gated_activation`.
        beta: as in `gated_activation`.
        weight_on_input: apply a route's weight before the activation, and not to the expert's result.
        scale: multiplies the routed experts' sum, and not the shared expert.
        weight_format: that of both weights, as in `quantized_matmul`.
        w1_scales: as `weight_scales` there, with an axis for the experts.
        w2_scales: likewise.
        w1_zeros: as `weight_zeros` there.
        w2_zeros: likewise.
        w1_output_scales: float32 `[experts, outputs or 1]`, a further factor of the weights. For nvfp4, 1 over their
            global scale.
        w2_output_scales: likewise.
        x_format: as in `quantized_matmul`. Each product's input is quantized so first, which takes more launches. With
            a scale for the whole tensor that is not given, a token's result depends on its batch.
        x_scale: float32 `[1, 1]`, the scale of the first product's input if `x_format` is by "tensor". For nvfp4 it is
            the global scale, which divides, and is required.
        inner_scale: the same for the second product. It comes with `x_scale`.
        batch_invariant: as in `skinny_matmul`. An `x_format` by "tensor" then needs `x_scale`.
        out: overwritten with the result. It may be `x`.

    Returns:
        `[tokens, hidden]` in the dtype of `x`. Sums are float32. The activation's result is rounded to that dtype, and
        each expert's may be.
    """
    tokens, hidden = expect("x", x, ("tokens", "hidden"), FLOATS)
    dtype, parts = dtype_name(x), 1 if formula(activation, gate, limit, alpha, beta).gate is None else 2
    if weight_format is None:
        experts, _, inner = expect_weights("w2", w2, ("experts", hidden, "inner"), dtype)
        expect("w1", w1, (experts, parts * inner, hidden), (dtype,))
        others = (w1_scales, w2_scales, w1_zeros, w2_zeros, w1_output_scales, w2_output_scales, x_scale, inner_scale)
        if x_format is not None or any(array is not None for array in others):
            raise ValueError("scales, zero points and x_format need a weight_format")
    else:
        form, x_form = product_formats(weight_format, x_format)
        experts, _, width = expect_weights("w2", w2, ("experts", hidden, "inner"), form.element.dtype)
        inner = width * form.element.per_byte
        expect_codes("w1", w1, (experts, parts * inner, hidden), form)
        expect_scales("w1", w1_scales, w1_zeros, w1_output_scales, (experts, parts * inner, hidden), form)
        expect_scales("w2", w2_scales, w2_zeros, w2_output_scales, (experts, hidden, inner), form)
        _expect_input_scales(x_form, x_scale, inner_scale, hidden, inner)
        if batch_invariant and x_form and x_form.rows is None and x_scale is None:
            raise ValueError(f"batch_invariant needs x_scale with x_format {x_format!r}, whose scale follows the batch")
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


def _expect_input_scales(form: Format | None, x_scale: Array, inner_scale: Array, hidden: int, inner: int) -> None:
    if form and form.columns and (hidden % form.columns or inner % form.columns):
        raise ValueError(f"x_format's groups of {form.columns} must divide the widths {hidden} and {inner}")
    is_global = form is not None and form.element == ELEMENTS["nvfp4"]
    if is_global or x_scale is not None or inner_scale is not None:
        if not is_global and (form is None or form.rows is not None):
            raise ValueError("x_scale and inner_scale need an x_format that is by tensor, or nvfp4")
        expect("x_scale", x_scale, (1, 1), ("float32",))
        expect("inner_scale", inner_scale, (1, 1), ("float32",))


OPS = (fused_experts,)
