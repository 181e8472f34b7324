"""Leave GPU memory for torch in a process that also runs JAX."""

import os
import sys

_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_MEMORY_SETTINGS = (
    _PREALLOCATE,
    "XLA_PYTHON_CLIENT_ALLOCATOR",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_CLIENT_MEM_FRACTION",
)


def share_gpu_memory() -> None:
    """Stop JAX from reserving most of the GPU when it starts, unless the user has set how it allocates."""
    if not any(os.environ.get(setting) for setting in _MEMORY_SETTINGS):
        os.environ[_PREALLOCATE] = "false"


def share_if_mixed() -> None:
    """`share_gpu_memory`, if this process has imported both frameworks."""
    if sys.modules.get("jax") and sys.modules.get("torch"):
        share_gpu_memory()
