"""What both backends agree on, and the bridges between JAX and torch. Importing this package imports neither."""

import importlib
from typing import TYPE_CHECKING, Any

from .latent_config import LatentConfig
from .pinned import device_view
from .preallocation import share_gpu_memory
from .rope_table import rope_table

if TYPE_CHECKING:
    from .bridges.dlpack import to_jax, to_torch
    from .bridges.jax_bridge import for_jax
    from .bridges.torch_bridge import for_torch

__all__ = ["LatentConfig", "device_view", "for_jax", "for_torch", "rope_table", "to_jax", "to_torch"]

_NEEDS_BOTH_FRAMEWORKS = {
    "to_jax": ".bridges.dlpack",
    "to_torch": ".bridges.dlpack",
    "for_jax": ".bridges.jax_bridge",
    "for_torch": ".bridges.torch_bridge",
}


def __getattr__(name: str) -> Any:
    if name not in _NEEDS_BOTH_FRAMEWORKS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # A program imports the name before it makes its first array, whereas the first call would come too late.
    share_gpu_memory()
    try:
        module = importlib.import_module(_NEEDS_BOTH_FRAMEWORKS[name], __name__)
    except ModuleNotFoundError as error:
        if error.name not in ("jax", "torch"):
            raise
        raise ModuleNotFoundError(f"{name} needs both JAX and torch: install gemel[{error.name}]") from error
    globals()[name] = getattr(module, name)
    return globals()[name]
