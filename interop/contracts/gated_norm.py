"""The contract of the gated norm that follows a recurrence."""

from typing import Literal

from .checks import FLOATS, Array, Results, dtype_name, expect, expect_choice, expect_count, expect_number, output

type GateActivation = Literal["silu", "sigmoid"]

GATE_ACTIVATIONS = ("silu", "sigmoid")


def gated_rms_norm(
    x: Array,
    gate: Array | None,
    weight: Array,
    *,
    bias: Array | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    activation: GateActivation = "silu",
    gate_first: bool = False,
    out: Array | None = None,
) -> Results:
    """`(rms_norm(x) * weight + bias) * activation(gate)`, as after the delta rule, or with the gate first.

    Args:
        x: float `[..., width]`, with 1 to 4 axes.
        gate: any float dtype, with the shape of `x`. None gates nothing.
        weight: any float dtype, `[width]`.
        bias: any float dtype, `[width]`.
        eps: added to the mean square.
        group_size: how many adjacent columns share a mean square. It must divide the width, which is its default.
        activation: "silu" or "sigmoid".
        gate_first: compute `rms_norm(x * activation(gate)) * weight + bias`, as Mamba-2 does.
        out: overwritten with the result. It may be `x`.

    Returns:
        An array like `x`, computed in float32 and rounded once.
    """
    shape = expect("x", x, None, FLOATS)
    if not 1 <= len(shape) <= 4 or shape[-1] == 0:
        raise ValueError(f"x must have 1 to 4 axes and at least one column, got shape {list(shape)}")
    if gate is not None:
        expect("gate", gate, shape, FLOATS)
    expect("weight", weight, shape[-1:], FLOATS)
    if bias is not None:
        expect("bias", bias, shape[-1:], FLOATS)
    expect_number("eps", eps, minimum=0)
    if group_size is not None:
        expect_count("group_size", group_size)
        if group_size == 0 or shape[-1] % group_size:
            raise ValueError(f"group_size must divide the width, {shape[-1]}, got {group_size}")
    expect_choice("activation", activation, GATE_ACTIVATIONS)
    return (output(out, shape, dtype_name(x)),)


OPS = (gated_rms_norm,)
