"""Passes for `torch.compile` that turn neighbouring calls of Gemel's ops into one launch.

Example:
    >>> fusions = enable_fusions()  # before anything is compiled
    >>> torch.compile(model)(x)
    >>> fusions.matches["residual_norm"]
"""

from .manager import Fusions, enable_fusions

__all__ = ["Fusions", "enable_fusions"]
