"""The causal convolution, in NumPy."""

from typing import Literal

import numpy as np

from ..contracts import convolution as contract
from .activation import sigmoid
from .precision import Array, rounded, widened
from .sequences import sequences_of

__all__ = ["causal_conv"]


def causal_conv(
    x: Array,
    weight: Array,
    state: Array,
    slots: Array,
    *,
    bias: Array | None = None,
    activation: Literal["silu"] | None = "silu",
    query_starts: Array | None = None,
    has_state: Array | None = None,
    accepted: Array | None = None,
    out: Array | None = None,
) -> tuple[Array, Array]:
    """See `contracts.convolution.causal_conv`."""
    contract.causal_conv(**locals())
    sums, state = convolved(x, weight, bias, state, slots, query_starts, has_state, accepted)
    return rounded(sums * sigmoid(sums) if activation else sums, x.dtype), state


def convolved(
    x: Array,
    weight: Array,
    bias: Array | None,
    state: Array,
    slots: Array,
    query_starts: Array | None,
    has_state: Array | None,
    accepted: Array | None,
) -> tuple[Array, Array]:
    """The sums in float64, and the new state."""
    sums, new_state, history = np.zeros(x.shape), state.copy(), len(weight) - 1
    for number, rows, held, _ in sequences_of(len(x), state, slots, query_starts, has_state):
        first = 0 if accepted is None else int(accepted[number]) - 1
        if not 0 <= first <= len(held) - history:
            continue
        inputs = np.concatenate([held[first : first + history], widened(rounded(x[rows], state.dtype))])
        sums[rows] = sum(tap * inputs[j : j + len(rows)] for j, tap in enumerate(widened(weight)))
        sums[rows] += 0 if bias is None else widened(bias)
        kept = inputs[-history:] if accepted is None else inputs[1:][: len(held)]
        new_state[slots[number], : len(kept)] = kept
    return sums, new_state
