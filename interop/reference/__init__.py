"""The slow, obvious NumPy backend that judges the other two.

It computes in float64 and rounds once. It never writes to an argument: where a contract says that a buffer is
overwritten, the reference returns a new array with what the buffer would then hold.
"""

from .activation import gated_activation
from .attention import paged_attention
from .cache import write_cache
from .norm import add_rms_norm, rms_norm
from .rope import apply_rope, qk_norm_rope, rope_and_cache
from .sampling import sample

__all__ = [
    "add_rms_norm",
    "apply_rope",
    "gated_activation",
    "paged_attention",
    "qk_norm_rope",
    "rms_norm",
    "rope_and_cache",
    "sample",
    "write_cache",
]
