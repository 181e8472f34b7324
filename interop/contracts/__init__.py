"""What both backends agree on.

A contract has its op's name, signature and full documentation. It checks the arguments, raising the error that both
backends raise, and describes the results.
"""

from collections.abc import Callable
from typing import Any, Protocol

from .activation import gated_activation
from .attention import paged_attention
from .cache import write_cache
from .checks import Results
from .norm import add_rms_norm, rms_norm
from .rope import apply_rope, qk_norm_rope, rope_and_cache
from .sampling import sample

CONTRACTS: dict[str, Callable[..., Results]] = {
    contract.__name__: contract
    for contract in (
        rms_norm,
        add_rms_norm,
        apply_rope,
        qk_norm_rope,
        rope_and_cache,
        gated_activation,
        write_cache,
        paged_attention,
        sample,
    )
}


class Ops(Protocol):
    """A backend: anything that has, for each of `CONTRACTS`, a function of that name and signature."""

    def __getattr__(self, name: str) -> Callable[..., Any]: ...


__all__ = ["CONTRACTS", "Ops"]
