"""vLLM's op names and schemas, mapped onto any backend that takes torch tensors. There is no arithmetic here."""

from .activation import ActivationOps
from .attention import AttentionOps
from .cache import CacheOps
from .norm import NormOps
from .rope import RopeOps

# Each Gemel op, with the vLLM names that run on it.
REPLACES: dict[str, tuple[str, ...]] = {
    "rms_norm": ("rms_norm",),
    "add_rms_norm": ("fused_add_rms_norm",),
    "apply_rope": ("rotary_embedding",),
    "qk_norm_rope": ("fused_qk_norm_rope",),
    "gated_activation": ("silu_and_mul",),
    "write_cache": ("reshape_and_cache_flash",),
    "paged_attention": ("unified_attention",),
}


class VllmOps(NormOps, RopeOps, ActivationOps, CacheOps, AttentionOps):
    """vLLM 0.35's ops, with its names, argument order, defaults and in-place writes.

    Example:
        >>> ops = VllmOps(torch_kernels)  # or VllmOps(for_torch(pallas_kernels))
        >>> ops.rms_norm(out, x, weight, 1e-6)
    """


__all__ = ["REPLACES", "VllmOps"]
