"""The delta rule and its gates, in NumPy."""

import numpy as np

from ..contracts import delta_rule as contract
from ..contracts.delta_rule import L2_EPS, Heads
from ..contracts.gated_norm import GateActivation
from .activation import sigmoid
from .convolution import convolved
from .gated_norm import gated_rms_norm
from .precision import Array, rounded, widened
from .sequences import sequences_of

__all__ = ["delta_gates", "delta_step"]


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
) -> tuple[Array, Array]:
    """See `contracts.delta_rule.delta_gates`."""
    contract.delta_gates(**locals())
    gate, beta = activated_gates(gate, beta, a_log, gate_bias, lower_bound, sharpness, threshold)
    return rounded(gate, np.float32), rounded(beta_scale * beta, np.float32 if out_beta is None else out_beta.dtype)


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
) -> tuple[Array, Array, Array | None]:
    """See `contracts.delta_rule.delta_step`."""
    contract.delta_step(**locals())
    heads, dtype, slots = Heads.of(q, state), q.dtype, np.where(slots < first_slot, -1, slots)
    if conv_weight is not None and conv_state is not None:
        conv_slots = slots
        if accepted is not None:
            slots = np.where((slots[:, :1] >= 0) & (slots[:, :1] < len(state)), slots, -1)
            running = [each.number for each in sequences_of(len(q), state, slots, query_starts, has_state, accepted)]
            conv_slots = np.where(np.isin(np.arange(len(slots)), running), slots[:, 0], -1)
        taps = conv_weight.reshape(len(conv_weight), -1)
        sums, conv_state = convolved(q, taps, conv_bias, conv_state, conv_slots, query_starts, has_state, accepted)
        q = sums * sigmoid(sums)
    q, k, v = by_value_head(heads, q, k, v, normalize)
    gate, beta = activated_gates(gate, beta, a_log, gate_bias, lower_bound)

    results, new_state, live = np.zeros(v.shape), state.copy(), np.zeros(len(v), bool)
    for _, rows, held, targets in sequences_of(len(q), state, slots, query_starts, has_state, accepted):
        live[rows] = True
        for row in rows:
            results[row], held = advance(held, q[row], k[row], v[row], gate[row], beta_scale * beta[row])
            if row in targets:
                new_state[targets[row]] = rounded(held, state.dtype)
    results = rounded(results * (heads.key_size**-0.5 if scale is None else scale), dtype)
    if norm_gate is not None and norm_weight is not None:
        results[live] = gated_rms_norm(
            results[live], norm_gate[live], norm_weight, eps=norm_eps, activation=norm_activation
        )
    return results, new_state, conv_state


def advance(state: Array, q: Array, k: Array, v: Array, gate: Array, beta: Array) -> tuple[Array, Array]:
    """One token of all value heads: the result before its scale, and the next state."""
    state = state * np.exp(gate).reshape(len(state), 1, -1)
    correction = beta.reshape(len(state), -1) * (v - np.einsum("hvk,hk->hv", state, k))
    state = state + correction[:, :, None] * k[:, None, :]
    return np.einsum("hvk,hk->hv", state, q), state


def by_value_head(
    heads: Heads, q: Array, k: Array | None, v: Array | None, normalize: bool
) -> tuple[Array, Array, Array]:
    """Queries, keys and values, packed or not, as float64 `[tokens, value_heads, size]`."""
    if k is None or v is None:
        q, k, v = np.split(q, np.cumsum(heads.widths[:2]), 1)
    q, k = (widened(x).reshape(len(x), heads.key_heads, heads.key_size).repeat(heads.group, 1) for x in (q, k))
    if normalize:
        q, k = (x / np.sqrt(np.sum(x * x, 2, keepdims=True) + L2_EPS) for x in (q, k))
    return q, k, widened(v).reshape(len(v), heads.value_heads, heads.value_size)


def activated_gates(
    gate: Array,
    beta: Array,
    a_log: Array | None,
    gate_bias: Array | None,
    lower_bound: float | None,
    sharpness: float = 1.0,
    threshold: float = 20.0,
) -> tuple[Array, Array]:
    """The decay's logarithm and `beta`, in float64. Without `a_log`, they are activated already."""
    gate, beta = widened(gate), widened(beta)
    if a_log is None:
        return gate, beta
    x = gate if gate_bias is None else gate + widened(gate_bias)
    rate = np.exp(widened(a_log)).reshape(-1, *[1] * (gate.ndim - 2))
    if lower_bound is not None:
        return lower_bound * sigmoid(rate * x), sigmoid(beta)
    with np.errstate(invalid="ignore"):
        return -rate * np.where(sharpness * x > threshold, x, np.logaddexp(0, sharpness * x) / sharpness), sigmoid(beta)
