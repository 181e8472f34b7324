"""Contracts of the activations."""

from typing import Literal, NamedTuple

from .checks import FLOATS, INDICES, Array, Results, dtype_name, expect, expect_choice, expect_number, output

type Activation = Literal["silu", "gelu", "gelu_tanh", "relu2", "fatrelu", "swiglustep", "situ"]
type Gate = Literal["first", "second", "interleaved"]

GATES = ("first", "second", "interleaved")
# The options that each activation applies to the gate, and those that it applies to `up`.
_OPTIONS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "silu": (("limit", "alpha"), ("limit", "beta")),
    "gelu": ((), ()),
    "gelu_tanh": ((), ()),
    "relu2": ((), ()),
    "fatrelu": (("limit",), ()),
    "swiglustep": (("limit",), ("limit",)),
    "situ": (("alpha",), ("limit",)),
}
ACTIVATIONS = tuple(_OPTIONS)


class Formula(NamedTuple):
    """An activation with its options, as `gated_activation` defines them. `gate` is None if there is no `up`."""

    activation: Activation
    gate: Gate | None
    limit: float | None
    alpha: float
    beta: float


def formula(activation: Activation, gate: Gate | None, limit: float | None, alpha: float, beta: float) -> Formula:
    """Check an activation's options."""
    expect_choice("activation", activation, ACTIVATIONS)
    if gate is not None:
        expect_choice("gate", gate, GATES)
    expect_number("alpha", alpha)
    expect_number("beta", beta)
    if limit is not None:
        expect_number("limit", limit)
        if limit < 0 and activation != "fatrelu":
            raise ValueError(f"limit must not be negative, got {limit}")
    elif activation in ("fatrelu", "swiglustep"):
        raise ValueError(f"{activation} needs a limit")

    on_gate, on_up = _OPTIONS[activation]
    for name, given in (("limit", limit is not None), ("alpha", alpha != 1), ("beta", beta != 0)):
        if given and name not in on_gate and (gate is None or name not in on_up):
            raise ValueError(f"{activation} takes no {name}{' without a gate' if name in on_up else ''}")
    if activation == "situ" and (alpha <= 0 or limit == 0):
        raise ValueError(f"situ's alpha and limit must be positive, got {alpha} and {limit}")
    return Formula(activation, gate, None if limit is None else float(limit), float(alpha), float(beta))


def gated_activation(
    x: Array,
    *,
    activation: Activation = "silu",
    gate: Gate = "first",
    limit: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    counts: Array | None = None,
    out: Array | None = None,
) -> Results:
    """Compute `f(g) * h(u)`, where each row of `x` holds the gate `g` and the values `u` that it lets through.

    | `activation` | `f(g)` | `h(u)` |
    | --- | --- | --- |
    | `silu` | `m * sigmoid(alpha * m)`, with `m = min(g, limit)` | `clip(u, -limit, limit) + beta` |
    | `gelu` | `g * (1 + erf(g / sqrt(2))) / 2` | `u` |
    | `gelu_tanh` | `g * (1 + tanh(sqrt(2 / pi) * (g + 0.044715 * g**3))) / 2` | `u` |
    | `relu2` | `max(g, 0)**2` | `u` |
    | `fatrelu` | `g` where `g > limit`, else 0 | `u` |
    | `swiglustep` | `min(g * sigmoid(g), limit)` | `clip(u, -limit, limit)` |
    | `situ` | `alpha * tanh(g / alpha) * sigmoid(g)` | `limit * tanh(u / limit)` |

    An option that the formula lacks is refused.

    Args:
        x: float `[..., 2 * width]`, with 1 to 4 axes.
        activation: a row of the table.
        gate: where `g` lies: in the `first` half of a row, in the `second`, or `interleaved`, in the even columns.
        limit: None bounds nothing. `fatrelu` and `swiglustep` need one.
        alpha: positive for `situ`.
        beta: added to `u`.
        counts: integer `[experts]`, for `x` of `[experts, capacity, 2 * width]`, or `[1]`, for `[capacity, 2 * width]`.
            Only that many of each expert's rows are read and written. The others keep what `out` held, and without
            `out` hold anything.
        out: overwritten with the result.

    Returns:
        `[..., width]` in the dtype of `x`, computed in float32 and rounded once.
    """
    shape = expect("x", x, None, FLOATS)
    if not 1 <= len(shape) <= 4 or shape[-1] % 2:
        raise ValueError(f"x must have 1 to 4 axes and an even width, got {list(shape)}")
    expect_choice("gate", gate, GATES)
    formula(activation, gate, limit, alpha, beta)
    _expect_counts(counts, shape)
    return (output(out, (*shape[:-1], shape[-1] // 2), dtype_name(x)),)


def activate(
    x: Array,
    *,
    activation: Activation = "silu",
    limit: float | None = None,
    alpha: float = 1.0,
    counts: Array | None = None,
    out: Array | None = None,
) -> Results:
    """Compute `f(x)`, for any `f` of `gated_activation`.

    Args:
        x: float `[..., width]`, with 1 to 4 axes.
        activation: names `f`. The quick form of GELU is `silu` with an `alpha` of 1.702.
        limit: as in `f`.
        alpha: as in `f`.
        counts: as in `gated_activation`.
        out: overwritten with the result. It may be `x`.

    Returns:
        The shape and dtype of `x`, computed in float32 and rounded once.
    """
    shape = expect("x", x, None, FLOATS)
    if not 1 <= len(shape) <= 4:
        raise ValueError(f"x must have 1 to 4 axes, got {list(shape)}")
    formula(activation, None, limit, alpha, 0.0)
    _expect_counts(counts, shape)
    return (output(out, shape, dtype_name(x)),)


def _expect_counts(counts: Array | None, shape: tuple[int, ...]) -> None:
    if counts is None:
        return
    if len(shape) not in (2, 3):
        raise ValueError(f"x must have 2 or 3 axes to go with counts, got {list(shape)}")
    expect("counts", counts, (shape[0] if len(shape) == 3 else 1,), INDICES)


OPS = (gated_activation, activate)
