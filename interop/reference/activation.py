"""The activations, in NumPy."""

import numpy as np

from ..contracts import activation as contract
from ..contracts.activation import Activation
from .precision import Array, rounded, widened


def gated_activation(x: Array, *, activation: Activation = "silu", out: Array | None = None) -> Array:
    """See `contracts.activation.gated_activation`."""
    contract.gated_activation(x, activation=activation, out=out)
    gate, up = np.split(widened(x), 2, axis=-1)
    with np.errstate(over="ignore", invalid="ignore"):
        return rounded(_FUNCTIONS[activation](gate) * up, x.dtype)


def _silu(x: Array) -> Array:
    return x / (1 + np.exp(-x))


_FUNCTIONS = {"silu": _silu}
