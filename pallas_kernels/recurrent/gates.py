"""The activations around a recurrence, on float32 tiles. They are inlined into its kernels."""

import jax.numpy as jnp
from jax import Array, lax

from ...interop.contracts.delta_rule import L2_EPS
from ...interop.polynomials import LOG1P_RATIO, LOG2_E
from ..activation import horner
from ..targets.base import spread


def exp(x: Array) -> Array:
    """By the power of two that the hardware has."""
    return jnp.exp2(x * LOG2_E)


def sigmoid(x: Array) -> Array:
    """The logistic function."""
    return 1 / (1 + jnp.exp2(x * -LOG2_E))


def silu(x: Array) -> Array:
    """`x * sigmoid(x)`."""
    return x / (1 + jnp.exp2(x * -LOG2_E))


def softplus(x: Array) -> Array:
    """`log(1 + exp(x))`. A slow decay needs it right to its own size, which a GPU's logarithm is not near 1."""
    small = jnp.exp2(jnp.abs(x) * -LOG2_E)
    return jnp.maximum(x, 0) + small * horner(LOG1P_RATIO, small)


def l2_normalized(x: Array) -> Array:
    """Each row at unit length."""
    return x * spread(lax.rsqrt(jnp.sum(x * x, 1) + L2_EPS), x)


def log_decay(x: Array, a_log: Array, lower_bound: float | None) -> Array:
    """The delta rule's gate, from `x`, the raw one plus its bias."""
    return -exp(a_log) * softplus(x) if lower_bound is None else lower_bound * sigmoid(exp(a_log) * x)
