"""Gemel's ops for JAX, in Pallas. `gemel.interop.contracts` documents each in full.

The ops are pure. An argument that an op "overwrites" is aliased to its result, so under a `jax.jit` that donates it,
the update is in place. The target follows the device: Mosaic GPU, Pallas-Triton, TPU, or the interpreter on a CPU.
"""

from ..interop.preallocation import share_if_mixed
from .activation import gated_activation
from .attention import paged_attention
from .cache import write_cache
from .norm import add_rms_norm, rms_norm
from .rope import apply_rope, qk_norm_rope, rope_and_cache
from .sampling import sample
from .targets import current_target

__all__ = [
    "add_rms_norm",
    "apply_rope",
    "current_target",
    "gated_activation",
    "paged_attention",
    "qk_norm_rope",
    "rms_norm",
    "rope_and_cache",
    "sample",
    "write_cache",
]

share_if_mixed()
