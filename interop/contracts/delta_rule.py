"""The contracts of the delta rule's gates and of its stepwise form, and the checks that its chunked form shares."""

from typing import NamedTuple

from .checks import (
    FLOATS,
    Array,
    Results,
    dtype_name,
    expect,
    expect_choice,
    expect_count,
    expect_number,
    output,
    updated,
)
from .convolution import expect_history
from .gated_norm import GATE_ACTIVATIONS, GateActivation
from .sequences import expect_sequences

# Added to the sum of squares when queries and keys are normalized.
L2_EPS = 1e-6


class Heads(NamedTuple):
    """The sizes of a call. Value head `j` uses key head `j // group`."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int

    @staticmethod
    def of(q: Array, state: Array) -> "Heads":
        """From the queries, packed or not, and a state `[slots, value_heads, value_size, key_size]`."""
        _, value_heads, value_size, key_size = state.shape
        key_heads = q.shape[1] if len(q.shape) == 3 else (q.shape[1] - value_heads * value_size) // (2 * key_size)
        return Heads(key_heads, value_heads, key_size, value_size)

    @property
    def group(self) -> int:
        """How many value heads share a key head."""
        return self.value_heads // self.key_heads

    @property
    def widths(self) -> tuple[int, int, int]:
        """The columns that queries, keys and values take in a packed row, in that order."""
        return self.key_heads * self.key_size, self.key_heads * self.key_size, self.value_heads * self.value_size


def delta_gates(
    gate: Array,
    beta: Array,
    a_log: Array,
    *,
    gate_bias: Array | None = None,
    lower_bound: float | None = None,
    beta_scale: float = 1.0,
    sharpness: float = 1.0,
    threshold: float = 20.0,
    out: Array | None = None,
    out_beta: Array | None = None,
) -> Results:
    """Activate the delta rule's two gates. Given `a_log`, the recurrences do this themselves.

    With `x = gate + gate_bias`, the logarithm of the decay is `-exp(a_log) * softplus(x)`.

    Args:
        gate: float `[tokens, value_heads]`, or `[tokens, value_heads, key_size]` as in Kimi delta attention.
        beta: any float dtype, `[tokens, value_heads]`.
        a_log: any float dtype, `[value_heads]`.
        gate_bias: any float dtype, with the shape of one token's `gate`.
        lower_bound: a negative number. With it, the logarithm is `lower_bound * sigmoid(exp(a_log) * x)`.
        beta_scale: multiplies the sigmoid of `beta`.
        sharpness: the softplus is `log(1 + exp(sharpness * x)) / sharpness`.
        threshold: where `sharpness * x` is above it, the softplus is `x`.
        out: overwritten with the first result.
        out_beta: any float dtype, overwritten with the second.

    Returns:
        `(log_decay, beta_scale * sigmoid(beta))`, with the shapes of `gate` and `beta`, in float32.
    """
    tokens, value_heads = expect("beta", beta, ("tokens", "value_heads"), FLOATS)
    shape = expect("gate", gate, None, FLOATS)
    expect("a_log", a_log, (value_heads,), FLOATS)
    expect_gates(tokens, value_heads, shape[-1] if len(shape) == 3 else 1, gate, beta, a_log, gate_bias, lower_bound)
    if 0 in shape[1:]:
        raise ValueError(f"gate must have at least one element for each token, got shape {list(shape)}")
    expect_number("beta_scale", beta_scale)
    expect_number("threshold", threshold)
    expect_number("sharpness", sharpness)
    if sharpness <= 0:
        raise ValueError(f"sharpness must be positive, got {sharpness}")
    if out_beta is not None:
        expect("out_beta", out_beta, None, FLOATS)
    beta_dtype = "float32" if out_beta is None else dtype_name(out_beta)
    return output(out, shape, "float32"), output(out_beta, (tokens, value_heads), beta_dtype, "out_beta")


def delta_step(
    q: Array,
    k: Array | None,
    v: Array | None,
    gate: Array,
    beta: Array,
    state: Array,
    slots: Array,
    *,
    a_log: Array | None = None,
    gate_bias: Array | None = None,
    lower_bound: float | None = None,
    beta_scale: float = 1.0,
    normalize: bool = False,
    scale: float | None = None,
    query_starts: Array | None = None,
    has_state: Array | None = None,
    accepted: Array | None = None,
    first_slot: int = 0,
    conv_weight: Array | None = None,
    conv_bias: Array | None = None,
    conv_state: Array | None = None,
    norm_gate: Array | None = None,
    norm_weight: Array | None = None,
    norm_activation: GateActivation = "silu",
    norm_eps: float = 1e-6,
    out: Array | None = None,
) -> Results:
    """Run the gated delta rule, or Kimi delta attention, one token after another. It is for decode and speculation.

    For each token and value head, the state `S` decays to `S * exp(gate)`, then gains `outer(beta * (v - S @ k), k)`,
    and the result is `scale * S @ q`. The convolution before that and the gated norm after it may run in the same op.

    Args:
        q: float `[tokens, key_heads, key_size]`. Or `[tokens, channels]`, packed: all queries, all keys, all values.
        k: like `q`, or None if that is packed.
        v: `[tokens, value_heads, value_size]` in the dtype of `q`, or None if that is packed. Runs of value heads share
            a key head.
        gate: any float dtype, `[tokens, value_heads]` or `[tokens, value_heads, key_size]`: the decay's logarithm.
        beta: any float dtype, `[tokens, value_heads]` or `[tokens, value_heads, value_size]`.
        state: any float dtype, `[slots, value_heads, value_size, key_size]`. It is overwritten.
        slots: int32 `[sequences]`. A sequence whose slot is outside the state touches none, and its rows give 0.
        a_log: any float dtype, `[value_heads]`. With it, `gate` and `beta` are first activated as by `delta_gates`.
        gate_bias: as in `delta_gates`.
        lower_bound: as in `delta_gates`.
        beta_scale: multiplies the activated `beta`.
        normalize: divide each head of `q` and `k` by `sqrt(sum of squares + 1e-6)`.
        scale: `key_size ** -0.5` by default.
        query_starts: int32 `[sequences + 1]`, each sequence's first row. Rows from the last entry on give 0. Without
            it, the rows are split evenly.
        has_state: bool or int32 `[sequences]`. Where it is false or 0, both states start from zeros.
        accepted: int32 `[sequences]`, for speculation: how many tokens of the previous step were kept, from 1. `slots`
            is then `[sequences, columns]`. The start is read from column `accepted - 1`, and the state after token `t`
            goes to column `t`, if that names a slot.
        first_slot: the slots below it count as outside the state, for an engine that pads with slot 0.
        conv_weight: any float dtype, `[taps, channels]` or `[taps, 3, channels / 3]`. With it, a packed `q` first goes
            through `causal_conv` and its silu, and is not rounded afterwards.
        conv_bias: any float dtype, `[channels]`.
        conv_state: the state of `causal_conv`, with as many slots as `state`. It is overwritten. In speculation, a
            sequence's one wide slot is in column 0 of `slots`, and needs `taps - 2 + columns` columns.
        norm_gate: any float dtype, `[tokens, value_heads, value_size]`. With it, each head of the rounded result goes
            through `gated_rms_norm`.
        norm_weight: any float dtype, `[value_size]`.
        norm_activation: "silu" or "sigmoid".
        norm_eps: added to the mean square.
        out: overwritten with the result.

    Returns:
        `(out, state, conv_state)`, the last None without a convolution. `out` is `[tokens, value_heads, value_size]`
        in the dtype of `q`. The running state is float32, and only its stored copies are rounded.
    """
    heads, tokens = expect_heads(q, k, v, state), q.shape[0]
    expect_gates(tokens, heads.value_heads, heads.key_size, gate, beta, a_log, gate_bias, lower_bound, heads.value_size)
    expect_number("beta_scale", beta_scale)
    if scale is not None:
        expect_number("scale", scale)
    expect_sequences(tokens, slots, query_starts, has_state, accepted)
    expect_count("first_slot", first_slot)
    _expect_convolution(q, state, conv_weight, conv_bias, conv_state, 0 if accepted is None else slots.shape[1] - 1)
    shape = (tokens, heads.value_heads, heads.value_size)
    if (norm_gate is None) != (norm_weight is None):
        raise ValueError("norm_gate and norm_weight must be given together")
    if norm_gate is not None:
        expect("norm_gate", norm_gate, shape, FLOATS)
        expect("norm_weight", norm_weight, shape[2:], FLOATS)
    expect_choice("norm_activation", norm_activation, GATE_ACTIVATIONS)
    expect_number("norm_eps", norm_eps, minimum=0)
    history = None if conv_state is None else updated("conv_state", conv_state)
    return output(out, shape, dtype_name(q)), updated("state", state), history


def expect_heads(q: Array, k: Array | None, v: Array | None, state: Array) -> Heads:
    """Check the queries, keys and values, packed or not, against the state."""
    shape = expect("state", state, ("slots", "value_heads", "value_size", "key_size"), FLOATS)
    if 0 in shape:
        raise ValueError(f"state must not be empty, got shape {list(shape)}")
    _, value_heads, value_size, key_size = shape
    if (k is None) != (v is None):
        raise ValueError("k and v must both be given, or both be None if q is packed")
    if k is None:
        _, channels = expect("q", q, ("tokens", "channels"), FLOATS)
        if channels <= value_heads * value_size or sum(Heads.of(q, state).widths) != channels:
            layout = f"2 * key_heads * {key_size} + {value_heads * value_size}"
            raise ValueError(f"a packed q must have {layout} channels, got {channels}")
    else:
        tokens, key_heads, _ = expect("q", q, ("tokens", "key_heads", key_size), FLOATS)
        expect("k", k, (tokens, key_heads, key_size), (dtype_name(q),))
        expect("v", v, (tokens, value_heads, value_size), (dtype_name(q),))
    heads = Heads.of(q, state)
    if heads.key_heads == 0 or value_heads % heads.key_heads:
        raise ValueError(f"the heads of q must divide the {value_heads} value heads, got {heads.key_heads}")
    return heads


def expect_gates(
    tokens: int,
    value_heads: int,
    key_size: int,
    gate: Array,
    beta: Array,
    a_log: Array | None,
    gate_bias: Array | None,
    lower_bound: float | None,
    value_size: int | None = None,
) -> None:
    """Check both gates and what activates them. With `value_size`, `beta` may have an element for each value."""
    by_key = len(expect("gate", gate, None, FLOATS)) > 2
    shape = expect("gate", gate, (tokens, value_heads, key_size) if by_key else (tokens, value_heads), FLOATS)
    by_value = (value_size,) if value_size and len(expect("beta", beta, None, FLOATS)) > 2 else ()
    expect("beta", beta, (tokens, value_heads, *by_value), FLOATS)
    if a_log is not None:
        expect("a_log", a_log, (value_heads,), FLOATS)
    elif gate_bias is not None or lower_bound is not None:
        raise ValueError("gate_bias and lower_bound need a_log")
    if gate_bias is not None:
        expect("gate_bias", gate_bias, shape[1:], FLOATS)
    if lower_bound is not None:
        expect_number("lower_bound", lower_bound)
        if lower_bound >= 0:
            raise ValueError(f"lower_bound must be negative, got {lower_bound}")


def expect_taps(weight: Array, heads: Heads) -> int:
    """Check the weight of a convolution over packed rows, and return how many taps it has."""
    key_width, _, value_width = heads.widths
    in_parts = len(expect("conv_weight", weight, None, FLOATS)) == 3 and key_width == value_width
    return expect("conv_weight", weight, ("taps", 3, key_width) if in_parts else ("taps", sum(heads.widths)), FLOATS)[0]


def _expect_convolution(
    q: Array, state: Array, weight: Array | None, bias: Array | None, conv_state: Array | None, drafts: int
) -> None:
    if weight is None and bias is None and conv_state is None:
        return
    if weight is None or conv_state is None or len(q.shape) != 2:
        raise ValueError("a convolution needs conv_weight, conv_state and a packed q")
    channels, taps = q.shape[1], expect_taps(weight, Heads.of(q, state))
    expect("conv_state", conv_state, (state.shape[0], "columns", channels), FLOATS)
    expect_history("conv_weight", taps, "conv_state", conv_state, channels, drafts)
    if bias is not None:
        expect("conv_bias", bias, (channels,), FLOATS)


OPS = (delta_gates, delta_step)
