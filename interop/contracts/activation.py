"""Contracts of the activations."""

from typing import Literal

from .checks import FLOATS, Array, Results, dtype_name, expect, expect_choice, output

type Activation = Literal["silu"]

ACTIVATIONS = ("silu",)


def gated_activation(x: Array, *, activation: Activation = "silu", out: Array | None = None) -> Results:
    """Compute `activation(gate) * up`, where `gate` and `up` are the two halves of each row.

    Args:
        x: float `[..., 2 * width]`, with 1 to 4 axes and the gate first.
        activation: the function applied to the gate.
        out: overwritten with the result.

    Returns:
        `[..., width]` in the dtype of `x`, computed in float32 and rounded once.
    """
    shape = expect("x", x, None, FLOATS)
    if not 1 <= len(shape) <= 4 or shape[-1] % 2:
        raise ValueError(f"x must have 1 to 4 axes and an even width, got {list(shape)}")
    expect_choice("activation", activation, ACTIVATIONS)
    return (output(out, (*shape[:-1], shape[-1] // 2), dtype_name(x)),)
