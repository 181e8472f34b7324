"""Gemel's ops for PyTorch, in Triton. `gemel.interop.contracts` documents each in full.

Every op honours any strides, writes in place, and works under `torch.compile(fullgraph=True)` and in CUDA graphs.
On CPU tensors the same kernels run in Triton's interpreter, which is slow and meant for checking.
"""

from ..interop.preallocation import share_if_mixed
from .activation import gated_activation
from .attention import paged_attention
from .cache import write_cache
from .norm import add_rms_norm, rms_norm
from .rope import apply_rope, qk_norm_rope, rope_and_cache
from .runtime import current_target
from .sampling import sample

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
