"""The dual norm, in NumPy."""

from ..contracts import dual_norm as contract
from .norm import rms_norm
from .precision import Array
from .quantization import quantize

__all__ = ["dual_rms_norm"]


def dual_rms_norm(
    x: Array,
    first_weight: Array,
    second_weight: Array,
    *,
    second: Array | None = None,
    eps: float = 1e-6,
    second_eps: float | None = None,
    format: str | None = None,
) -> tuple[Array, ...]:
    """See `contracts.dual_norm.dual_rms_norm`."""
    contract.dual_rms_norm(**locals())
    width = len(first_weight)
    first = rms_norm(x[:, :width], first_weight, eps=eps)
    second = x[:, width : width + len(second_weight)] if second is None else second
    second = rms_norm(second, second_weight, eps=eps if second_eps is None else second_eps)
    return (first, second) if format is None else (*quantize(first, format=format)[:2], second)
