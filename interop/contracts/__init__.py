"""What both backends agree on.

A contract has its op's name, signature and full documentation. It checks the arguments, raising the error that both
backends raise, and describes the results.
"""

from collections.abc import Callable
from typing import Any, Protocol

from . import (
    activation,
    attention,
    cache,
    collectives,
    convolution,
    copies,
    delta_chunks,
    delta_rule,
    dual_norm,
    gated_norm,
    hadamard,
    index_keys,
    indexed_rope,
    indexer,
    latent_cache,
    latent_gather,
    mamba,
    matmul,
    merging,
    mla,
    mla_prefill,
    moe,
    norm,
    quantization,
    quantized_products,
    repacking,
    residency,
    residuals,
    rope,
    routing,
    rows,
    sampling,
    sorting,
    tokens,
)
from .checks import Results

# In the order of the op reference.
_FAMILIES = (
    norm,
    dual_norm,
    rope,
    indexed_rope,
    activation,
    cache,
    copies,
    latent_cache,
    latent_gather,
    attention,
    merging,
    mla_prefill,
    mla,
    indexer,
    index_keys,
    residuals,
    convolution,
    delta_rule,
    gated_norm,
    delta_chunks,
    mamba,
    residency,
    sampling,
    tokens,
    routing,
    sorting,
    rows,
    matmul,
    moe,
    quantization,
    hadamard,
    repacking,
    quantized_products,
)
CONTRACTS: dict[str, Callable[..., Results]] = {op.__name__: op for family in _FAMILIES for op in family.OPS}
# A group of ranks belongs to one framework, so these cross no bridge.
COLLECTIVES: dict[str, Callable[..., Results]] = {op.__name__: op for op in collectives.OPS}


class Ops(Protocol):
    """A backend: anything that has, for each of `CONTRACTS`, a function of that name and signature."""

    def __getattr__(self, name: str) -> Callable[..., Any]: ...


def expect_torch_backend(backend: Ops) -> None:
    """Refuse the backends that return new arrays, whose writes a torch program would never see."""
    if getattr(backend, "__name__", None) in ("gemel.pallas_kernels", "gemel.interop.reference"):
        raise TypeError("backend must write into torch tensors: pass torch_kernels or for_torch(pallas_kernels)")
