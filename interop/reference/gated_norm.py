"""The gated norm, in NumPy."""

from ..contracts import gated_norm as contract
from ..contracts.gated_norm import GateActivation
from .activation import sigmoid
from .norm import unit_rms
from .precision import Array, rounded, widened

__all__ = ["gated_rms_norm"]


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
) -> Array:
    """See `contracts.gated_norm.gated_rms_norm`."""
    contract.gated_rms_norm(**locals())
    factor = 1 if gate is None else sigmoid(widened(gate)) * (widened(gate) if activation == "silu" else 1)
    before, after = (factor, 1) if gate_first else (1, factor)
    normed = unit_rms((widened(x) * before).reshape(-1, group_size or x.shape[-1]), eps).reshape(x.shape)
    return rounded((normed * widened(weight) + (0 if bias is None else widened(bias))) * after, x.dtype)
