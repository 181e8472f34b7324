"""The activations around a recurrence, on float32 tiles. They are inlined into its kernels."""

import triton
import triton.language as tl

from ...interop import polynomials
from ...interop.contracts import delta_rule
from ..activation import LOG2_E, horner

_LOG1P_RATIO = tl.constexpr(polynomials.LOG1P_RATIO)
L2_EPS = tl.constexpr(delta_rule.L2_EPS)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """By the power of two that the hardware has."""
    return tl.exp2(x * LOG2_E)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    """The logistic function."""
    return 1 / (1 + tl.exp2(x * -LOG2_E))


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    """`x * sigmoid(x)`."""
    return x / (1 + tl.exp2(x * -LOG2_E))


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """`log(1 + exp(x))`. A slow decay needs it right to its own size, which a GPU's logarithm is not near 1."""
    small = tl.exp2(tl.abs(x) * -LOG2_E)
    return tl.maximum(x, 0.0) + small * horner(_LOG1P_RATIO, small)


@triton.jit
def l2_normalized(x: tl.tensor) -> tl.tensor:
    """At unit length along the last axis, whose padding must be 0."""
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) + L2_EPS)


@triton.jit
def log_decay(x: tl.tensor, a_log: tl.tensor, LOWER_BOUND: tl.constexpr) -> tl.tensor:
    """The delta rule's gate, from `x`, the raw one plus its bias."""
    return -exp(a_log) * softplus(x) if LOWER_BOUND is None else LOWER_BOUND * sigmoid(exp(a_log) * x)
