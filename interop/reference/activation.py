"""The activations, in NumPy."""

import math

import numpy as np

from ..contracts import activation as contract
from ..contracts.activation import Activation, Formula, Gate
from .precision import Array, rounded, widened

__all__ = ["activate", "gated_activation"]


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
) -> Array:
    """See `contracts.activation.gated_activation`."""
    contract.gated_activation(**locals())
    return _counted(rounded(activated(Formula(activation, gate, limit, alpha, beta), x), x.dtype), counts, out)


def activate(
    x: Array,
    *,
    activation: Activation = "silu",
    limit: float | None = None,
    alpha: float = 1.0,
    counts: Array | None = None,
    out: Array | None = None,
) -> Array:
    """See `contracts.activation.activate`."""
    contract.activate(**locals())
    return _counted(rounded(activated(Formula(activation, None, limit, alpha, 0.0), x), x.dtype), counts, out)


def activated(formula: Formula, rows: Array) -> Array:
    """The formula in float64, on rows whose last axis is split as `formula.gate` says."""
    with np.errstate(over="ignore", invalid="ignore"):
        rows = widened(rows)
        match formula.gate:
            case None:
                return _of_gate(formula, rows)
            case "first":
                gate, up = np.split(rows, 2, axis=-1)
            case "second":
                up, gate = np.split(rows, 2, axis=-1)
            case "interleaved":
                gate, up = rows[..., 0::2], rows[..., 1::2]
        return _of_gate(formula, gate) * _of_up(formula, up)


def sigmoid(x: Array) -> Array:
    """The logistic function."""
    with np.errstate(over="ignore"):
        share: Array = 1 / (1 + np.exp(-x))
    return share


def _of_gate(formula: Formula, gate: Array) -> Array:
    limit = np.inf if formula.limit is None else formula.limit
    match formula.activation:
        case "silu":
            return np.minimum(gate, limit) * sigmoid(formula.alpha * np.minimum(gate, limit))
        case "gelu":
            return gate * np.vectorize(math.erfc, otypes=[float])(-gate / math.sqrt(2)) / 2
        case "gelu_tanh":
            # (1 + tanh(z)) / 2 is sigmoid(2 * z), which does not cancel below zero.
            return gate * sigmoid(2 * math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3))
        case "relu2":
            return np.maximum(gate, 0) ** 2
        case "fatrelu":
            return np.where(gate > np.float32(limit), gate, 0)
        case "swiglustep":
            return np.minimum(gate * sigmoid(gate), limit)
        case "situ":
            return formula.alpha * np.tanh(gate / formula.alpha) * sigmoid(gate)


def _of_up(formula: Formula, up: Array) -> Array:
    if formula.limit is None or formula.activation == "fatrelu":
        return up + formula.beta
    if formula.activation == "situ":
        return formula.limit * np.tanh(up / formula.limit)
    return np.clip(up, -formula.limit, formula.limit) + formula.beta


def _counted(result: Array, counts: Array | None, out: Array | None) -> Array:
    if counts is None:
        return result
    counted = (np.arange(result.shape[-2]) < counts[:, None]).reshape(*result.shape[:-1], 1)
    return np.where(counted, result, np.full_like(result, np.nan) if out is None else out)
